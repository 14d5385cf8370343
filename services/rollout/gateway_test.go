package rollout_test

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/sim"
	"github.com/rollmill/rollmill/pkg/messages"
)

const (
	userA   = `"messages":[{"role":"user","content":"a"}]`
	oneTool = `"tools":[{"type":"function","function":{"name":"t"}}]`
)

func TestTheGatewayNamesWhatItCannotHonour(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	b := start(t, script("Hi"), t.TempDir(), agent.sets...)
	agent.does(func(c *client) {
		for _, test := range [][3]string{
			{"/chat/completions", `{"n":2,` + userA + `}`, `\"n\" = 2`},
			{"/chat/completions", `{"logprobs":true,` + userA + `}`, `"param":"logprobs"`},
			{"/chat/completions", `{"response_format":{"type":"json_object"},` + userA + `}`, "response_format"},
			{"/chat/completions", `{"tool_choice":"required",` + userA + `}`, "tool_choice"},
			{"/chat/completions", `{"web_search_options":{},` + userA + `}`, "web_search_options"},
			{"/chat/completions", `{"stream":"yes",` + userA + `}`, "stream cannot be a JSON string"},
			{"/chat/completions", `{"messages":[{"role":"user","content":[{"type":"input_audio"}]}]}`, "input_audio"},
			{"/chat/completions", `{"messages":[{"role":"robot","content":"a"}]}`, "robot"},
			{"/chat/completions", `{"messages":[]}`, "at least one message"},
			{"/chat/completions", `null`, "at least one message"},
			{"/chat/completions", `{"messages":`, "not a JSON object"},
			{"/chat/completions", `{"user":tru,` + userA + `}`, "not a JSON object"},
			{"/chat/completions", `{"temperature":[1},` + userA + `}`, "not a JSON object"},
			{"/chat/completions", `{"messages":[{"role":"user" "content":"a"}]}`, "not a JSON object"},
			{"/chat/completions", `{` + userA + `} {}`, "not a JSON object"},
			{"/chat/completions", `{"messages":{}}`, "messages cannot be a JSON object"},
			{"/responses", `{"input":"a","tools":[{"type":"web_search"}]}`, "web_search"},
			{"/responses", `{"input":"a","text":{"format":{"type":"json_schema"}}}`, "text.format"},
			{"/responses", `{"input":"a","previous_response_id":"resp_other"}`, "previous_response_id"},
			{"/responses", `{"input":[{"type":"web_search_call"}]}`, "web_search_call"},
			{"/messages", `{"tool_choice":{"type":"any"},` + userA + `}`, "tool_choice"},
			{"/messages", `{"messages":[{"role":"user","content":[{"type":"document"}]}]}`, "document"},
			{"/messages", `{"messages":[{"role":"user","content":"a"},{"role":"assistant","content":"{"}]}`, "prefill"},
			{"/embeddings", `{}`, "/v1/embeddings is not served"},
		} {
			if r := c.post(c.ctx, test[0], test[1]); r.status/100 != 4 || !strings.Contains(r.body, test[2]) {
				t.Errorf("%s %s: got %d %s", test[0], test[1], r.status, r.body)
			}
		}
		c.reply(c.post(c.ctx, "/chat/completions", `{"n":1,"logprobs":false,"response_format":{"type": "text"},"tools":null,"user":"u",`+userA+`}`))
	})
	if p := b.play(hello).expect(t, messages.CauseFinished); p.Generations != 1 {
		t.Errorf("%d generations", p.Generations)
	}
}

