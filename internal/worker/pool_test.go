package worker_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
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
ack_wait_seconds = 4
`

// play is a job that a test holds open.
type play struct {
	*worker.Job
	ctx    context.Context
	run    string
	member int
	end    chan error
}

// member is a worker whose jobs the test ends by hand.
type member struct {
	plays   chan *play
	drain   chan struct{}
	stop    context.CancelFunc
	stopped chan error
}

func join(t *testing.T, b *bus.Bus, slots int) *member {
	ctx, stop := context.WithCancel(t.Context())
	m := &member{plays: make(chan *play, 100), drain: make(chan struct{}), stop: stop, stopped: make(chan error, 1)}
	pool := worker.NewPool(slots)
	var running sync.WaitGroup
	running.Go(func() {
		m.stopped <- worker.Discover(worker.WithDrain(ctx, m.drain), worker.Options{Bus: b, Service: "rollout"},
			func(ctx context.Context, run *worker.Run) error {
				return pool.Serve(ctx, run, worker.Attempts(run.Log, func(ctx context.Context, job *worker.Job) error {
					id := job.Fact.(*messages.Attempt).ID
					p := &play{Job: job, ctx: ctx, run: run.ID, member: id.Member, end: make(chan error, 1)}
					m.plays <- p
					select {
					case err := <-p.end:
						if err != nil {
							return err
						}
						return run.Log.Append(ctx, &messages.Episode{Attempt: id})
					case <-ctx.Done():
						return ctx.Err()
					}
				}))
			})
	})
	t.Cleanup(running.Wait)
	return m
}

func next[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(time.Minute):
		t.Fatal("nothing came for a minute")
		panic("unreachable")
	}
}

func (m *member) expect(t *testing.T, member int) *play {
	t.Helper()
	p := next(t, m.plays)
	if p.member != member {
		t.Fatalf("got attempt %d, want %d", p.member, member)
	}
	return p
}

func add(t *testing.T, log *bus.Log, facts ...messages.Fact) {
	t.Helper()
	if err := log.Append(t.Context(), facts...); err != nil {
		t.Fatal(err)
	}
}

func post(t *testing.T, log *bus.Log, from, to int) {
	t.Helper()
	for i := from; i < to; i++ {
		add(t, log, &messages.Attempt{ID: messages.AttemptID{Member: i}, Lane: "train"})
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for began := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatalf("waited a minute until %s", what)
		}
	}
}

func TestABusyWorkerLeavesTheRestToOthers(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", config)
	post(t, log, 0, 3)
	first := join(t, broker.Connect(), 2)
	next(t, first.plays)
	next(t, first.plays)
	if p := join(t, broker.Connect(), 2).expect(t, 2); p.Deliveries != 1 {
		t.Errorf("the third job had been delivered %d times", p.Deliveries)
	}
}

func TestAVanishedWorkersJobIsDeliveredAgain(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", config)
	post(t, log, 0, 1)
	link := broker.Connect()
	join(t, link, 1).expect(t, 0)
	link.Close()
	if p := join(t, broker.Connect(), 1).expect(t, 0); p.Deliveries < 2 {
		t.Errorf("the job counts %d deliveries", p.Deliveries)
	}
}

func TestAFailedJobComesAgainAndAMalformedOneIsSkipped(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := bustest.Run(t, b, "r", config)
	if _, err := b.Conn().Request("rollmill.r.queue.attempt.train", []byte{0xdd, 0xff, 0xff}, time.Minute); err != nil {
		t.Fatal(err)
	}
	post(t, log, 0, 1)
	m := join(t, b, 1)
	m.expect(t, 0).end <- errors.New("no luck")
	m.expect(t, 0).end <- nil
	eventually(t, "both jobs are acked", func() bool {
		queues, _ := log.Queues(t.Context())
		return len(queues) == 1 && queues[0] == bus.QueueInfo{Name: worker.RolloutQueue}
	})
}

func TestAJobThatAnotherWorkerHoldsIsNotPlayedTwice(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", config)
	post(t, log, 0, 1)
	holder := join(t, broker.Connect(), 1)
	holder.expect(t, 0)
	// As when the ack wait passes during a pause of the broker: stream, consumer, delivery 1, record 2, ordinal 1.
	if _, err := log.Bus().Conn().Request("$JS.ACK.rollmill-log-r.rollout.1.2.1.0.0", []byte("-NAK"), time.Minute); err != nil {
		t.Fatal(err)
	}
	post(t, log, 1, 2)
	join(t, broker.Connect(), 1).expect(t, 1)
}

func TestWorkThatIsDoneOrCancelledIsSkippedAfterAResume(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := bustest.Run(t, b, "r", config)
	post(t, log, 0, 3)
	m := join(t, b, 1)
	m.expect(t, 0).end <- nil
	running := m.expect(t, 1)
	add(t, log, &messages.Cancel{Attempts: []messages.AttemptID{{Member: 1}}})
	next(t, running.ctx.Done())
	if !errors.Is(context.Cause(running.ctx), worker.ErrCancelled) {
		t.Errorf("a cancelled job ended with %v", context.Cause(running.ctx))
	}
	m.expect(t, 2)
	m.stop()
	if err := next(t, m.stopped); err != nil {
		t.Fatal(err)
	}
	if err := log.Resume(t.Context(), ""); err != nil {
		t.Fatal(err)
	}
	join(t, b, 1).expect(t, 2)
}

// After a power cut, the result of a lost attempt can reach the log before its id is used again.
func TestAResultFromBeforeAJobDoesNotSettleIt(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := bustest.Run(t, b, "r", config)
	add(t, log, &messages.Episode{})
	post(t, log, 0, 2)
	join(t, b, 1).expect(t, 0)
}

// The fold ignores such a result, so nothing else would play the attempt before its deadline.
func TestAResultOfAnotherTaskDoesNotSettleAJob(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := bustest.Run(t, b, "r", config)
	post(t, log, 0, 3)
	add(t, log, &messages.Episode{Lane: "train", Index: new(0)})
	add(t, log, &messages.Episode{Attempt: messages.AttemptID{Member: 1}, Lane: "train", Index: new(7)})
	join(t, b, 1).expect(t, 1)
}

func TestAJobCancelledInTheQueueIsNeverHandled(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := bustest.Run(t, b, "r", config)
	m := join(t, b, 1)
	post(t, log, 0, 1)
	m.expect(t, 0)
	post(t, log, 1, 3)
	add(t, log, &messages.Cancel{Attempts: []messages.AttemptID{{Member: 0}, {Member: 1}}})
	m.expect(t, 2)
}

func TestACancelThatTheLogLostCancelsNoLaterJob(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", config)
	restore := broker.BackUp()
	m := join(t, broker.Connect(), 1)
	post(t, log, 5, 6)
	running := m.expect(t, 5)
	add(t, log, &messages.Cancel{Attempts: []messages.AttemptID{{Member: 0}, {Member: 5}}})
	next(t, running.ctx.Done())
	broker.Restart(restore)
	post(t, log, 0, 2)
	m.expect(t, 0)
}

func TestAWorkerOutlastsARestartOfTheBroker(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", config)
	post(t, log, 0, 1)
	m := join(t, broker.Connect(), 2)
	held := m.expect(t, 0)
	broker.Restart(func() { held.end <- nil })
	bustest.Await[*messages.Episode](t, log, 1)
	post(t, log, 1, 2)
	m.expect(t, 1)
}

func TestRunsShareTheSlotsEqually(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	post(t, bustest.Run(t, b, "greedy", config), 0, 200)
	m := join(t, b, 4)
	held := map[string][]*play{}
	take := func() {
		p := next(t, m.plays)
		held[p.run] = append(held[p.run], p)
	}
	for range 4 {
		take()
	}
	post(t, bustest.Run(t, b, "late", config), 0, 200)
	// The greedy run's jobs end one by one and the late run's never do: it must reach its share.
	for len(held["late"]) < 2 {
		held["greedy"][0].end <- nil
		held["greedy"] = held["greedy"][1:]
		take()
	}
}

func TestDrainingFinishesWhatIsHeldAndTakesNoMore(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := bustest.Run(t, b, "r", config)
	post(t, log, 0, 2)
	m := join(t, b, 1)
	held := m.expect(t, 0)
	close(m.drain)
	eventually(t, "the worker says that it drains", func() bool {
		list, _ := b.Workers(t.Context(), "r")
		return len(list) == 1 && list[0].Draining && list[0].Busy == 1
	})
	held.end <- nil
	if err := next(t, m.stopped); err != nil || len(m.plays) > 0 {
		t.Errorf("the worker ended with %v after %d more jobs", err, len(m.plays))
	}
	bustest.Await[*messages.Episode](t, log, 1)
}

func TestADeclinedRunShowsTheReason(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	bustest.Run(t, b, "r", config)
	decline := func(context.Context, *worker.Run) error { return worker.Decline("%s is not installed", "node") }
	err := worker.Discover(t.Context(), worker.Options{Bus: b, Service: "grader", Run: "r"}, decline)
	if err == nil || err.Error() != "grader: node is not installed" {
		t.Errorf("a worker for this run alone ended with %v", err)
	}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = worker.Discover(t.Context(), worker.Options{Bus: b, Service: "grader"}, decline) })
	eventually(t, "the reason is listed", func() bool {
		list, _ := b.Workers(t.Context(), "r")
		return len(list) == 1 && strings.Contains(list[0].Declined, "node")
	})
}

func TestRetiringARunEndsItsJobs(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	log := bustest.Run(t, b, "r", config)
	post(t, log, 0, 1)
	held := join(t, b, 1).expect(t, 0)
	if err := log.Retire(t.Context(), 0); err != nil {
		t.Fatal(err)
	}
	next(t, held.ctx.Done())
}

func TestDemandCountsQueuedAndRunningWorkOverAllRuns(t *testing.T) {
	t.Parallel()
	b := bustest.New(t)
	m := join(t, b, 3)
	for _, id := range []string{"a", "b"} {
		post(t, bustest.Run(t, b, id, config), 0, 2)
		next(t, m.plays)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(worker.Demand{Bus: b})
	eventually(t, "the default pool shows 4 jobs", func() bool {
		families, _ := registry.Gather()
		return len(families) == 1 && families[0].Metric[0].Gauge.GetValue() == 4 && families[0].Metric[0].Label[0].GetValue() == "default"
	})
}

func TestAWorkerThatWasCutOffDropsWhatAnotherHasFinished(t *testing.T) {
	t.Parallel()
	broker := bustest.Start(t)
	log, link := bustest.Run(t, broker.Connect(), "r", config), broker.Connect()
	post(t, log, 0, 1)
	held := join(t, link, 1).expect(t, 0)
	add(t, log, &messages.Episode{})
	if err := link.Conn().ForceReconnect(); err != nil {
		t.Fatal(err)
	}
	next(t, held.ctx.Done())
}
