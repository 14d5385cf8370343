package worker

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/telemetry"
	"github.com/rollmill/rollmill/pkg/messages"
)

// ErrCancelled is the cause of a job's context when the log says that its result is no longer wanted.
var ErrCancelled = errors.New("the job was cancelled")

// Queue is one kind of work in a run's log. A job's work is named by keys, by which the pool knows what is already done.
type Queue struct {
	// Name is shared by all workers that share the work.
	Name string
	// Subjects select the facts that are jobs.
	Subjects []string
	// Handle does a job and appends its result. If it returns an error, the job is delivered again.
	Handle func(context.Context, *Job) error

	// Keys names the results that a job asks for. A job that asks for none is acked unhandled. Optional.
	Keys func(messages.Fact) []string
	// Results select the facts that settle keys. A job that comes again is acked unhandled if all its keys are settled.
	Results []string
	// Cancels select the facts that settle keys from outside. They also end the context of a running job.
	Cancels []string
	// Settles returns the keys that a fact of Results or Cancels settles.
	Settles func(messages.Fact) []string
	// Task tells jobs with the same keys apart, since a log that lost its tail uses keys again. A result that names a
	// task settles only a job of that task. Optional.
	Task func(messages.Fact) string
}

// RolloutQueue is the name of the queue of attempts.
const RolloutQueue = "rollout"

// Attempts is the queue of a run's attempts in all lanes. Each job's Fact is a *messages.Attempt.
func Attempts(log *bus.Log, handle func(context.Context, *Job) error) Queue {
	return Queue{
		Name: RolloutQueue, Subjects: log.Subjects(&messages.Attempt{}), Handle: handle,
		Results: log.Subjects(&messages.Episode{}), Cancels: log.Subjects(&messages.Cancel{}),
		Keys: attemptKeys, Settles: attemptKeys, Task: attemptTask,
	}
}

func attemptKeys(fact messages.Fact) (keys []string) {
	switch f := fact.(type) {
	case *messages.Attempt:
		keys = append(keys, f.ID.String())
	case *messages.Episode:
		keys = append(keys, f.Attempt.String())
	case *messages.Cancel:
		for _, id := range f.Attempts {
			keys = append(keys, id.String())
		}
	}
	return keys
}

// attemptTask must tell apart what the fold does, or an attempt whose only result is ignored would not be played.
func attemptTask(fact messages.Fact) string {
	const format = "%q %q %d"
	switch f := fact.(type) {
	case *messages.Attempt:
		return fmt.Sprintf(format, f.Lane, f.Environment, f.Index)
	case *messages.Episode:
		if f.Index != nil {
			return fmt.Sprintf(format, f.Lane, f.Environment, *f.Index)
		}
	}
	return ""
}

// Job is one fact to work on.
type Job struct {
	Fact messages.Fact
	// Position is the fact's place in the log.
	bus.Position
	// Deliveries counts the times that the broker has handed the job out, this one included.
	Deliveries int

	queue    *served
	delivery *bus.Job
	keys     []string
	arrived  time.Time
	cancel   context.CancelCauseFunc
	// handling is false while the pool is still finding out whether the job is done or held elsewhere.
	handling bool
}

// Paused reports whether this process has stood still for long since the job came, as under SIGSTOP or in a suspended
// machine. A time limit that passed meanwhile is no fault of the policy.
func (j *Job) Paused() bool { return j.queue.pool.pausedSince(j.arrived) }

// served is a queue while a pool serves it. The pool's lock guards the fields after settled.
type served struct {
	Queue
	pool    *Pool
	run     *Run
	ctx     context.Context
	meter   telemetry.JobMeter
	running sync.WaitGroup
	settled settled

	link *bus.Queue
	// credit is how many jobs may still come for the pulls so far.
	credit int
	pulled time.Time
	closed bool
	jobs   map[uint64]*Job
	// byKey finds the job that a cancel names, and cancelled remembers a cancel that came before its job.
	byKey     map[string]*Job
	cancelled map[string]uint64
	// newest is the highest sequence that was delivered here.
	newest uint64
}