func TestAHistoryIsReadAsItIsSentWhateverCameBefore(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	model, prompts := script("Hi"), make(chan string, 1)
	b := start(t, hooked{model, func(ctx context.Context, r backend.SampleRequest, next nextSample) (backend.Sample, error) {
		decoded, _ := model.Decode(ctx, backend.DecodeRequest{IDs: r.Prompt})
		prompts <- decoded.Text
		return next()
	}}, t.TempDir(), agent.sets...)
	long := strings.Repeat("z", 300<<10)
	agent.does(func(c *client) {
		for _, path := range []string{"/chat/completions", "/messages", "/responses"} {
			for _, texts := range [][]string{{"a", "b", "c"}, {"a", "x", "c", "d"}, {"a"}, {"b", "x"}, {long + "1", "x"}, {long + "2", "x"}, {"b", "x"}} {
				var history []messages.Message
				want := ""
				for _, text := range texts {
					history, want = append(history, user(text)), want+"<|im_start|>user\n"+text+"<|im_end|>\n"
				}
				key := map[bool]string{true: "input", false: "messages"}[path == "/responses"]
				if r := c.post(c.ctx, path, toJSON(map[string]any{key: history})); r.status != http.StatusOK {
					t.Errorf("%s: %d %s", path, r.status, r.body)
				} else if got := <-prompts; got != want+"<|im_start|>assistant\n" {
					t.Errorf("%s: %.9q was sampled as %.200q", path, texts, got)
				}
			}
		}
	})
	b.play(hello).expect(t, messages.CauseFinished)
}

func TestTheRunsSamplingSettingsWinWithOneWarning(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	b := start(t, hooked{script("Hello"), func(_ context.Context, r backend.SampleRequest, next nextSample) (backend.Sample, error) {
		if r.Temperature != 0.6 || r.TopP != 1 || r.MaxTokens != 99 {
			t.Errorf("the sampler was asked for %+v", r)
		}
		return next()
	}}, t.TempDir(), append(agent.sets, "sampling.temperature=0.6", "sampling.max_generation_tokens=99")...)
	agent.does(func(c *client) {
		c.reply(c.post(c.ctx, "/chat/completions", `{"temperature":0,"top_p":0.1,"max_tokens":1,`+userA+`}`))
	})
	for range 2 {
		b.play(hello).expect(t, messages.CauseFinished)
	}
	if logged := b.logged.String(); strings.Count(logged, "temperature, top_p, max_tokens") != 1 {
		t.Errorf("the log is %q", logged)
	}
}

func TestAKeyServesItsOwnEpisodeAndDiesWithIt(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	b := start(t, script("Hi"), t.TempDir(), agent.sets...)
	clients := make(chan *client, 2)
	var both sync.WaitGroup
	both.Add(2)
	agent.does(func(c *client) {
		both.Done()
		both.Wait()
		c.chat(user(string(c.Task)))
		clients <- c
	})
	for _, p := range b.playAll(b.attempt(`{"n":1}`), b.attempt(`{"n":2}`)) {
		if p.Generations != 1 || p.text.Messages[0].Content != p.Task.Row {
			t.Errorf("the episode of %s holds %+v", p.Task.Row, p.text)
		}
	}
	c := <-clients
	for _, key := range []string{c.APIKey, ""} {
		c.APIKey = key
		if r := c.post(t.Context(), "/chat/completions", chatBody(user("a"))); r.status != http.StatusUnauthorized {
			t.Errorf("the key %q got %d %s", key, r.status, r.body)
		}
	}
}

func TestParallelAndBranchingConversationsAreOneEpisode(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	b := start(t, sim.New(sim.Options{}), t.TempDir(), append(agent.sets, "rollout.roles.judge.trainable=false")...)
	agent.does(func(c *client) {
		var lines sync.WaitGroup
		for _, topic := range []string{"x", "y", "z"} {
			lines.Go(func() {
				history := []messages.Message{user(topic)}
				for range 3 {
					history = append(history, c.chat(history...), user("more"))
				}
				if topic == "x" {
					c.chat(history[0], history[1], user("or else?"))
				}
			})
		}
		lines.Wait()
		c.reply(c.post(c.ctx, "/chat/completions", `{"model":"judge",`+userA+`}`))
	})
	p := b.play(hello).expect(t, messages.CauseFinished)
	if p.Generations != 11 || p.Forks != 4 || len(p.text.Others) != 4 || p.SampledTokens != 22 || p.TrainableTokens != 20 {
		t.Errorf("three lines of three turns, a branch and a judge gave %+v and %d other conversations", p.Episode, len(p.text.Others))
	} else if p.text.Messages[0].Content == "a" || p.text.Others[3].Role != "judge" {
		t.Errorf("graders would score the role that does not train: %+v", p.text)
	}
}

