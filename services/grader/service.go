// Package grader is the service that scores episodes and groups. It keeps no
// state: it reads a fact, runs the graders of its pools, and appends their results.
package grader

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/rollmill/rollmill/internal/bundle"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Options configures Run.
type Options struct {
	Bus    *bus.Bus
	Logger *slog.Logger
	// Run, unless empty, is the only run to serve.
	Run string
	// Worker names this process. The default is worker.Name().
	Worker string
	// Pools are the pools of graders to run. None means all of them.
	Pools []string
	// Slots is how many episodes and groups are graded at once, shared fairly
	// among the runs. 0 gives each run its max_concurrent_verifiers.
	Slots int
	// Bytes bounds the size of the transcripts that are graded at once. The default is worker.DefaultBudget.
	Bytes int
}

// Run grades until ctx ends.
func Run(ctx context.Context, o Options) error {
	shared, budget := worker.NewPool(o.Slots), worker.NewBudget(o.Bytes)
	discovery := worker.Options{Bus: o.Bus, Logger: o.Logger, Service: "grader", Worker: o.Worker, Pools: o.Pools, Run: o.Run}
	return worker.Discover(ctx, discovery, func(ctx context.Context, run *worker.Run) error {
		slots := shared
		if o.Slots == 0 {
			slots = worker.NewPool(run.Config.Rollout.MaxConcurrentVerifiers)
		}
		return serve(ctx, run, slots, budget, o.Pools)
	})
}

func serve(ctx context.Context, run *worker.Run, slots *worker.Pool, budget *worker.Budget, pools []string) error {
	if run.Start.Recipe == messages.RecipeSFT {
		return nil
	}
	graders := newRoster(setting{
		config: run.Config, logger: run.Logger, log: run.Log, worker: run.Worker,
		folder: func(ctx context.Context) (*bundle.Folder, error) {
			return bundle.Open(ctx, run.Log.Bus(), run.Start, run.Config)
		},
	})
	defer graders.close()
	var queues []worker.Queue
	for _, d := range graders.desks {
		subjects := run.Log.Subjects(d.fact())
		if d.external || len(pools) > 0 && !slices.Contains(pools, d.pool) {
			// With its queue there, status and autoscalers see the work that waits for others.
			if err := run.Log.CreateQueue(ctx, bus.QueueOptions{Name: d.queue, Subjects: subjects, AckWait: run.AckWait()}); err != nil {
				return err
			}
			continue
		}
		if err := d.open(ctx); err != nil {
			return worker.Decline("%v", err)
		}
		queues = append(queues, worker.Queue{
			Name: d.queue, Subjects: subjects, Keys: d.keys, Results: run.Log.Subjects(&messages.Grade{}), Settles: settles,
			Handle: func(ctx context.Context, job *worker.Job) error { return handle(ctx, run, d, budget, job) },
		})
	}
	return slots.Serve(ctx, run, queues...)
}

// keys names the results that a fact asks of the desk.
func (d *desk) keys(fact messages.Fact) (keys []string) {
	switch f := fact.(type) {
	case *messages.Episode:
		if f.NeedsGrades() {
			for _, g := range d.graders[envKey{f.Lane, f.Environment}] {
				keys = append(keys, key(f.ID, g.Name))
			}
		}
	case *messages.Group:
		if len(f.Members) > 0 {
			for _, g := range d.graders[envKey{f.Lane, f.Environment}] {
				keys = append(keys, key(f.Members[0].Episode, g.Name))
			}
		}
	}
	return keys
}

func settles(fact messages.Fact) (keys []string) {
	if grade, ok := fact.(*messages.Grade); ok {
		for _, s := range grade.Scores {
			keys = append(keys, key(s.Episode, s.Grader))
		}
	}
	return keys
}

func key(episode messages.EpisodeID, grader string) string { return string(episode) + " " + grader }

func handle(ctx context.Context, run *worker.Run, d *desk, budget *worker.Budget, job *worker.Job) error {
	var env envKey
	var members []member
	var err error
	switch f := job.Fact.(type) {
	case *messages.Episode:
		env, members = envKey{f.Lane, f.Environment}, []member{{Episode: f}}
	case *messages.Group:
		env = envKey{f.Lane, f.Environment}
		members, err = readMembers(ctx, run.Log, f)
	}
	bytes := 0
	for _, m := range members {
		if m.TranscriptRef != nil {
			bytes += min(m.TranscriptRef.Bytes, messages.MaxBytes)
		}
	}
	return budget.Spend(ctx, bytes, func() error { return grade(ctx, run, d.graders[env], job, members, err) })
}

// grade scores the members, unless reading their facts ended in err.
func grade(ctx context.Context, run *worker.Run, graders []*grader, job *worker.Job, members []member, err error) error {
	for i := 0; i < len(members) && err == nil; i++ {
		members[i].transcript, err = run.Log.Transcript(ctx, members[i].Episode)
	}
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return err
	}
	lost := err

	graders = slices.DeleteFunc(slices.Clone(graders), func(g *grader) bool {
		return g.implied && lost == nil && !slices.ContainsFunc(members, func(m member) bool { return m.GradeGroup })
	})
	results, failures := make([][]messages.Grading, len(graders)), make([]error, len(graders))
	var running sync.WaitGroup
	for i, g := range graders {
		work := func() {
			if lost != nil {
				results[i] = g.gradings(members, nil, fmt.Errorf("the episode's record is no longer in the log: %w", lost))
				return
			}
			if failures[i] = g.open(ctx); failures[i] != nil {
				run.SetDeclined(failures[i].Error())
				return
			}
			scores, err := g.score(ctx, members)
			if errors.Is(err, worker.ErrTimeout) && job.Paused() {
				failures[i] = errors.New("this worker was paused while the grader's clock ran")
			}
			results[i] = g.gradings(members, scores, err)
		}
		if i == len(graders)-1 {
			work()
		} else {
			running.Go(work)
		}
	}
	running.Wait()
	// A grader that was cut short by a shutdown has no result, not an error.
	if err := errors.Join(append(failures, ctx.Err())...); err != nil || len(graders) == 0 {
		return err
	}
	return record(ctx, run, slices.Concat(results...))
}

// record appends the results, in parts if they are too many for one fact.
func record(ctx context.Context, run *worker.Run, gradings []messages.Grading) error {
	err := run.Log.Join(ctx, &messages.Grade{Scores: gradings, Worker: run.Worker})
	if half := len(gradings) / 2; errors.Is(err, bus.ErrTooLarge) && half > 0 {
		// The half with a group's first member goes last, since that member's result marks the job as done.
		if err = record(ctx, run, gradings[half:]); err == nil {
			err = record(ctx, run, gradings[:half])
		}
	}
	return err
}

// readMembers returns every member also beside an error, so that each can be told of it.
func readMembers(ctx context.Context, log *bus.Log, group *messages.Group) ([]member, error) {
	members := make([]member, len(group.Members))
	for i, m := range group.Members {
		members[i].Episode = &messages.Episode{ID: m.Episode, Attempt: m.Attempt}
	}
	for i, m := range group.Members {
		stored, err := log.Record(ctx, m.Seq)
		if err != nil {
			return members, err
		}
		facts, _ := stored.Facts() // A malformed one holds no episode either.
		at := slices.IndexFunc(facts, func(f messages.Fact) bool {
			e, ok := f.(*messages.Episode)
			return ok && e.ID == m.Episode
		})
		if at < 0 {
			return members, bus.ErrNotFound
		}
		members[i].Episode = facts[at].(*messages.Episode)
	}
	return members, nil
}
