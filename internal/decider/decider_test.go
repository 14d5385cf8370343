package decider_test

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/decider"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

const config = `
[model]
base_model = "sim"
[backend]
kind = "sim"
[runtime.files]
tasks = "tasks.jsonl"
[[graders]]
name = "correct"
kind = "exact"
[broker]
lease_seconds = 3
`

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRun(t *testing.T, b *bus.Bus) *bus.Log {
	log, err := b.CreateRun(t.Context(), &messages.Start{
		Run: "r", Recipe: messages.RecipeRL, Config: config,
		Sources: []messages.Source{{Lane: messages.TrainLane, Environment: "default", Tasks: 1}},
	})
	ok(t, err)
	return log
}

// start runs a decider, which is a scheduler unless the options say otherwise.
func start(t *testing.T, b *bus.Bus, name string, o decider.Options) (stop func()) {
	run, err := worker.Open(t.Context(), worker.Options{Bus: b, Run: "r", Worker: name})
	ok(t, err)
	o.Writer = cmp.Or(o.Writer, messages.ByScheduler)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = decider.Run(ctx, run, o) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

// endWhenStopped ends a run a while after it was asked to stop.
func endWhenStopped(delay time.Duration) decider.Options {
	return decider.Options{Decide: func(s *runstate.State, now time.Time) ([]messages.Fact, time.Time) {
		if s.Stop == nil || !s.Running() {
			return nil, time.Time{}
		} else if due := s.Now.Add(delay); now.Before(due) {
			return nil, due
		}
		return []messages.Fact{&messages.End{Status: messages.StatusStopped, Detail: now.Sub(s.Now).String()}}, time.Time{}
	}}
}

func TestADeciderIsWokenAtTheTimeItNames(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := newRun(t, b)
	start(t, b, "a", endWhenStopped(200*time.Millisecond))
	ok(t, log.Append(t.Context(), &messages.Stop{}))
	if waited, err := time.ParseDuration(bustest.Await[*messages.End](t, log, 1)[0].Detail); err != nil || waited < 200*time.Millisecond {
		t.Errorf("it decided after %s of broker time: %v", waited, err)
	}
}

func TestAStandbyTakesOverFromASilentDecider(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	log, link := newRun(t, broker.Connect()), broker.Connect()
	start(t, link, "first", endWhenStopped(0))
	bustest.Await[*messages.Claim](t, log, 1)
	start(t, broker.Connect(), "standby", endWhenStopped(0))
	link.Close()
	ok(t, log.Append(t.Context(), &messages.Stop{}))
	bustest.Await[*messages.End](t, log, 1)
	if claims := bustest.Await[*messages.Claim](t, log, 2); claims[1].Holder != "standby" {
		t.Errorf("the second claim is %q's", claims[1].Holder)
	}
}

func TestATermEndsAtAnotherClaimAndCannotWriteAfterwards(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := newRun(t, b)
	claims, late := make(chan uint64, 8), make(chan error, 8)
	start(t, b, "a", decider.Options{Hook: func(ctx context.Context, term *decider.Term) error {
		claims <- term.Claim()
		<-ctx.Done()
		late <- term.Append(t.Context(), &messages.Exhausted{})
		return nil
	}})
	first := <-claims
	_, err := log.Claim(t.Context(), messages.ByScheduler, "twin")
	ok(t, err)
	if err := <-late; !errors.Is(err, bus.ErrFenced) {
		t.Errorf("an append after the term gave %v", err)
	}
	if second := <-claims; second <= first {
		t.Errorf("claim %d came after claim %d", second, first)
	}
}

func TestATrimmedLogLoadsFromItsSnapshotOrFails(t *testing.T) {
	t.Parallel()
	ctx, b := t.Context(), bustest.New(t)
	log := newRun(t, b)
	_, err := b.Conn().Request("rollmill.r.grader.grade", []byte("not a fact"), time.Minute)
	ok(t, err)
	for _, reason := range []string{"one", "two"} {
		ok(t, log.Append(ctx, &messages.Hold{Reason: reason}))
		fold, _, err := decider.Load(ctx, log)
		ok(t, err)
		ok(t, fold.Save(ctx, log))
	}
	ok(t, log.Trim(ctx, 100, 0))
	ok(t, log.Append(ctx, &messages.Stop{}))
	fold, _, err := decider.Load(ctx, log)
	ok(t, err)
	if s := fold.State; s.Start == nil || s.Stop == nil || s.Hold != "two" || s.Counts.Malformed != 1 {
		t.Errorf("the trimmed log gave %+v", s)
	}

	_, err = b.Conn().Request("$KV."+bus.StateBucket+".snapshots.r", nil, time.Minute)
	ok(t, err)
	if _, _, err := decider.Load(ctx, log); !errors.Is(err, bus.ErrTrimmed) {
		t.Errorf("with no snapshot it gave %v", err)
	}
	run, err := worker.Open(ctx, worker.Options{Bus: b, Run: "r", Worker: "a"})
	ok(t, err)
	limited, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := decider.Run(limited, run, decider.Options{Writer: messages.ByScheduler}); !errors.Is(err, bus.ErrTrimmed) {
		t.Errorf("with no snapshot a decider gave %v", err)
	}
}
