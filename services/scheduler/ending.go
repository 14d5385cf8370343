package scheduler

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
)

// maxStepFailures is how often the trainer may fail at one batch.
const maxStepFailures = 3

// ending returns the fact that ends the run or its training, if one is due.
func ending(s *runstate.State, alarm *runstate.Alarm) messages.Fact {
	if s.Unreadable != "" {
		return failed("bad_config", "this build cannot use the run's config: %s", s.Unreadable)
	}
	if end := done(s); end != nil {
		return end
	}
	if s.Stop != nil {
		return &messages.End{Status: messages.StatusStopped, Reason: "stopped", Detail: s.Stop.Reason}
	}
	for stage, streak := range s.Failures {
		if streak.Count >= s.Settings.MaxFailures {
			return failed("failures", "%d failures in a row in %s; the last: %s", streak.Count, runstate.Stage(stage), streak.Last)
		}
	}
	if u := s.Unusable; atUnusableLimit(s) && len(s.Open()) == len(s.Complete()) && !s.Saturated && !s.StepsSpent() {
		if !u.BelowBest && s.Risen() {
			return &messages.Exhausted{Saturated: true}
		}
		return unusable(s)
	}
	if end := cmp.Or(trainerFailure(s, alarm), untakenQueue(s, alarm), stall(s, alarm)); end != nil {
		return end
	}
	return nil
}

// atUnusableLimit pauses admission. The run ends only if the groups that are still pending are of
// no use either: those with equal rewards often finish first, and would make a streak by that alone.
func atUnusableLimit(s *runstate.State) bool { return s.Unusable.Count >= s.Settings.MaxUnusable }

func failed(reason, format string, args ...any) *messages.End {
	return &messages.End{Status: messages.StatusFailed, Reason: reason, Detail: fmt.Sprintf(format, args...)}
}

// overdue ends a run on a deadline, naming what it waited for.
func overdue(s *runstate.State, now time.Time, reason, advice string) *messages.End {
	_, waiting := s.Waiting(now)
	return failed(reason, "%s; %s, then resume the run", waiting, advice)
}

func done(s *runstate.State) *messages.End {
	if !s.TrainingOver() || len(s.Groups) > 0 || len(s.Rounds) > 0 || s.NeedsFinalCheckpoint() {
		return nil
	}
	end := &messages.End{Status: messages.StatusDone}
	switch {
	case s.Start.Recipe == messages.RecipePlay:
		end.Reason = "played"
	case s.StepsSpent():
		end.Reason = "max_steps"
	case s.Saturated:
		end.Reason = "saturated"
		end.Detail = fmt.Sprintf("%d groups in a row earned the best reward in every member, so these tasks have nothing left to teach", s.Settings.MaxUnusable)
	case s.Policy.Version == 0 && s.Unusable.Count > 0:
		// The tasks ran out before the limit on unusable groups, and still nothing was trained.
		return unusable(s)
	default:
		end.Reason, end.Detail = "exhausted", fmt.Sprintf("the tasks ran out (training.num_epochs = %d)", s.Settings.Epochs)
	}
	return end
}

func unusable(s *runstate.State) *messages.End {
	u := s.Unusable
	var counts []string
	for _, outcome := range slices.Sorted(maps.Keys(u.Outcomes)) {
		counts = append(counts, fmt.Sprintf("%d %s", u.Outcomes[outcome], outcome))
	}
	advice := "`rollmill check --play` shows a group's replies and rewards"
	if crashing := s.Crashing(); crashing != "" {
		advice = crashing
	} else if 2*u.Outcomes[messages.NoVariance] > u.Count {
		advice = "a group teaches only if its members' rewards differ: check the grader, or use tasks that the model sometimes solves"
	} else if 2*u.Outcomes[messages.TooManyTokens] > u.Count {
		advice = "a group must fit in one step: lower training.group_size or sampling.max_trajectory_tokens"
	}
	return failed("unusable_groups", "%d groups in a row gave nothing to train on (%s); %s. The latest: %s",
		u.Count, strings.Join(counts, ", "), advice, strings.Join(u.Samples, "; "))
}

