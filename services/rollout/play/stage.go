package play

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rollmill/rollmill/internal/images"
	"github.com/rollmill/rollmill/internal/proc"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/gateway"
	"github.com/rollmill/rollmill/services/rollout/ledger"
)

const (
	releaseTime = 5 * time.Minute
	maxDetail   = 16 << 10
)

// Stage is everything that the episodes of one environment share.
type Stage struct {
	Env     Env
	Runtime Runtime
	Model   *ledger.Model
	// Sampler names the sampler in errors.
	Sampler string
	Images  *images.Store
	// TasksDir is where the paths in a task's row start.
	TasksDir string
	Gateway  *gateway.Gateway
	// Overridden hears of the sampling settings that agents ask for in vain. Optional.
	Overridden func(parameters []string)
	// Latest returns the run's newest policy. Without it, episodes keep their first.
	Latest func() messages.Policy
	// Slots, unless nil, bounds the agents that act at once, so that other episodes can set up meanwhile.
	Slots chan struct{}
}

// Record is a played episode. Its fact does not refer to its tokens or its transcript yet.
type Record struct {
	Fact       *messages.Episode
	Tokens     messages.Tokens
	Transcript messages.Transcript
}

// Play plays an attempt. If the context has ended by its return, the record is of no use. paused, unless nil, reports
// whether this process stood still meanwhile.
//
// From here down to the sampler's call, the functions that stay on the stack keep their large values in helpers. An
// episode that waits then fits in a stack of 8 KiB and not 16, which is 0.8 GiB for every 100,000 in flight.
func (s *Stage) Play(ctx context.Context, a *messages.Attempt, id messages.EpisodeID, paused func() bool) *Record {
	began, e := time.Now(), s.newEpisode(a, id)
	ctx, e.cancel = context.WithCancelCause(ctx)
	defer e.cancel(nil)
	limit := s.Env.Config.Rollout.RolloutTimeout.Duration()
	deadline := time.AfterFunc(limit, func() { e.overdue(limit) })
	err := s.guarded(ctx, e)
	deadline.Stop()
	return s.finish(ctx, e, err, time.Since(began), paused)
}

func (s *Stage) newEpisode(a *messages.Attempt, id messages.EpisodeID) *Episode {
	group := groupSeed(s.Env.Config.Training.Seed, a)
	settings := s.settings(a, ledger.Seed(group, uint64(a.ID.Member)))
	return &Episode{ID: id, Attempt: a, Seed: uint32(settings.Seed), GroupSeed: uint32(group), stage: s, ledger: ledger.New(s.Model, settings)}
}

// finish releases an episode whose runtime has returned, and makes its record.
func (s *Stage) finish(ctx context.Context, e *Episode, err error, took time.Duration, paused func() bool) *Record {
	if failure, failed := errors.AsType[*Failure](Fail(messages.CauseRuntime, err)); failed {
		e.Abort(failure.Cause, err)
	}
	e.close(ctx)
	a := e.Attempt
	r := &Record{Tokens: e.Tokens(), Transcript: e.Transcript(), Fact: &messages.Episode{
		ID: e.ID, Attempt: a.ID, Lane: a.Lane, Environment: a.Environment, Task: a.Task, Index: new(a.Index),
		Worker: s.Env.Worker, Seconds: took.Seconds(),
	}}
	r.Transcript.Result = s.redact(string(e.Result))
	ledger.Count(r.Fact, r.Tokens)
	s.conclude(e, r.Fact, paused != nil && paused())
	return r
}

// guarded keeps one episode's panic from ending the worker, and then each worker that the attempt goes to next.
func (s *Stage) guarded(ctx context.Context, e *Episode) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("panic: %v\n%s", r, debug.Stack())
		}
	}()
	return s.Runtime.Play(ctx, e)
}

