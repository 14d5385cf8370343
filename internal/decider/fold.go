package decider

import (
	"context"
	"errors"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/telemetry"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Fold is a run's state, and the place in the log that it has reached.
type Fold struct {
	State *runstate.State
	At    bus.Position
}

// Update is what one record did to a fold.
type Update struct {
	bus.Record
	// Facts is empty for a malformed record.
	Facts  []messages.Fact
	Events []runstate.Event
}

// Restore returns the newest snapshot that the log bears out, or the fold of an empty log.
func Restore(ctx context.Context, log *bus.Log) (*Fold, error) {
	snapshots, err := log.Snapshots(ctx)
	if err != nil {
		return nil, err
	}
	for _, snapshot := range snapshots {
		var data []byte
		if err = log.Verify(ctx, snapshot.Position); err == nil {
			data, err = log.Bus().Object(ctx, snapshot.Digest)
		}
		if errors.Is(err, bus.ErrLostTail) || errors.Is(err, bus.ErrNotFound) {
			continue
		} else if err != nil {
			return nil, err
		}
		state, err := runstate.Restore(data)
		return &Fold{State: state, At: snapshot.Position}, err
	}
	return &Fold{State: runstate.New()}, nil
}

// Apply folds the next record.
func (f *Fold) Apply(r bus.Record) Update {
	facts, err := r.Facts()
	if err != nil {
		telemetry.Malformed.WithLabelValues().Inc()
	}
	f.At = r.Position
	return Update{Record: r, Facts: facts, Events: f.State.Apply(r.Seq, r.Time, facts, err)}
}

// Save stores the fold as the run's newest snapshot.
func (f *Fold) Save(ctx context.Context, log *bus.Log) error {
	data, err := f.State.Snapshot()
	if err != nil {
		return err
	}
	return log.SaveSnapshot(ctx, f.At, data)
}

// Follow folds a run's log without writing to it, until the context ends or a function returns an error; bus.Stop ends
// it with none. It calls begin, unless that is nil, with a restored fold: first, and again whenever the log was trimmed
// past the fold or lost its tail. It calls each after every record. Neither may use the fold after it has returned.
func Follow(ctx context.Context, log *bus.Log, begin func(*Fold) error, each func(*Fold, Update) error) error {
	return refolding(func() (bool, error) {
		fold, err := Restore(ctx, log)
		if err == nil && begin != nil {
			err = begin(fold)
		}
		if errors.Is(err, bus.Stop) {
			return false, nil
		} else if err != nil {
			return false, err
		}
		from := fold.At.Seq
		err = log.Follow(ctx, fold.At, func(r bus.Record) error { return each(fold, fold.Apply(r)) })
		return fold.At.Seq != from, err
	})
}

// Load returns the run as of now, and the time by the broker's clock.
func Load(ctx context.Context, log *bus.Log) (*Fold, time.Time, error) {
	var (
		last *Fold
		info bus.Info
	)
	reached := func(f *Fold, _ Update) error {
		if last = f; f.At.Seq >= info.Last {
			return bus.Stop
		}
		return nil
	}
	err := Follow(ctx, log, func(f *Fold) (err error) {
		if info, err = log.Info(ctx); err != nil {
			return err
		}
		return reached(f, Update{})
	}, reached)
	return last, info.Now, err
}

// refolding calls fold again whenever the log no longer continues what it had read. fold starts from a snapshot, and
// reports whether it got any further.
func refolding(fold func() (moved bool, err error)) error {
	// A snapshot can be replaced while it is read, so one failure does not show that none covers the trimmed start.
	const tries = 3
	for stuck := 0; ; {
		switch moved, err := fold(); {
		case errors.Is(err, bus.ErrTrimmed) && !moved:
			if stuck++; stuck == tries {
				return errors.Join(err, errors.New("no snapshot covers it, so the run cannot go on"))
			}
		case errors.Is(err, bus.ErrTrimmed), errors.Is(err, bus.ErrLostTail):
			stuck = 0
		default:
			return err
		}
	}
}
