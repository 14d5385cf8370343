package bridge

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/decider"
	"github.com/rollmill/rollmill/internal/input"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/sft"
	"github.com/rollmill/rollmill/internal/spool"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

// maxUpsets is how often a trainer may die or lose its state over one step before the step counts
// as failing. A batch that exhausts the trainer's memory would otherwise be tried for ever.
const maxUpsets = 5

// driver carries out the plan for one term.
type driver struct {
	term    *decider.Term
	run     *worker.Run
	trainer backend.Backend
	fence   backend.Fence
	dir     string
	data    *sft.Data
	ahead   *spool.Spool[place]

	// version is the trainer's, as far as this driver knows.
	version int
	// adopted says that the term's one chance to take the trainer over as it stands is used.
	adopted         bool
	checkpointBytes int64
	// upsets and pause grow with failures, until a step is recorded.
	upsets int
	pause  time.Duration
	// reported is when a failure was last recorded.
	reported time.Time
	pruner
}

func (d *driver) drive(ctx context.Context) error {
	defer d.closeRows()
	defer d.awaitPrune()
	var reading sync.WaitGroup
	defer reading.Wait()
	ahead, stop := context.WithCancel(ctx)
	defer stop()
	d.ahead = spool.New[place](prefetchMemory)
	reading.Go(func() { d.prefetch(ahead) })
	for {
		var a action
		err := d.term.Wait(ctx, func(s *runstate.State) bool {
			a = plan(s, d.run.Config.Output, d.version)
			return a.verb != wait
		})
		if err != nil {
			return err
		}
		fact, err := d.perform(ctx, a)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case err != nil:
			err = d.failed(ctx, a, err)
		case fact != nil:
			d.upsets, d.pause = 0, 0
			if err = d.term.Append(ctx, fact); err == nil {
				d.prune(ctx)
			}
		}
		if err != nil {
			return err
		}
	}
}

// failed records a failure for the scheduler, which decides when to give up, and pauses.
func (d *driver) failed(ctx context.Context, a action, err error) error {
	d.version = unknown
	code := backend.CodeOf(err)
	if code == backend.CodeFenced {
		return fmt.Errorf("the trainer: %w", bus.ErrFenced)
	}
	if errors.As(err, new(busError)) {
		return err
	}
	// A twin that wakes from a pause finds the trainer changed, and must not restore it.
	if err := d.term.Check(ctx); err != nil {
		return err
	}
	upset := code == backend.CodeUnavailable || code == backend.CodeNotRestored || code == backend.CodeWrongVersion
	if upset && a.verb == train {
		d.upsets++
	}
	failure := &messages.StepFailed{
		Step: a.policy.Version, Error: err.Error(), Unreachable: upset && (a.verb != train || d.upsets < maxUpsets),
		Permanent: backend.Permanent(err) || code == backend.CodeNonFinite || code == backend.CodeUnauthorized || input.Is(err),
	}
	if upset && !failure.Unreachable {
		failure.Error = fmt.Sprintf("the trainer was lost %d times during this step; if it ran out of memory, lower "+
			"backend.micro_batch_tokens, and if another run uses it, give each its own: %v", d.upsets, err)
	}
	if code == backend.CodeNonFinite {
		failure.Error += "; if the weights have diverged, a resume returns to the same ones: start a new run with a lower training.learning_rate"
	}
	// A trainer that stays away is recorded again now and then, so that the scheduler can tell it from a long replay.
	known := time.Since(d.reported) < d.run.Config.Rollout.QueueTimeout.Duration()/4
	d.term.View(func(s *runstate.State) { known = known && s.StepFailure.Last != nil && s.StepFailure.Last.Unreachable })
	if !failure.Unreachable || !known {
		d.reported = time.Now()
		d.run.Logger.Warn("the trainer failed", "version", a.policy.Version, "reason", err)
		if err := d.term.Append(ctx, failure); err != nil {
			return err
		}
	}
	d.pause = min(max(2*d.pause, 50*time.Millisecond), time.Second)
	return bus.Sleep(ctx, d.pause)
}

// busError is a failure to read the log, which says nothing of the trainer or the batch.
type busError struct{ error }

func (e busError) Unwrap() error { return e.error }
