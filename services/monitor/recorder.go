package monitor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/report"
	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

// recorder follows one run's log from one commit on.
type recorder struct {
	options  Options
	run      *worker.Run
	dir      rundir.Dir
	warnings *warnings
	writer   *rundir.Writer
	// head is the log's last record when the recorder opened. An end before it may have been resumed.
	head uint64
	// skew is the broker's clock minus ours.
	skew time.Duration

	// mu guards the rest, and the writer.
	mu    sync.Mutex
	state *runstate.State
	tally tally
	held  episodeCache
	ahead ahead
	// torn says that a record is in the fold but its rows are not all written, so nothing may be committed.
	torn bool
	// toldSteps and toldEvals count the rows to come that an earlier process has already reported.
	toldSteps, toldEvals int
}

// record returns nil when the run has ended and its end is in the directory.
func (r *recorder) record(ctx context.Context) (err error) {
	defer func() { err = errors.Join(err, r.writer.Close()) }()
	r.held = newEpisodeCache()
	defer r.held.spool.Clear()
	keeper := &keeper{recorder: r, committed: r.state.Seq, keeps: map[uint64]uint64{}}
	if !r.ended() {
		following, stop := context.WithCancelCause(ctx)
		var chores sync.WaitGroup
		chores.Go(func() { stop(keeper.keep(following)) })
		chores.Go(func() { stop(r.watch(following)) })
		err = r.run.Log.Follow(following, r.tally.At, func(record bus.Record) error { return r.apply(following, record) })
		if err != nil && following.Err() != nil {
			err = context.Cause(following)
		}
		stop(nil)
		chores.Wait()
	}
	if err != nil {
		if ctx.Err() != nil {
			_, _ = keeper.commit() // only spares the next monitor some work
		}
		return err
	}
	if _, err := keeper.commit(); err != nil {
		return err
	}
	if err := r.dir.WritePipeline(r.pipeline(nil, nil)); err != nil {
		return err
	}
	return r.dir.UpdateInfo(func(info *rundir.Info) {
		end := r.state.End
		info.Status, info.Reason, info.Detail, info.Ended = string(end.Status), end.Reason, end.Detail, r.state.Now.UTC()
		info.Checkpoints = r.tally.Checkpoints
	})
}

func (r *recorder) ended() bool { return r.state.End != nil && r.state.Seq >= r.head }

func (r *recorder) apply(ctx context.Context, record bus.Record) error {
	facts, undecodable := record.Facts()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.torn = true
	wasReady, checkpoint := r.state.Ready, r.state.Checkpoint
	events := r.state.Apply(record.Seq, record.Time, facts, undecodable)
	for _, fact := range facts {
		switch f := fact.(type) {
		case *messages.Episode:
			r.held.offer(r.state, record, f)
		case *messages.Resume:
			r.tally.StepFrom = r.state.Now
		case *messages.Ready:
			if !wasReady && r.state.Ready {
				r.tally.StepFrom = r.state.Now
				if err := r.trainerEvals(0, f.Metrics); err != nil {
					return err
				}
			}
		}
	}
	for len(events) > 0 {
		covered := r.readAhead(ctx, events)
		for _, event := range events[:covered] {
			if err := r.handle(ctx, event); err != nil {
				return err
			}
		}
		events, r.ahead = events[covered:], ahead{}
	}
	if c := r.state.Checkpoint; c != checkpoint {
		if err := r.noteVersion(c.Version, c.Path, c.Keep); err != nil {
			return err
		}
	}
	if r.tally.At, r.torn = record.Position, false; r.ended() {
		return bus.Stop
	}
	return nil
}

func (r *recorder) handle(ctx context.Context, event runstate.Event) error {
	switch e := event.(type) {
	case runstate.GroupJudged:
		if e.Group.Training() {
			r.tally.judged(e.Group, r.severalEnvironments(e.Group))
		}
	case runstate.GroupClosed:
		if e.Group.Training() {
			r.tally.closed(e.Group)
		}
		return r.archive(ctx, e.Group)
	case runstate.StepTaken:
		return r.step(e)
	case runstate.RoundFinished:
		return r.eval(e.Round)
	}
	return nil
}

func (r *recorder) severalEnvironments(g *runstate.Group) bool {
	return slices.ContainsFunc(r.state.Sources, func(s *runstate.Source) bool { return s.Lane == g.Lane && s.Environment != g.Environment })
}

func (r *recorder) step(e runstate.StepTaken) error {
	row := r.tally.step(r.state, e, len(e.Groups) > 0 && r.severalEnvironments(e.Groups[0]))
	r.writer.Step(row)
	if err := r.writer.Flush(); err != nil {
		return err
	}
	r.review(row)
	r.reviewSize(e)
	if r.toldSteps--; r.toldSteps < 0 && r.options.OnStep != nil {
		r.options.OnStep(row)
	}
	return r.trainerEvals(e.Step.Policy.Version, e.Step.Metrics)
}

// eval scores a finished round from the archive, so that the fold need not carry its rewards.
func (r *recorder) eval(round *runstate.Round) error {
	if err := r.writer.Flush(); err != nil {
		return err
	}
	archive, err := r.dir.Archive()
	if err != nil {
		return err
	}
	defer archive.Close()
	version := round.Policy.Version
	score, err := report.ScoreOf(archive, rundir.Filter{Lane: round.Lane, From: &version, To: &version}, r.run.Config.Eval.PassReward)
	if err != nil {
		return fmt.Errorf("score eval set %s: %w", round.Lane, err)
	}
	return r.writeEval(rundir.Eval{Set: round.Lane, Step: version, Metrics: score.Metrics()})
}

// trainerEvals records the metrics named eval/SET/NAME, which is how a validation loss arrives.
func (r *recorder) trainerEvals(version int, metrics map[string]float64) error {
	for _, set := range r.run.Config.EvalLanes() {
		row := rundir.Eval{Set: set, Step: version, Metrics: map[string]float64{}}
		for name, value := range metrics {
			if name, ok := strings.CutPrefix(name, "eval/"+set+"/"); ok {
				row.Metrics[name] = value
			}
		}
		if len(row.Metrics) == 0 {
			continue
		}
		if err := r.writeEval(row); err != nil {
			return err
		}
	}
	return nil
}

func (r *recorder) writeEval(row rundir.Eval) error {
	r.writer.Eval(row)
	if err := r.writer.Flush(); err != nil {
		return err
	}
	if r.toldEvals--; r.toldEvals < 0 && r.options.OnEval != nil {
		r.options.OnEval(row)
	}
	return nil
}

// noteVersion lists a saved version in run.json. One that is not kept is listed until the next checkpoint replaces it.
func (r *recorder) noteVersion(version int, path string, keep bool) error {
	saved := rundir.Checkpoint{Step: version, Path: r.dir.Relative(path), Temporary: !keep}
	list := slices.DeleteFunc(slices.Clone(r.tally.Checkpoints), func(c rundir.Checkpoint) bool {
		return c.Temporary || (keep && c.Step == version)
	})
	if !slices.ContainsFunc(list, func(c rundir.Checkpoint) bool { return c.Step == version }) {
		list = append(list, saved)
	}
	r.tally.Checkpoints = list
	return r.dir.UpdateInfo(func(info *rundir.Info) { info.Checkpoints = list })
}