func TestOnlyDeliveredRepliesTrain(t *testing.T) {
	t.Parallel()
	var slow atomic.Bool
	var samples atomic.Int32
	arrived, abandoned := make(chan struct{}), make(chan struct{})
	agent := newAgent(t)
	b := start(t, hooked{sim.New(sim.Options{}), func(ctx context.Context, _ backend.SampleRequest, next nextSample) (backend.Sample, error) {
		samples.Add(1)
		s, err := next()
		if slow.Swap(false) {
			// The reply is ready just as the client gives up.
			close(arrived)
			<-ctx.Done()
			close(abandoned)
		}
		return s, err
	}}, t.TempDir(), agent.sets...)

	slow.Store(true)
	agent.does(func(c *client) {
		impatient, giveUp := context.WithCancel(c.ctx)
		go func() { <-arrived; giveUp() }()
		c.post(impatient, "/chat/completions", chatBody(user("a")))
		<-abandoned
		c.chat(user("a"))
	})
	if p := b.play(hello).expect(t, messages.CauseFinished); p.Generations != 1 || samples.Swap(0) != 2 {
		t.Errorf("after a timeout and a retry, %d generations train", p.Generations)
	}

	agent.does(func(c *client) {
		lost := c.post(c.ctx, "/chat/completions", chatBody(user("a")), "X-Stainless-Retry-Count", "0")
		again := c.post(c.ctx, "/chat/completions", chatBody(user("a")), "X-Stainless-Retry-Count", "1")
		if c.reply(lost).Content != c.reply(again).Content {
			t.Errorf("a retry got another reply: %s", again.body)
		}
	})
	if p := b.play(hello).expect(t, messages.CauseFinished); p.Generations != 1 || samples.Load() != 1 {
		t.Errorf("after a reply that was lost on its way, %d generations train", p.Generations)
	}
}

func TestASpentBudgetIsAPermanentError(t *testing.T) {
	t.Parallel()
	var samples atomic.Int32
	agent := newAgent(t)
	b := start(t, hooked{script(strings.Repeat("x", 40)), func(_ context.Context, _ backend.SampleRequest, next nextSample) (backend.Sample, error) {
		samples.Add(1)
		return next()
	}}, t.TempDir(), append(agent.sets, "sampling.max_trajectory_tokens=200", "sampling.max_generation_tokens=50")...)
	agent.does(func(c *client) {
		history := []messages.Message{user("a")}
		for range 10 {
			r := c.post(c.ctx, "/chat/completions", chatBody(history...))
			if r.status == http.StatusOK {
				history = append(history, c.reply(r), user("more"))
				continue
			}
			if r.status != http.StatusBadRequest || r.header.Get("X-Should-Retry") != "false" || !strings.Contains(r.body, "context_length_exceeded") {
				t.Errorf("got %d %s", r.status, r.body)
			}
			history = []messages.Message{user("Start again from a summary.")}
		}
		c.crash()
	})
	p := b.play(hello).expect(t, messages.CauseTokenLimit, "max_trajectory_tokens = 200", "KeyError")
	if used := p.PromptTokens + p.SampledTokens; used > 200 || int(samples.Load()) != p.Generations {
		t.Errorf("%d tokens in %d generations, from %d samples", used, p.Generations, samples.Load())
	}
}

