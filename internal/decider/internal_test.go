package decider

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

func standby(t *testing.T, log *bus.Log) *Term {
	term := &Term{Run: &worker.Run{Log: log}}
	term.shared = joinFold(term)
	t.Cleanup(func() { term.shared.leave(term) })
	return term
}

func TestTheLastToLeaveEndsAndForgetsTheFold(t *testing.T) {
	log := bustest.Run(t, bustest.New(t), "r", "")
	first, second := standby(t, log), standby(t, log)
	fold := first.shared
	if fold.leave(first); fold.ctx.Err() != nil {
		t.Error("the fold ended while it was in use")
	}
	fold.leave(second)
	sharedFolds.Lock()
	defer sharedFolds.Unlock()
	if fold.ctx.Err() == nil || sharedFolds.byKey[fold.key] != nil {
		t.Errorf("after the last has left, the fold's end is %v and the process holds %v", fold.ctx.Err(), sharedFolds.byKey)
	}
}

// The planted fold follows nothing, like one whose reader is still reconnecting after the broker lost its tail.
func TestNoTermBeginsOnAFoldOfALostTail(t *testing.T) {
	b := bustest.New(t)
	bustest.Run(t, b, "r", "[model]\nbase_model = 'sim'\n[backend]\nkind = 'sim'\n[runtime.files]\ntasks = 't.jsonl'\n[[graders]]\nname = 'g'\nkind = 'exact'")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	run, err := worker.Open(ctx, worker.Options{Bus: b, Run: "r", Worker: "a"})
	if err != nil {
		t.Fatal(err)
	}
	state := runstate.New()
	state.Start, state.Seq = run.Start, 100
	stale := &sharedFold{key: foldKey{b, "r"}, fold: &Fold{State: state, At: bus.Position{Seq: 100, Time: time.Now()}}, terms: map[*Term]bool{}}
	stale.ctx, stale.stop = context.WithCancelCause(context.Background())
	sharedFolds.Lock()
	sharedFolds.byKey[stale.key] = stale
	sharedFolds.Unlock()
	standby(t, run.Log)

	_, err = serve(ctx, run, Options{Writer: messages.ByBatcher, Hook: func(context.Context, *Term) error { return errors.New("the term began") }})
	if others := context.Cause(stale.ctx); !errors.Is(err, bus.ErrLostTail) || !errors.Is(others, bus.ErrLostTail) {
		t.Errorf("the decider ended with %v, and the others were told %v", err, others)
	}
}
