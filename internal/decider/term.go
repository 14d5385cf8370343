package decider

import (
	"context"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/telemetry"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Term is the time for which one process holds a writer's claim. It is safe for concurrent use.
type Term struct {
	Run *worker.Run

	writer messages.Writer
	fence  *bus.Fence

	shared *sharedFold
	end    context.CancelCauseFunc
	// claimed is the claim's sequence, or 0 while standing by. The fold's lock guards it.
	claimed uint64
}

// Claim numbers the term for the trainer's fence. It is the claim's broker time in microseconds, which unlike its
// sequence still rises after the log has lost its tail.
func (t *Term) Claim() uint64 { return uint64(t.fence.Claim().Time.UnixMicro()) }

// View calls read with the present state. The fold stands still meanwhile, so read must be quick, and must copy what it
// wants to keep. The other deciders of the process wait as well.
func (t *Term) View(read func(*runstate.State)) {
	t.shared.mu.Lock()
	defer t.shared.mu.Unlock()
	read(t.shared.fold.State)
}

// Wait calls ready as View would, now and after each change, until it returns true.
func (t *Term) Wait(ctx context.Context, ready func(*runstate.State) bool) error {
	for {
		t.shared.mu.Lock()
		// Under the lock, where a successor's claim ends the term: ready never sees what the successor has done.
		if err := ctx.Err(); err != nil || ready(t.shared.fold.State) {
			t.shared.mu.Unlock()
			return err
		}
		changed := t.shared.changes()
		t.shared.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// Append adds the writer's facts behind the fence, and returns once they are in the state. A hook must return any error.
func (t *Term) Append(ctx context.Context, facts ...messages.Fact) error {
	seq, err := t.fence.Append(ctx, t.seen(), facts...)
	if err != nil {
		return err
	}
	telemetry.Decisions.WithLabelValues(string(t.writer)).Add(float64(len(facts)))
	return t.reach(ctx, seq)
}

// Post adds facts that are not fenced, such as attempts, and returns once they are in the state.
func (t *Term) Post(ctx context.Context, facts ...messages.Fact) error {
	seq, err := t.Run.Log.Post(ctx, facts...)
	if err != nil {
		return err
	}
	return t.reach(ctx, seq)
}

// Check asks the broker whether the claim still stands, and returns bus.ErrFenced if not.
func (t *Term) Check(ctx context.Context) error { return t.fence.Check(ctx) }

// Sync returns the broker's time once the state holds every record up to that time.
func (t *Term) Sync(ctx context.Context) (time.Time, error) {
	info, err := t.Run.Log.Info(ctx)
	if err != nil {
		return time.Time{}, err
	}
	return info.Now, t.reach(ctx, info.Last)
}

func (t *Term) reach(ctx context.Context, seq uint64) error {
	return t.Wait(ctx, func(s *runstate.State) bool { return s.Seq >= seq })
}

func (t *Term) claim(ctx context.Context) (err error) {
	if t.fence, err = t.Run.Log.Claim(ctx, t.writer, t.Run.Worker); err != nil {
		return err
	}
	telemetry.Takeovers.WithLabelValues(string(t.writer)).Inc()
	t.Run.Logger.Info("took over", "writer", t.writer)
	seq, outrun := t.fence.Claim().Seq, false
	t.View(func(*runstate.State) { t.claimed = seq; outrun = t.outrun() })
	if outrun {
		return bus.ErrFenced
	}
	if err := t.reach(ctx, seq); err != nil {
		return err
	}
	// The fence watches for losses after the claim. The fold may not have noticed an earlier one yet.
	return t.Run.Log.Verify(ctx, t.seen())
}

func (t *Term) seen() (at bus.Position) {
	t.View(func(*runstate.State) { at = t.shared.fold.At })
	return at
}

// outrun reports whether the fold holds a later claim than the term's. The caller holds the fold's lock.
func (t *Term) outrun() bool {
	return t.claimed != 0 && t.shared.fold.State.Claims[t.writer].Seq > t.claimed
}