func (s *Stage) conclude(e *Episode, fact *messages.Episode, paused bool) {
	cause, why := e.ending()
	switch {
	case paused && (cause == messages.CauseTimeLimit || cause == messages.CauseAgentCrashed):
		cause, why = messages.CauseWorkerLost, fmt.Errorf("the worker stood still during the episode, and then: %w", why)
	case !cause.Graded():
	case fact.Generations == 0 && e.refusal != nil:
		cause, why = messages.CauseRejected, e.refusal
	case fact.Generations == 0 && !e.WithoutModel:
		cause, why = messages.CauseUnversioned, errors.Join(e.silence(why != nil), why)
	case errors.As(why, new(*Failure)):
		fact.Reward = new(s.Env.Config.Sandbox.WreckedReward)
	case cause == messages.CauseTokenLimit:
		if reward, fixed := s.Env.Sampling.OnTruncation.Number(); fixed {
			fact.Reward = &reward
		} else if s.Env.Sampling.OnTruncation.Word == "discard" {
			cause = messages.CauseTruncated
		}
	}
	if fact.Cause = cause; why != nil {
		fact.Detail = shorten(s.redact(why.Error()))
	}
	if fact.Generations == 0 {
		fact.VersionMin, fact.VersionMax = e.Attempt.Policy.Version, e.Attempt.Policy.Version
	}
	if fact.NeedsGrades() {
		fact.Own, fact.Artifacts, fact.GradeGroup = e.Own, e.Artifacts, e.GradeGroup
	}
}

// silence explains an episode in which nothing was sampled.
func (e *Episode) silence(failed bool) error {
	const text = "the agent got no reply from the model"
	if e.session != nil {
		if refusal := e.session.Refused(); refusal != nil {
			return fmt.Errorf(text+": the gateway refused its call: %w", refusal)
		} else if !failed {
			return errors.New(text + "; it must call the base URL that it is given, with the key that it is given")
		}
	}
	return errors.New(text)
}

func (s *Stage) redact(text string) string {
	return strings.ToValidUTF8(proc.Redact(text, s.Env.Config.Bundle.Secrets), "\uFFFD")
}

// shorten keeps both ends of a long text: an error starts with what failed, and a traceback ends with why.
func shorten(text string) string {
	if len(text) <= maxDetail {
		return text
	}
	return strings.ToValidUTF8(text[:maxDetail/4]+"\n[…]\n"+text[len(text)-maxDetail*3/4:], "")
}

func (s *Stage) settings(a *messages.Attempt, seed uint64) ledger.Settings {
	c, sampling := s.Env.Config, s.Env.Sampling
	settings := ledger.Settings{
		Policy: a.Policy, Seed: seed, Append: c.Model.History == "append",
		MaxGenerationTokens: sampling.MaxGenerationTokens, MaxTrajectoryTokens: sampling.MaxTrajectoryTokens,
		Temperature: sampling.Temperature, TopP: sampling.TopP, TopK: sampling.TopK,
		Affinity: strconv.Itoa(int(a.ID.Group)),
	}
	for role := range c.Rollout.Roles {
		if !c.Rollout.Trains(role) {
			settings.UntrainedRoles = append(settings.UntrainedRoles, role)
		}
	}
	if a.Lane == messages.TrainLane && s.Latest != nil {
		settings.Latest, settings.MaxPolicyDelta = s.Latest, c.Training.MaxPolicyDeltaInTrajectory
	}
	return settings
}

// groupSeed derives a group's seed from the run's. In an eval the task stands in for the group, so that each eval of a
// set draws the same noise and differs by the weights alone.
func groupSeed(run int64, a *messages.Attempt) uint64 {
	lane := fnv.New64a()
	lane.Write([]byte(a.Lane))
	group := uint64(a.ID.Group)
	if a.Lane != messages.TrainLane {
		group = uint64(a.Index)
	}
	return ledger.Seed(uint64(run), lane.Sum64(), group)
}

func (e *Episode) overdue(limit time.Duration) {
	e.mu.Lock()
	defer e.mu.Unlock()
	cause, doing := messages.CauseRuntime, "setting up or scoring"
	if e.sampling > 0 {
		cause, doing = messages.CauseSampler, "waiting for the sampler"
	} else if e.act != nil {
		doing = "running its agent"
	}
	e.fail(&Failure{Cause: cause, Err: fmt.Errorf("the episode was still %s after rollout.rollout_timeout_seconds (%s)", doing, limit)})
}

func (e *Episode) close(ctx context.Context) {
	e.locked(func() { e.over = true })
	if e.session != nil {
		e.session.Close()
	}
	var deferred []func(context.Context)
	e.locked(func() { deferred = e.deferred })
	if len(deferred) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTime)
	defer cancel()
	for _, release := range slices.Backward(deferred) {
		release(ctx)
	}
}
