package worker

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
)

// settled is the set of keys that the log shows as done. It is built when a suspect job comes, shared by the many that
// come after a fault, and dropped when they stop, so a healthy worker reads no results at all.
type settled struct {
	stale atomic.Bool

	mu sync.Mutex
	// keys holds the sequence of each key's last result.
	keys       map[result]uint64
	seq        uint64
	read, used time.Time
}

// result is a key, with the task that its result names, if any.
type result struct{ key, task string }

// reset forgets the set, since the log that it came from may have lost its tail.
func (s *settled) reset() { s.stale.Store(true) }

func (s *settled) expire() {
	if s.mu.TryLock() {
		defer s.mu.Unlock()
		if time.Since(s.used) > 30*time.Second {
			s.keys = nil
		}
	}
}

// has reports whether all of a job's keys are settled, by a reading of the log that began after since.
func (s *settled) has(ctx context.Context, q *served, job *Job, since time.Time) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used = time.Now()
	if s.stale.Swap(false) || s.keys == nil {
		s.keys, s.seq, s.read = map[result]uint64{}, 0, time.Time{}
	}
	if !s.covers(job) && !s.read.After(since) {
		began := time.Now()
		err := q.run.Log.Scan(ctx, s.seq, slices.Concat(q.Results, q.Cancels), func(r bus.Record) error {
			s.seq = r.Seq
			facts, _ := r.Facts() // The fold is what records a malformed message.
			for _, fact := range facts {
				for _, key := range q.Settles(fact) {
					s.keys[result{key, q.taskOf(fact)}] = r.Seq
				}
			}
			return nil
		})
		if err != nil {
			return false, err
		}
		s.read = began
	}
	return s.covers(job), nil
}

// covers counts only results that follow the job. An earlier one is for a job that the log lost, and whose key is in
// use again.
func (s *settled) covers(job *Job) bool {
	task := job.queue.taskOf(job.Fact)
	for _, key := range job.keys {
		if max(s.keys[result{key, ""}], s.keys[result{key, task}]) < job.Seq {
			return false
		}
	}
	return true
}