func trainerFailure(s *runstate.State, alarm *runstate.Alarm) *messages.End {
	if !s.AwaitsTrainer() {
		return nil
	}
	failure := s.StepFailure
	if last := failure.Last; last != nil && (last.Permanent || failure.Count >= maxStepFailures) {
		if !s.Ready {
			return failed("trainer", "the trainer could not start: %s", last.Error)
		}
		return failed("trainer", "the trainer failed at step %d: %s", last.Step, last.Error)
	}
	if s.Ready && failure.Away >= s.Settings.QueueTimeout {
		return failed("trainer", "the trainer has been out of reach for %v: %s; start it, then resume the run", s.Settings.QueueTimeout, failure.Last.Error)
	}
	limit, key := s.Settings.StepTimeout, "backend.step_timeout_seconds"
	for _, b := range s.Batches {
		// After a trainer's death these are replayed before the next step.
		limit += 2 * b.Took
	}
	if !s.Ready {
		limit, key = s.Settings.StartTimeout, "backend.start_timeout_seconds"
	}
	if s.Claims[messages.ByBridge].Seq == 0 && alarm.Passed(s.TrainerSince, s.Settings.QueueTimeout) {
		return overdue(s, alarm.Now, "no_taker", "start `rollmill serve trainer-bridge`")
	}
	// The bridge has the same limit on each call. It gets the time to report that, or to recover.
	if alarm.Passed(s.TrainerSince, limit+s.Settings.QueueTimeout) {
		return overdue(s, alarm.Now, "trainer", "check the trainer and its bridge, or raise "+key)
	}
	return nil
}

// untakenQueue ends a run whose work no worker takes. Its open groups stay open for a resume.
func untakenQueue(s *runstate.State, alarm *runstate.Alarm) *messages.End {
	var oldest *runstate.Member
	var answered time.Time
	playing := 0
	for _, source := range s.Sources {
		queue := &source.Queues[runstate.StagePlay]
		playing, answered = playing+queue.Taken().Len(), later(answered, queue.Answered)
		if m := queue.Waiting().First(); m != nil && (oldest == nil || m.Move < oldest.Move) {
			oldest = m
		}
		for _, stage := range []runstate.Stage{runstate.StageGrade, runstate.StageCompare} {
			m := source.Queues[stage].Waiting().First()
			if m == nil {
				continue
			}
			grader := m.Awaited(stage == runstate.StageCompare)
			if alarm.Passed(later(m.Since, lastAnswer(s, source, stage, grader)), source.GradeTimeout) {
				return failed("no_taker", "grader %s has given no result for %v, and %d episodes of lane %s wait for it; start a worker for that grader, then resume the run",
					grader, source.GradeTimeout, source.Queues[stage].Len(), source.Lane)
			}
		}
	}
	if oldest != nil && playing == 0 && alarm.Passed(later(oldest.Since, answered), s.Settings.QueueTimeout) {
		return failed("no_taker", "no rollout worker has taken an attempt of lane %s for %v; start one, or see why the workers decline the run or cannot reach the sampler, then resume the run",
			oldest.Group().Lane, s.Settings.QueueTimeout)
	}
	return nil
}

// lastAnswer is when a grader last finished a member. Its queue may be busy with another lane's backlog.
func lastAnswer(s *runstate.State, of *runstate.Source, stage runstate.Stage, grader string) (at time.Time) {
	for _, source := range s.Sources {
		if source == of || slices.ContainsFunc(source.Graders, func(g runstate.Grader) bool { return g.Name == grader }) {
			at = later(at, source.Queues[stage].Answered)
		}
	}
	return at
}

// stall is the deadline behind all others, for the waits that no other rule ends: an absent
// batcher, or a hold that is never lifted.
func stall(s *runstate.State, alarm *runstate.Alarm) *messages.End {
	if s.AwaitsTrainer() {
		return nil
	}
	var longest time.Duration
	for _, source := range s.Sources {
		if source.Sampling() > 0 {
			longest = max(longest, s.Settings.RolloutTimeout+maxRetryPause)
		}
		if source.Grading() > 0 {
			longest = max(longest, source.GradeTimeout)
		}
	}
	if !alarm.Passed(s.Progress, longest+s.Settings.QueueTimeout) {
		return nil
	}
	if s.Hold != "" {
		return failed("held", "admission has been on hold for %v: %s; resume the run once that is mended", s.Settings.QueueTimeout, s.Hold)
	}
	return overdue(s, alarm.Now, "stalled", "check that every service is running")
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
