package play

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/images"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/gateway"
	"github.com/rollmill/rollmill/services/rollout/ledger"
)

// ErrTimeLimit is the cause of the agent's context when its time is up.
var ErrTimeLimit = errors.New("the agent ran out of time")

// Episode is one play of an attempt. Its methods are safe for concurrent use. Its fields from Result on are for the
// runtime to set before Play returns.
type Episode struct {
	ID      messages.EpisodeID
	Attempt *messages.Attempt
	// Seed differs between members, and is the same when an attempt is played again.
	Seed uint32
	// GroupSeed is the same for all members, for an environment that draws its own problem.
	GroupSeed uint32

	// Result is what the agent returned, as JSON.
	Result json.RawMessage
	// Own is what the environment scored by itself.
	Own       *messages.Score
	Artifacts []messages.Artifact
	// GradeGroup says that the environment also compares the members of a group.
	GradeGroup bool
	// WithoutModel has the episode graded even if nothing was sampled, as an oracle's is.
	WithoutModel bool

	stage  *Stage
	ledger *ledger.Ledger
	cancel context.CancelCauseFunc

	mu       sync.Mutex
	session  *gateway.Session
	deferred []func(context.Context)
	act      *act
	sampling int
	over     bool
	// failure is ours, and the first one stands. limit is the one that the latest call met, and refusal is why it was
	// refused for good, if it was.
	failure                 *Failure
	limit, refusal          error
	timedOut, crash, halted error
}

// An act is one stretch of the agent's work.
type act struct {
	ctx   context.Context
	clock *clock
	calls sync.WaitGroup
}

// Act runs the agent, for up to limit of its own time, or agent_timeout_seconds if limit is 0. The model answers only
// meanwhile. When the time is up the agent's context ends with ErrTimeLimit, and the agent must return.
//
// An error from the agent is its crash, unless [Fail] marked it. Act returns nil after every ending that is the
// policy's own, a crash or a limit included, so that the runtime goes on to score the episode.
func (e *Episode) Act(ctx context.Context, limit time.Duration, agent func(ctx context.Context) error) error {
	if turns := e.stage.Slots; turns != nil {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	limit = cmp.Or(limit, e.stage.Env.Runtime.Config.AgentTimeout.Duration())
	acting, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	a := &act{ctx: acting, clock: startClock(limit, func() { cancel(ErrTimeLimit) })}
	e.locked(func() { e.act = a })
	err := agent(acting)
	a.clock.stop()
	e.locked(func() { e.act = nil })
	cancel(errActOver)
	a.calls.Wait()
	return e.acted(ctx, acting, limit, err)
}

// acted notes how the agent ended, and returns an error unless that was its own doing.
func (e *Episode) acted(ctx, acting context.Context, limit time.Duration, err error) error {
	failure, ours := errors.AsType[*Failure](err)
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err == nil:
	case errors.Is(context.Cause(acting), ErrTimeLimit):
		e.timedOut = fmt.Errorf("%w after %s", ErrTimeLimit, limit)
	case ours:
		e.fail(failure)
		return failure
	case errors.Is(err, ledger.ErrTokenLimit), errors.Is(err, ledger.ErrTurnLimit):
		e.halted = err
	default:
		e.crash = err
	}
	return nil
}

var errActOver = errors.New("the model answers only while the agent runs, not during set-up or scoring")

// Generate is one model call by a runtime's own agent, inside Act. Pictures may be data URLs, or paths that the task's
// row names. The agent should return any error as it is.
func (e *Episode) Generate(ctx context.Context, r ledger.Request) (*ledger.Reply, error) {
	reply, err := e.generate(ctx, r)
	if refused(err) {
		// The request was the runtime's own, so the policy is not to blame and another try would not help.
		return nil, Fail(messages.CauseRejected, err)
	}
	return reply, err
}

func refused(err error) bool {
	return errors.Is(err, images.ErrRefused) || backend.CodeOf(err) == backend.CodeInvalid
}

// serve is one model call through the gateway.
func (e *Episode) serve(ctx context.Context, r ledger.Request) (*ledger.Reply, error) {
	reply, err := e.generate(ctx, r)
	if refused(err) || errors.Is(err, errActOver) {
		return nil, &gateway.Refusal{Code: "invalid_request", Message: err.Error()}
	}
	return reply, err
}

func (e *Episode) generate(ctx context.Context, r ledger.Request) (reply *ledger.Reply, err error) {
	e.mu.Lock()
	a := e.act
	if a != nil {
		a.calls.Add(1)
		e.sampling++
	}
	e.mu.Unlock()
	if a == nil {
		return nil, errActOver
	}
	defer a.calls.Done()
	a.clock.pause()
	defer a.clock.resume()
	if ctx != a.ctx {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(a.ctx, cancel)()
	}

	cause := messages.CauseGateway
	if r.Messages, err = e.stage.Images.Resolve(ctx, r.Messages, e.taskFile); err == nil {
		cause = messages.CauseSampler
		reply, err = e.ledger.Generate(ctx, r)
	}
	return reply, e.answered(ctx, a, reply, cause, err)
}