func (q *served) serve(ctx context.Context) error {
	stop, err := q.run.Log.AnswerHolds(q.Name, q.holds)
	if err != nil {
		return err
	}
	defer stop()
	options := bus.QueueOptions{Name: q.Name, Subjects: q.Subjects, AckWait: q.run.AckWait()}
	tick := time.NewTicker(options.AckWait / 3)
	defer tick.Stop()
	for {
		link, err := q.run.Log.OpenQueue(ctx, options, q.arrive, q.unfilled)
		if err != nil {
			return err
		}
		q.settled.reset()
		q.pool.locked(func() { q.link, q.credit = link, 0 })
		q.review(ctx)
		for broken, beat := false, time.Now(); !broken && ctx.Err() == nil; {
			select {
			case <-tick.C:
				if q.heartbeat(); time.Since(beat) > options.AckWait {
					q.review(ctx)
				}
				beat = time.Now()
			case <-link.Broken():
				broken = true
			case <-ctx.Done():
			}
		}
		q.pool.locked(func() {
			// The log may have lost these cancels. The jobs of those that it kept now come as suspects.
			q.link = nil
			clear(q.cancelled)
		})
		link.Close()
		if err := bus.Sleep(ctx, 20*time.Millisecond); err != nil {
			return err
		}
		q.heartbeat()
	}
}

func (q *served) heartbeat() {
	var beats []*bus.Job
	q.pool.locked(func() {
		if q.link != nil && q.credit > 0 && time.Since(q.pulled) > pullExpires+5*time.Second {
			q.link.Break() // The broker ends every pull in time, so this one was lost.
		}
		for _, job := range q.jobs {
			beats = append(beats, job.delivery)
		}
		for key, seq := range q.cancelled {
			// Its job can now only come as a suspect, which is looked up in the log.
			if seq < q.newest && len(q.pool.waiting) == 0 {
				delete(q.cancelled, key)
			}
		}
	})
	for _, job := range beats {
		job.Heartbeat()
	}
	q.settled.expire()
}

// review cancels the jobs that another worker has finished while this one was cut off or paused.
func (q *served) review(ctx context.Context) {
	var held []*Job
	q.pool.locked(func() {
		for _, job := range q.jobs {
			if job.handling && len(job.keys) > 0 && q.Settles != nil {
				held = append(held, job)
			}
		}
	})
	since := time.Now()
	q.running.Go(func() {
		for _, job := range held {
			if done, err := q.settled.has(ctx, q, job, since); err != nil {
				return
			} else if done {
				job.cancel(ErrCancelled)
			}
		}
	})
}

func (q *served) holds(at bus.Position) bool {
	q.pool.mu.Lock()
	defer q.pool.mu.Unlock()
	job := q.jobs[at.Seq]
	return job != nil && job.handling && job.Time.Equal(at.Time)
}

func (q *served) unfilled(n int) { q.pool.locked(func() { q.credit = max(0, q.credit-n) }) }

func (q *served) arrive(delivery *bus.Job) {
	job := &Job{Position: delivery.Position, Deliveries: delivery.Deliveries, queue: q, delivery: delivery, arrived: time.Now()}
	facts, err := delivery.Facts()
	delivery.Data = nil
	if err != nil || len(facts) != 1 {
		q.run.Logger.Warn("skipping a malformed job", "seq", job.Seq, "error", err)
	} else if job.Fact = facts[0]; q.Keys != nil {
		job.keys = q.Keys(job.Fact)
	}
	q.pool.locked(func() {
		q.credit, q.newest = max(0, q.credit-1), max(q.newest, job.Seq)
		switch held := q.jobs[job.Seq]; {
		case job.Fact == nil, q.Keys != nil && len(job.keys) == 0:
			delivery.Ack()
		case held != nil && held.Time.Equal(job.Time):
			held.delivery = delivery
		case q.closed || q.pool.draining:
			delivery.Return(0)
		default:
			q.jobs[job.Seq] = job
			q.pool.waiting = append(q.pool.waiting, job)
		}
	})
}

