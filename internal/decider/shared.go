package decider

import (
	"context"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/runstate"
)

// catchUp bounds how long waiters go unwoken while the fold works through a backlog.
const catchUp = 10 * time.Millisecond

// A sharedFold is the fold of all of a run's deciders on one connection. A local run has three, and a fold takes about
// 1.5 KiB for each episode in flight.
type sharedFold struct {
	key foldKey
	// ctx ends with the fold, and its cause says why.
	ctx  context.Context
	stop context.CancelCauseFunc

	mu sync.Mutex
	// fold is that of an empty log until the snapshot is restored.
	fold *Fold
	// moved says that a record was applied to the snapshot.
	moved   bool
	terms   map[*Term]bool
	changed chan struct{}
	later   *time.Timer
}

type foldKey struct {
	bus *bus.Bus
	run string
}

// sharedFolds holds the folds that are in use. Its lock comes before a fold's.
var sharedFolds = struct {
	sync.Mutex
	byKey map[foldKey]*sharedFold
}{byKey: map[foldKey]*sharedFold{}}

// joinFold adds a term to its run's fold, which it starts if there is none.
func joinFold(t *Term) *sharedFold {
	log := t.Run.Log
	key := foldKey{log.Bus(), log.Run()}
	sharedFolds.Lock()
	defer sharedFolds.Unlock()
	f := sharedFolds.byKey[key]
	if f == nil || f.ctx.Err() != nil {
		f = &sharedFold{key: key, fold: &Fold{State: runstate.New()}, terms: map[*Term]bool{}}
		f.ctx, f.stop = context.WithCancelCause(context.Background())
		sharedFolds.byKey[key] = f
		go func() { f.stop(f.follow(log)) }()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.terms[t] = true
	return f
}

// leave takes a term away, and reports whether the fold has got past its snapshot. The last to leave ends the fold.
func (f *sharedFold) leave(t *Term) (moved bool) {
	sharedFolds.Lock()
	defer sharedFolds.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	if delete(f.terms, t); len(f.terms) == 0 {
		if f.stop(nil); sharedFolds.byKey[f.key] == f {
			delete(sharedFolds.byKey, f.key)
		}
	}
	return f.moved
}

func (f *sharedFold) follow(log *bus.Log) error {
	fold, err := Restore(f.ctx, log)
	if err != nil {
		return err
	}
	f.mu.Lock()
	f.fold = fold
	f.wake()
	f.mu.Unlock()
	return log.Follow(f.ctx, fold.At, f.apply)
}

func (f *sharedFold) apply(r bus.Record) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fold.Apply(r)
	f.moved = true
	for t := range f.terms {
		if t.outrun() {
			t.end(bus.ErrFenced)
		}
	}
	if r.Pending == 0 {
		f.wake()
	} else if f.later == nil {
		f.later = time.AfterFunc(catchUp, func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.later = nil
			f.wake()
		})
	}
	return nil
}

// changes returns a channel that closes after the next change. The caller holds the lock, as for wake.
func (f *sharedFold) changes() <-chan struct{} {
	if f.changed == nil {
		f.changed = make(chan struct{})
	}
	return f.changed
}

func (f *sharedFold) wake() {
	if f.changed != nil {
		close(f.changed)
		f.changed = nil
	}
}