// answered notes what became of a model call, and returns the error for the agent.
func (e *Episode) answered(ctx context.Context, a *act, reply *ledger.Reply, cause messages.Cause, err error) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.sampling--
	switch {
	case err == nil:
		if e.limit, e.refusal = nil, nil; reply.Truncated {
			e.limit = fmt.Errorf("%w: the reply was cut after %d tokens", ledger.ErrTokenLimit, reply.SampledTokens)
		}
	case ctx.Err() != nil:
		err = cmp.Or(context.Cause(a.ctx), context.Cause(ctx))
	case errors.Is(err, ledger.ErrTokenLimit), errors.Is(err, ledger.ErrTurnLimit):
		e.limit, e.refusal = err, err
	case refused(err):
		e.refusal = err
	default:
		if backend.CodeOf(err) == backend.CodeBadLogprobs {
			cause, err = messages.CauseBadLogprobs, fmt.Errorf("%s: %w", e.stage.Sampler, err)
		}
		e.fail(&Failure{Cause: cause, Err: err})
	}
	return err
}

// taskFile lets messages name only the files that the task does. An agent may be in a sandbox, and the files are not.
func (e *Episode) taskFile(path string) (string, error) {
	rows := json.NewDecoder(strings.NewReader(e.Attempt.Task.Row))
	for token, err := rows.Token(); err == nil; token, err = rows.Token() {
		if token == path {
			return images.Beside(e.stage.TasksDir)(path)
		}
	}
	return "", errors.New("the task's row does not name this file; send the picture as a data URL")
}

// Abort ends the episode at once, with a cause as for [Fail], whatever the agent then does. It is for a failure
// that the agent would otherwise see first, such as a sandbox provider's during a call from the agent.
func (e *Episode) Abort(cause messages.Cause, err error) {
	e.locked(func() { e.fail(&Failure{Cause: cause, Err: err}) })
}

func (e *Episode) fail(f *Failure) {
	if e.failure == nil {
		e.failure = f
		e.cancel(f)
	}
}

// Session returns the episode's address and key at the gateway. It takes more routes, and can be served elsewhere.
func (e *Episode) Session() (*gateway.Session, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.over {
		return nil, errors.New("the episode has ended")
	}
	var err error
	if e.session == nil {
		e.session, err = e.stage.Gateway.Open(gateway.Episode{
			Generate: e.serve, Model: e.stage.Env.Config.Model.BaseModel, Overridden: e.stage.Overridden,
		})
	}
	return e.session, Fail(messages.CauseGateway, err)
}

// Defer runs release when the episode has ended, however it ended, after its key is dead. The last comes first. Its
// context is not the episode's.
func (e *Episode) Defer(release func(ctx context.Context)) {
	e.locked(func() { e.deferred = append(e.deferred, release) })
}

// Transcript returns the conversations so far, without the result.
func (e *Episode) Transcript() messages.Transcript { return e.ledger.Transcript() }

// Tokens returns the delivered generations so far.
func (e *Episode) Tokens() messages.Tokens { return e.ledger.Tokens() }

// Ending is the cause that the episode has if it ends now, for scoring after Act.
func (e *Episode) Ending() messages.Cause {
	cause, _ := e.ending()
	return cause
}

func (e *Episode) ending() (messages.Cause, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	// An agent that crashes on meeting a limit has still ended at that limit.
	limit := errors.Join(cmp.Or(e.halted, e.limit), e.crash)
	switch {
	case e.failure != nil:
		return e.failure.Cause, e.failure
	case e.timedOut != nil:
		return messages.CauseTimeLimit, e.timedOut
	case errors.Is(limit, ledger.ErrTokenLimit):
		return messages.CauseTokenLimit, limit
	case errors.Is(limit, ledger.ErrTurnLimit):
		return messages.CauseTurnLimit, limit
	case e.crash != nil:
		return messages.CauseAgentCrashed, e.crash
	}
	return messages.CauseFinished, nil
}

func (e *Episode) locked(f func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	f()
}

// maxVariable keeps a variable under what the kernel allows for one.
const maxVariable = 100 << 10

// Environ returns the variables that tell a program which episode it serves.
func (e *Episode) Environ() []string {
	environ := []string{
		"ROLLMILL_EPISODE=" + string(e.ID), "ROLLMILL_TASK_ID=" + e.Attempt.Task.ID,
		fmt.Sprint("ROLLMILL_MEMBER=", e.Attempt.ID.Member), fmt.Sprint("ROLLMILL_SEED=", e.Seed),
	}
	if row := e.Attempt.Task.Row; len(row) <= maxVariable {
		environ = append(environ, "ROLLMILL_TASK="+row)
	}
	return environ
}
