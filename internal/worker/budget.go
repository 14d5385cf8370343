package worker

import (
	"cmp"
	"context"

	"golang.org/x/sync/semaphore"
)

// DefaultBudget is how many bytes of tokens and transcripts a worker reads or writes at once.
const DefaultBudget = 256 << 20

// Budget limits a worker in bytes, as its slots limit it in jobs: one episode may be ten thousand times another's size.
type Budget struct {
	size int
	free *semaphore.Weighted
}

// NewBudget returns a budget of so many bytes, or of DefaultBudget for 0.
func NewBudget(bytes int) *Budget {
	bytes = cmp.Or(bytes, DefaultBudget)
	return &Budget{size: bytes, free: semaphore.NewWeighted(int64(bytes))}
}

// Spend calls work once there is room for its bytes. Work that is larger than the whole budget runs alone. Callers are
// served in order, so a large one is never overtaken while its deadline runs.
func (b *Budget) Spend(ctx context.Context, bytes int, work func() error) error {
	n := int64(min(max(bytes, 0), b.size))
	if err := b.free.Acquire(ctx, n); err != nil {
		return err
	}
	defer b.free.Release(n)
	return work()
}