// start runs a job in a slot. The caller holds the pool's lock.
func (q *served) start(job *Job) {
	var ctx context.Context
	ctx, job.cancel = context.WithCancelCause(q.ctx)
	if len(q.Cancels) > 0 {
		for _, key := range job.keys {
			if q.byKey[key] = job; q.cancelled[key] > job.Seq {
				job.cancel(ErrCancelled)
			}
		}
	}
	delivery := job.delivery
	q.running.Go(func() {
		defer job.cancel(nil)
		growStack(0)
		began := q.meter.Begin()
		outcome := q.work(ctx, job, delivery)
		q.meter.End(began, outcome)
		q.pool.locked(func() { q.pool.release(job) })
	})
}

// work answers the broker, and returns what became of the job.
func (q *served) work(ctx context.Context, job *Job, delivery *bus.Job) string {
	skip, err := q.triage(ctx, job, delivery)
	if err == nil && skip == "" && ctx.Err() == nil {
		q.pool.mu.Lock()
		job.handling = true
		q.pool.mu.Unlock()
		if err = q.Handle(ctx, job); err == nil && ctx.Err() == nil {
			// The result is in the log by now, so a crash before the ack only repeats work.
			delivery.Ack()
			return "done"
		}
	}
	switch {
	case errors.Is(context.Cause(ctx), ErrCancelled):
		delivery.Ack()
		return "cancelled"
	case skip == alreadyDone:
		delivery.Ack()
		return skip
	case skip == heldElsewhere:
		return skip // No answer: the holder's heartbeats and ack count for this delivery too.
	case ctx.Err() != nil:
		delivery.Return(0)
		return "returned"
	}
	q.run.Logger.Warn("a job failed and will be delivered again", "seq", job.Seq, "error", err)
	delivery.Return(min(time.Duration(job.Deliveries)*250*time.Millisecond, 10*time.Second))
	return "failed"
}

const (
	alreadyDone   = "already_done"
	heldElsewhere = "held_elsewhere"
)

// triage returns a reason not to handle a job. Without it, a pause of the broker would have everything in flight played
// twice and the shorter play kept.
func (q *served) triage(ctx context.Context, job *Job, delivery *bus.Job) (string, error) {
	if !delivery.Suspect {
		return "", nil
	}
	if skip, err := q.lookUp(ctx, job); skip != "" || err != nil || job.Deliveries == 1 {
		return skip, err
	}
	if q.run.Log.Held(ctx, q.Name, job.Position, min(max(q.run.AckWait()/2, time.Second), 2*time.Second)) {
		return heldElsewhere, nil
	}
	return q.lookUp(ctx, job) // The holder may have finished instead of answering.
}

func (q *served) lookUp(ctx context.Context, job *Job) (string, error) {
	if len(job.keys) == 0 || q.Settles == nil {
		return "", nil
	}
	// A first delivery is suspect only for what happened before the queue was opened, which any reading covers.
	var since time.Time
	if job.Deliveries > 1 {
		since = time.Now()
	}
	if done, err := q.settled.has(ctx, q, job, since); err != nil || !done {
		return "", err
	}
	return alreadyDone, nil
}

// watchCancels follows the cancels after a sequence. Earlier ones concern only jobs that come as suspects.
func (q *served) watchCancels(ctx context.Context, after uint64) error {
	return q.run.Log.Watch(ctx, after, q.Cancels, func(r bus.Record) error {
		keys := q.keysOf(r)
		q.pool.locked(func() {
			for _, key := range keys {
				if job := q.byKey[key]; job != nil {
					job.cancel(ErrCancelled)
				} else {
					q.cancelled[key] = r.Seq
				}
			}
		})
		return nil
	})
}

func (q *served) taskOf(fact messages.Fact) string {
	if q.Task == nil {
		return ""
	}
	return q.Task(fact)
}

func (q *served) keysOf(r bus.Record) (keys []string) {
	facts, _ := r.Facts() // The fold is what records a malformed message.
	for _, fact := range facts {
		keys = append(keys, q.Settles(fact)...)
	}
	return keys
}