func TestASamplersPermanentRefusalIsNotRetried(t *testing.T) {
	t.Parallel()
	var samples atomic.Int32
	b := start(t, hooked{script(callOf("t", "{}")), func(_ context.Context, _ backend.SampleRequest, next nextSample) (backend.Sample, error) {
		if samples.Add(1) > 1 {
			return backend.Sample{}, backend.Errorf(backend.CodeTooLong, "the context is 128 tokens")
		}
		return next()
	}}, t.TempDir(), `runtime.config.tools=[{name="t",command=["true"]}]`)
	if b.play(hello).expect(t, messages.CauseTokenLimit, "128 tokens"); samples.Load() != 2 {
		t.Errorf("the sampler was asked %d times", samples.Load())
	}
}

func TestToolCallsAsTheAgentAsksForThem(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	b := start(t, obedient(), t.TempDir(), agent.sets...)
	agent.does(func(c *client) {
		ask := func(reply, parameters string) response {
			return c.post(c.ctx, "/chat/completions", `{`+parameters+oneTool+`,"messages":[`+toJSON(user("say "+reply))+`]}`)
		}
		two := callOf("t", "{}") + callOf("t", `{"n":2}`)
		for parameters, calls := range map[string]int{"": 2, `"parallel_tool_calls":false,`: 1, `"tool_choice":"none",`: 0} {
			if m := c.reply(ask(two, parameters)); len(m.ToolCalls) != calls {
				t.Errorf("with %s the reply is %+v", parameters, m)
			}
		}
		const malformed = "<tool_call>{oops}</tool_call>"
		r := ask(malformed, "")
		if contains(t, r.body, `"malformed_tool_calls":["the call is not valid JSON`); c.reply(r).Content != malformed {
			t.Errorf("the reply is %s", r.body)
		}
	})
	if p := b.play(hello).expect(t, messages.CauseFinished); p.Generations != 4 || p.TrainableTokens != p.SampledTokens {
		t.Errorf("got %+v", p.Episode)
	}
}

// Vercel's AI SDK sends a reply back as the ids of its items.
func TestAReplyThatIsReferredToByItsItemsIsContinued(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	b := start(t, script("<think>Hm.</think>Wait."+callOf("t", "{}"), "Done."), t.TempDir(), agent.sets...)
	agent.does(func(c *client) {
		input := []any{user("a")}
		ask := func() response {
			return c.post(c.ctx, "/responses", `{"tools":[{"type":"function","name":"t"}],"input":`+toJSON(input)+`}`)
		}
		var first struct{ Output []struct{ ID string } }
		if r := ask(); json.Unmarshal([]byte(r.body), &first) != nil || len(first.Output) != 3 {
			t.Errorf("the reply is %s", r.body)
		}
		for _, item := range first.Output {
			input = append(input, map[string]string{"type": "item_reference", "id": item.ID})
		}
		input = append(input, map[string]string{"type": "function_call_output", "output": "3"})
		contains(t, ask().body, "Done.")
		input = append(input, map[string]string{"type": "item_reference", "id": "msg_other"})
		contains(t, ask().body, "names no output of this episode")
	})
	if p := b.play(hello).expect(t, messages.CauseFinished); p.Generations != 2 || p.Forks != 0 {
		t.Errorf("got %+v", p.Episode)
	}
}

func TestAnAgentThatSwallowsARefusalStillHasItRecorded(t *testing.T) {
	t.Parallel()
	agent := newAgent(t)
	b := start(t, script("Hi"), t.TempDir(), agent.sets...)
	agent.does(func(c *client) { c.post(c.ctx, "/chat/completions", `{"n":2,`+userA+`}`) })
	contains(t, b.play(hello).expect(t, messages.CauseUnversioned).Detail, `the parameter "n"`)
	agent.does(func(*client) {})
	contains(t, b.play(hello).expect(t, messages.CauseUnversioned).Detail, "must call the base URL")
}
