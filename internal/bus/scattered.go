package bus

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/rollmill/rollmill/pkg/messages"
)

// Bounds on the reads that are under way at once. The bytes stay well below what makes a broker drop a connection.
const (
	scatteredBytes = 16 << 20
	mostScattered  = 256
)

// Bulks returns the values that refs point to, with nil for each that is lost. After an error it returns those that it has.
func (l *Log) Bulks(ctx context.Context, refs []messages.Ref) ([][]byte, error) {
	seqs, largest := make([]uint64, len(refs)), 0
	for i, ref := range refs {
		if largest = max(largest, min(ref.Bytes, bulkChunk)); len(ref.Seqs) > 0 {
			seqs[i] = ref.Seqs[0]
		}
	}
	return scattered(ctx, seqs, largest, func(ctx context.Context, i int) ([]byte, error) { return l.Bulk(ctx, refs[i]) })
}

// Records is Bulks for the log's own records, of which each has about size bytes.
func (l *Log) Records(ctx context.Context, seqs []uint64, size int) ([]Record, error) {
	return scattered(ctx, seqs, size, func(ctx context.Context, i int) (Record, error) { return l.Record(ctx, seqs[i]) })
}

// scattered reads messages from all over a stream, as those of a batch are. It has many reads under way, so that the
// time is not their round trips added up, and goes by sequence, since the broker loads a block of megabytes for each.
func scattered[T any](ctx context.Context, seqs []uint64, size int, read func(context.Context, int) (T, error)) ([]T, error) {
	values, order := make([]T, len(seqs)), make([]int, len(seqs))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(seqs[a], seqs[b]) })
	readers, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	// A reader that has grown its stack may as well take a few.
	const fewest = 4
	for range min((len(seqs)+fewest-1)/fewest, mostScattered, 1+scatteredBytes/max(size, 1)) {
		readers.Go(func() error {
			for n := int(taken.Add(1)); n <= len(order); n = int(taken.Add(1)) {
				if value, err := read(ctx, order[n-1]); err == nil {
					values[order[n-1]] = value
				} else if !errors.Is(err, ErrNotFound) {
					return err
				}
			}
			return nil
		})
	}
	return values, readers.Wait()
}
