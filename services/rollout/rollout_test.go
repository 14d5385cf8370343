package rollout_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/sim"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/testkit"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout"
)

type nextSample = func() (backend.Sample, error)

func TestAnAttemptBecomesAStartAndAnEpisode(t *testing.T) {
	t.Parallel()
	model := script("Hi")
	b := start(t, model, t.TempDir(), "runtime.config.system_prompt=Be brief.")
	p := b.play(hello).expect(t, messages.CauseFinished)
	if started := bustest.Await[*messages.Started](t, b.log, 1)[0]; started.Episode != p.ID || started.Worker != p.Worker {
		t.Errorf("the start %+v is not that of the episode %s", started, p.ID)
	}
	s := p.tokens.Sequences[0]
	text := testkit.Must(model.Decode(t.Context(), backend.DecodeRequest{IDs: s.IDs}))(t).Text
	if want := "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nHi<|im_end|>"; text != want {
		t.Errorf("the tokens are %q", text)
	}
	if p.SampledTokens != 3 || p.TrainableTokens != 3 || p.PromptTokens != s.Generations[0].Start || p.Transcript.Completion != "Hi" {
		t.Errorf("the episode is %+v", p.Episode)
	}

	long := strings.Repeat("word ", 10_000)
	if p = b.play(toJSON(map[string]string{"prompt": long})); p.Transcript != nil || p.text.Messages[1].Content != long {
		t.Error("a long transcript is not whole in the bulk stream")
	}
	b.play(`{"question":"Hello"}`).expect(t, messages.CauseRejected, "tasks.jsonl:1", `prompt_field = "question"`)
}

func TestSeedsDifferByRunGroupMemberAndTurnAndRepeatInEvals(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	seen := map[int64]int{}
	model := hooked{script(callOf("absent", "{}"), "done"), func(_ context.Context, r backend.SampleRequest, next nextSample) (backend.Sample, error) {
		mu.Lock()
		defer mu.Unlock()
		seen[r.Seed]++
		return next()
	}}
	expect := func(what string, seeds, each int) {
		t.Helper()
		mu.Lock()
		defer mu.Unlock()
		for _, n := range seen {
			if n != each || len(seen) != seeds {
				t.Fatalf("%s: %d seeds, one used %d times; want %d, each used %d times", what, len(seen), n, seeds, each)
			}
		}
		clear(seen)
	}
	var b *bench
	group := func(lane, environment string, index int) {
		first := b.attempt(hello)
		first.Lane, first.Environment, first.Index = lane, environment, index
		second := *first
		second.ID.Member = 1
		b.playAll(first, &second)
	}
	for _, seed := range []string{"1", "2"} {
		b = start(t, model, t.TempDir(), "training.seed="+seed, "eval.sets.val.runtime.files.tasks=val.jsonl", `runtime.config.tools=[{name="t",command=["true"]}]`)
		group("train", "default", 0)
		group("train", "default", 0)
	}
	expect("two runs of two groups of two members with two turns", 16, 1)
	for range 3 {
		group("val", "val", 0)
		group("val", "val", 1)
	}
	expect("three evals of two tasks", 8, 3)
}

func TestACancelReachesTheSamplersRequest(t *testing.T) {
	t.Parallel()
	arrived, cancelled := make(chan struct{}, 1), make(chan struct{})
	var calls atomic.Int32
	sampler := hooked{script("Hi"), func(ctx context.Context, _ backend.SampleRequest, next nextSample) (backend.Sample, error) {
		if calls.Add(1) == 1 {
			arrived <- struct{}{}
			<-ctx.Done()
			close(cancelled)
		}
		return next()
	}}
	b := newBench(t, t.TempDir())
	b.serve(overHTTP(t, sampler), rollout.Options{Slots: 1})
	dropped := b.attempt(hello)
	b.append(dropped)
	receive(t, "the sampler's request", arrived)
	b.append(&messages.Cancel{Attempts: []messages.AttemptID{dropped.ID}, Reason: messages.Cut})
	receive(t, "the end of the sampler's request", cancelled)

	next := b.play(hello).expect(t, messages.CauseFinished)
	if first := bustest.Await[*messages.Episode](t, b.log, 1)[0]; first.ID != next.ID {
		t.Errorf("the cancelled attempt has an episode: %+v", first)
	}
}

