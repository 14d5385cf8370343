// Package decider is the shell that does the I/O for the pure deciders: it folds a run's log, waits for the lease,
// claims the writer and appends what is decided behind a fence. It also folds a log for those who only read.
package decider

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/telemetry"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Options describes one decider.
type Options struct {
	Writer messages.Writer
	// Decide returns the facts to append, and when it must be asked again though nothing has happened (zero for never).
	// It is asked again after the log has changed, and never before its last facts are in the state. Optional.
	Decide func(s *runstate.State, now time.Time) (facts []messages.Fact, wake time.Time)
	// Hook does I/O under the claim. It runs beside Decide, once for each term, and its context ends with the term. An
	// error ends the term; nil does not. Optional.
	Hook func(context.Context, *Term) error
}

// Run is a decider for one run until the context ends. It folds the log as a hot standby, takes over when the lease is
// free, and stands by again if another process takes over from it.
func Run(ctx context.Context, run *worker.Run, o Options) error {
	for {
		err := refolding(func() (bool, error) {
			moved, err := serve(ctx, run, o)
			if errors.Is(err, bus.ErrLostTail) && o.Writer == messages.ByScheduler {
				run.Logger.Warn("the log lost its latest records; their work will be done again")
				return moved, errors.Join(err, run.Log.RebuildQueues(ctx))
			}
			return moved, err
		})
		if ctx.Err() != nil {
			return nil
		} else if !errors.Is(err, bus.ErrFenced) && !errors.Is(err, bus.ErrLeaseLost) {
			return err
		}
		run.Logger.Warn("standing by", "writer", o.Writer, "reason", err)
		if bus.Sleep(ctx, run.Config.Broker.Lease.Duration()/10) != nil {
			return nil
		}
	}
}

// serve stands by and then holds one term. It reports whether its fold got past the snapshot.
func serve(ctx context.Context, run *worker.Run, o Options) (moved bool, err error) {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	t := &Term{Run: run, writer: o.Writer, end: end}
	t.shared = joinFold(t)
	defer context.AfterFunc(t.shared.ctx, func() { end(context.Cause(t.shared.ctx)) })()
	end(t.hold(ctx, o))
	if err = context.Cause(ctx); errors.Is(err, bus.ErrLostTail) {
		t.shared.stop(err) // An append can find that out before the fold does.
	}
	return t.shared.leave(t), err
}

// hold waits for the lease, and acts until something fails or the context ends.
func (t *Term) hold(ctx context.Context, o Options) error {
	run := t.Run
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		info, err := run.Log.Info(ctx)
		if err != nil {
			return err
		}
		if err := t.Wait(ctx, func(s *runstate.State) bool { return s.Seq >= info.Last && s.Running() }); err != nil {
			return err
		}
		lease, err := run.Log.Lease(ctx, string(o.Writer), run.Worker, run.Config.Broker.Lease.Duration())
		if err != nil {
			return err
		}
		group.Go(func() error { return lease.Keep(ctx) })
		if err := t.claim(ctx); err != nil {
			return err
		}
		leading := telemetry.Leading.WithLabelValues(string(o.Writer))
		leading.Inc()
		context.AfterFunc(ctx, leading.Dec)
		if o.Hook != nil {
			group.Go(func() error { return o.Hook(ctx, t) })
		}
		if o.Decide == nil {
			return nil
		}
		return t.decide(ctx, o)
	})
	return group.Wait()
}

// decide asks the decider after each change and at each time that it names. The time that it is given is one up to
// which the fold is complete, so a decider that lags or was paused does not take unread results for missing ones.
func (t *Term) decide(ctx context.Context, o Options) error {
	timer := time.NewTimer(0)
	defer timer.Stop()
	var now time.Time
	for {
		t.shared.mu.Lock()
		if err := ctx.Err(); err != nil { // Under the lock, as in Wait.
			t.shared.mu.Unlock()
			return err
		}
		began := time.Now()
		if t.shared.fold.State.Now.After(now) {
			now = t.shared.fold.State.Now
		}
		facts, wake := o.Decide(t.shared.fold.State, now)
		changed := t.shared.changes()
		t.shared.mu.Unlock()
		if len(facts) > 0 {
			if err := t.Append(ctx, facts...); err != nil {
				return err
			}
			continue
		}
		// Decide blocks the fold and the other deciders, so it gets at most a quarter of the time.
		if spent := time.Since(began); spent > 200*time.Microsecond {
			if err := bus.Sleep(ctx, min(3*spent, 100*time.Millisecond)); err != nil {
				return err
			}
		}
		if timer.Stop(); !wake.IsZero() {
			timer.Reset(max(wake.Sub(now), time.Millisecond))
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-changed:
		case <-timer.C:
			synced, err := t.Sync(ctx)
			if err != nil {
				return err
			}
			if synced.After(now) {
				now = synced
			}
		}
	}
}
