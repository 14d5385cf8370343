package decider_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/decider"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
)

// held is a term with the context that ends with it.
type held struct {
	*decider.Term
	ctx context.Context
}

func (h held) state() (state *runstate.State) {
	h.View(func(s *runstate.State) { state = s })
	return state
}

func (h held) awaitHold(t *testing.T, reason string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(h.ctx, time.Minute)
	defer cancel()
	ok(t, h.Wait(ctx, func(s *runstate.State) bool { return s.Hold == reason }))
}

// terms starts a decider that does nothing. next waits for its next term.
func terms(t *testing.T, b *bus.Bus, writer messages.Writer) (next func() held, stop func()) {
	begun := make(chan held, 16)
	stop = start(t, b, "a", decider.Options{Writer: writer, Hook: func(ctx context.Context, term *decider.Term) error {
		begun <- held{term, ctx}
		return nil
	}})
	return func() (h held) {
		t.Helper()
		select {
		case h = <-begun:
		case <-time.After(time.Minute):
			t.Fatalf("the %s began no term", writer)
		}
		return h
	}, stop
}

func TestDecidersShareAFoldAndEachEndsAlone(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := newRun(t, b)
	nextScheduler, stopScheduler := terms(t, b, messages.ByScheduler)
	scheduler := nextScheduler()
	nextBatcher, _ := terms(t, b, messages.ByBatcher)
	batcher := nextBatcher()
	if scheduler.state() != batcher.state() {
		t.Error("each decider has a state of its own")
	}

	_, err := log.Claim(t.Context(), messages.ByScheduler, "twin")
	ok(t, err)
	if nextScheduler(); !errors.Is(context.Cause(scheduler.ctx), bus.ErrFenced) {
		t.Errorf("the scheduler's first term ended with %v", context.Cause(scheduler.ctx))
	}
	stopScheduler()
	ok(t, log.Append(t.Context(), &messages.Hold{Reason: "later"}))
	batcher.awaitHold(t, "later")
}

func TestEveryDeciderOfASharedFoldForgetsALostTail(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	b := broker.Connect()
	log := newRun(t, b)
	restore := broker.BackUp()
	nextScheduler, _ := terms(t, b, messages.ByScheduler)
	nextBatcher, _ := terms(t, b, messages.ByBatcher)
	before := []held{nextScheduler(), nextBatcher()}
	ok(t, log.Append(t.Context(), &messages.Hold{Reason: "lost"}))
	before[0].awaitHold(t, "lost")

	broker.Restart(restore)
	for i, after := range []held{nextScheduler(), nextBatcher()} {
		if cause := context.Cause(before[i].ctx); !errors.Is(cause, bus.ErrLostTail) {
			t.Errorf("a term ended with %v", cause)
		}
		after.View(func(s *runstate.State) {
			if s.Hold != "" {
				t.Errorf("a new term still has the hold %q", s.Hold)
			}
		})
	}
}