func TestAStoppedWorkersAttemptIsPlayedByTheNext(t *testing.T) {
	t.Parallel()
	arrived := make(chan struct{}, 1)
	b := newBench(t, t.TempDir())
	stop := b.serve(hooked{script("Hi"), func(ctx context.Context, _ backend.SampleRequest, _ nextSample) (backend.Sample, error) {
		arrived <- struct{}{}
		<-ctx.Done()
		return backend.Sample{}, ctx.Err()
	}}, rollout.Options{Worker: "first"})
	a := b.attempt(hello)
	b.append(a)
	receive(t, "the first play", arrived)
	stop()
	b.serve(script("Hi"), rollout.Options{Worker: "second"})
	if p := b.await(a).expect(t, messages.CauseFinished); p.Worker != "second" {
		t.Errorf("%s played it", p.Worker)
	}
}

func TestBadLogprobsDiscardTheEpisodeAndNameTheSampler(t *testing.T) {
	t.Parallel()
	var bad atomic.Value
	b := start(t, hooked{script("Hi"), func(_ context.Context, _ backend.SampleRequest, next nextSample) (backend.Sample, error) {
		s, err := next()
		s.Logprobs[1] = bad.Load().(float32)
		return s, err
	}}, t.TempDir())
	for _, value := range []float32{float32(math.NaN()), -9999} {
		bad.Store(value)
		if p := b.play(hello).expect(t, messages.CauseBadLogprobs, "the sampler of the sim backend"); p.Tokens != nil || p.NeedsGrades() {
			t.Errorf("an episode with the log-probability %v can train", value)
		}
	}
}

func TestOnTruncation(t *testing.T) {
	t.Parallel()
	for setting, cause := range map[string]messages.Cause{"grade": messages.CauseTokenLimit, "discard": messages.CauseTruncated, "-0.5": messages.CauseTokenLimit} {
		b := start(t, script("A long reply"), t.TempDir(), "sampling.max_generation_tokens=4", "sampling.on_truncation="+setting)
		p := b.play(hello).expect(t, cause)
		if p.NeedsGrades() != (setting == "grade") || (p.Reward != nil && *p.Reward == -0.5) != (setting == "-0.5") || p.text.Completion != "A lo" {
			t.Errorf("on_truncation = %s gave %+v", setting, p.Episode)
		}
	}
}

func TestAPromptOverTheContextIsRejectedWithoutSampling(t *testing.T) {
	t.Parallel()
	b := start(t, hooked{script("Hi"), func(context.Context, backend.SampleRequest, nextSample) (backend.Sample, error) {
		return backend.Sample{}, errors.New("sampled")
	}}, t.TempDir(), "model.max_seq_len=64", "sampling.max_generation_tokens=8")
	b.play(toJSON(map[string]string{"prompt": strings.Repeat("x", 64)})).expect(t, messages.CauseRejected, "model.max_seq_len = 64")
}

func TestTimeAtTheSamplerIsNotTheAgents(t *testing.T) {
	t.Parallel()
	slow := sim.New(sim.Options{Script: []string{"Hi"}, SampleSeconds: 4})
	b := start(t, slow, t.TempDir(), "runtime.config.agent_timeout_seconds=3")
	b.play(hello).expect(t, messages.CauseFinished)
}

func TestASamplerThatNeverAnswersIsOurFailure(t *testing.T) {
	t.Parallel()
	b := start(t, sim.New(sim.Options{SampleSeconds: 1e6}), t.TempDir(), "runtime.config.agent_timeout_seconds=3", "rollout.rollout_timeout_seconds=4")
	b.play(hello).expect(t, messages.CauseSampler, "waiting for the sampler")
}

// outage is a backend that can be taken down.
type outage struct {
	backend.Backend
	down   atomic.Bool
	probes chan struct{}
}

func (o *outage) Health(context.Context) error {
	if !o.down.Load() {
		return nil
	}
	select {
	case o.probes <- struct{}{}:
	default:
	}
	return backend.Errorf(backend.CodeUnavailable, "connection refused")
}

func (o *outage) Sample(ctx context.Context, r backend.SampleRequest) (backend.Sample, error) {
	if o.down.Load() {
		return backend.Sample{}, backend.Errorf(backend.CodeUnavailable, "connection refused")
	}
	return o.Backend.Sample(ctx, r)
}

func TestASecondTryWaitsForAHealthyBackend(t *testing.T) {
	t.Parallel()
	model := &outage{Backend: script("Hi"), probes: make(chan struct{})}
	model.down.Store(true)
	b := start(t, model, t.TempDir())
	a := b.attempt(hello)
	b.playAll(a)[0].expect(t, messages.CauseSampler, "connection refused")
	again := *a
	again.ID.Try++
	b.append(&again)
	for range 4 {
		receive(t, "a health check", model.probes)
	}
	model.down.Store(false)
	b.await(&again).expect(t, messages.CauseFinished)
}

func TestLaterTurnsFollowTheRunsPolicyOnlyInTraining(t *testing.T) {
	t.Parallel()
	base := script("Hi")
	model := hooked{base, func(ctx context.Context, r backend.SampleRequest, _ nextSample) (backend.Sample, error) {
		version := r.Policy.Version
		r.Policy = messages.Policy{}
		s, err := base.Sample(ctx, r)
		s.Version = version
		return s, err
	}}
	agent := newAgent(t)
	b := start(t, model, t.TempDir(), append(agent.sets, "training.max_policy_delta_in_trajectory=1", "eval.sets.val.runtime.files.tasks=val.jsonl")...)
	b.append(&messages.Step{Policy: messages.Policy{Version: 1, Adapter: "one"}})
	agent.does(func(c *client) { c.chat(user("a")); c.chat(user("b")) })
	// The worker learns of the step a moment after it is in the log.
	for began := time.Now(); ; {
		p := b.play(hello)
		if p.VersionMin == 0 && p.VersionMax == 1 {
			break
		} else if time.Since(began) > time.Minute || bus.Sleep(t.Context(), 50*time.Millisecond) != nil {
			t.Fatalf("episodes still span the versions %d to %d", p.VersionMin, p.VersionMax)
		}
	}
	eval := b.attempt(hello)
	eval.Lane, eval.Environment = "val", "val"
	if p := b.playAll(eval)[0]; p.VersionMax != 0 || p.Generations != 2 {
		t.Errorf("an eval moved to version %d in %d generations", p.VersionMax, p.Generations)
	}
	// A log that lost its only step is read again from the start, and has nothing newer than this.
	b.append(&messages.Ready{})
	for began := time.Now(); b.play(hello).VersionMax != 0; {
		if time.Since(began) > 30*time.Second || bus.Sleep(t.Context(), 50*time.Millisecond) != nil {
			t.Fatal("episodes still follow a step that the log has lost")
		}
	}
}

func TestAWorkerDeclinesWhatItCannotDo(t *testing.T) {
	t.Parallel()
	for reason, sets := range map[string][]string{
		`the pool "gpu"`:         {"rollout.pool=gpu"},
		"ROLLMILL_TEST_UNSET":    {`bundle.secrets=["ROLLMILL_TEST_UNSET"]`},
		"no-such-agent":          {"runtime.kind=command", `runtime.config.command=["no-such-agent"]`},
		"no-such-tool":           {`runtime.config.tools=[{name="t",command=["no-such-tool"]}]`},
		"bad import":             {`runtime.config.mcp_servers=[{command=["sh","-c","echo bad import >&2"]}]`},
		"the port is taken":      {"runtime.kind=http", `runtime.config.command=["sh","-c","echo the port is taken; exit 3"]`},
		"ROLLMILL_TEST_NO_TOKEN": {"runtime.kind=http", `runtime.config.command=["true"]`, "runtime.config.api_key_env=ROLLMILL_TEST_NO_TOKEN"},
	} {
		b := newBench(t, t.TempDir(), sets...)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		err := b.run(ctx, script("Hi"), rollout.Options{Pools: []string{"default"}})
		if cancel(); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("the reason should name %s: %v", reason, err)
		}
	}
}

func TestEpisodesSetUpAheadOfAFreeSlot(t *testing.T) {
	t.Parallel()
	var sampling atomic.Int32
	proceed := make(chan struct{})
	b := newBench(t, t.TempDir(), "rollout.prestart_allowance=2")
	b.serve(hooked{script("Hi"), func(ctx context.Context, _ backend.SampleRequest, next nextSample) (backend.Sample, error) {
		if n := sampling.Add(1); n > 1 {
			t.Errorf("%d episodes sample in one slot", n)
		}
		defer sampling.Add(-1)
		select {
		case <-proceed:
		case <-ctx.Done():
		}
		return next()
	}}, rollout.Options{Slots: 1})
	var attempts []*messages.Attempt
	for range 5 {
		attempts = append(attempts, b.attempt(hello))
		b.append(attempts[len(attempts)-1])
	}
	bustest.Await[*messages.Started](t, b.log, 3)
	close(proceed)
	for _, a := range attempts {
		b.await(a).expect(t, messages.CauseFinished)
	}
}
