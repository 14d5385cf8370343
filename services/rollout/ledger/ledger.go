// Package ledger records an episode's model calls as the exact ids that were sampled, in the exact contexts.
//
// A caller gives whole message histories. The ledger finds the latest of its own replies in each, and continues that
// reply's ids instead of rendering its text again.
package ledger

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/parse"
)

// The limits that refuse a call. Another try gets the same answer.
var (
	ErrTokenLimit = errors.New("out of tokens")
	ErrTurnLimit  = errors.New("out of turns")
)

// Bounds on every episode, which keep its record within what a message may hold.
const (
	MaxTurns = 10_000
	// MaxIDs counts each fork's prompt again.
	MaxIDs = 16 << 20
)

// Settings are an episode's rules for sampling.
type Settings struct {
	Policy messages.Policy
	// Latest returns the run's newest policy. It may be nil if MaxPolicyDelta is 0.
	Latest func() messages.Policy
	// MaxPolicyDelta is how many versions past Policy a later turn may sample from.
	MaxPolicyDelta int

	MaxGenerationTokens int
	// MaxTrajectoryTokens bounds the sampled tokens plus the prompt tokens that each call adds. 0 means no bound.
	MaxTrajectoryTokens int
	Temperature         float64
	TopP                float64
	TopK                int
	// Seed is the episode's own. Each turn derives another from it.
	Seed uint64
	// Append extends a conversation by ids even where the template would rewrite its history.
	Append bool
	// UntrainedRoles are sampled and recorded, and do not train.
	UntrainedRoles []string
	Affinity       string
}

// Request is one model call.
type Request struct {
	// Messages is the whole history. Its pictures must be stored.
	Messages []messages.Message
	// Tools is an array in OpenAI's shape, or empty.
	Tools json.RawMessage
	// NoCalls leaves tool calls in the reply as text, and OneCall keeps only the first.
	NoCalls, OneCall bool
	Role             string
	Stop             []string
}

// Reply is one generation.
type Reply struct {
	Message messages.Message
	// Malformed says what is wrong with each tool call that could not be read. Its text stays in the message.
	Malformed []string
	// Truncated says that a token limit ended the reply, and Stopped that one of the request's stop texts did.
	Truncated, Stopped bool
	PromptTokens       int
	SampledTokens      int

	ledger *Ledger
	turn   *turn
}

// Conversation returns the messages that led to the reply, and the reply.
func (r *Reply) Conversation() []messages.Message { return r.turn.conversation() }

// SetDelivered says whether the agent got the reply. One that it did not get is neither recorded nor charged. A reply
// starts out delivered, because the next call may follow its delivery at once.
func (r *Reply) SetDelivered(delivered bool) {
	r.ledger.mu.Lock()
	defer r.ledger.mu.Unlock()
	r.ledger.setDelivered(r.turn, delivered)
}

// Ledger is the record of one episode. It is safe for concurrent use.
type Ledger struct {
	model    *Model
	settings Settings

	mu     sync.Mutex
	policy messages.Policy
	turns  []*turn
	byKey  map[key][]*turn
	calls  uint64
	// ids is the size of the record, with the replies that were lost.
	ids int
	// spent counts delivered turns; held counts the most that the calls in flight can add.
	spent, held usage
	settled     chan struct{}
}

type usage struct{ turns, tokens int }

// New returns an empty ledger.
func New(model *Model, s Settings) *Ledger {
	if s.MaxTrajectoryTokens <= 0 {
		s.MaxTrajectoryTokens = math.MaxInt
	}
	return &Ledger{model: model, settings: s, policy: s.Policy}
}

// A pending is a turn while the sampler works on it.
type pending struct {
	*turn
	request  Request
	history  *chain
	call     backend.SampleRequest
	sample   backend.Sample
	thinking bool
	// reserved is the tokens that are held for it.
	reserved int
}

// Generate samples the next reply of a conversation.
func (l *Ledger) Generate(ctx context.Context, r Request) (*Reply, error) {
	p, err := l.begin(ctx, r)
	if err != nil {
		return nil, err
	}
	defer l.release(p.reserved)
	p.sample, err = l.model.backend.Sample(ctx, p.call)
	return l.complete(ctx, p, err)
}

func (l *Ledger) begin(ctx context.Context, r Request) (*pending, error) {
	if len(r.Messages) == 0 {
		return nil, backend.Errorf(backend.CodeInvalid, "the conversation has no messages")
	}
	p := &pending{request: r, history: newChain()}
	p.turn = l.follow(p.history, r)
	rendered, err := l.prompt(ctx, p.turn, p.history)
	if err != nil {
		return nil, err
	}
	prompt := rendered.IDs
	if p.cost = len(prompt); p.parent != nil {
		p.cost = max(0, len(prompt)-p.parent.generation.End())
	}
	if p.call, err = l.reserve(ctx, len(prompt), p.cost); err != nil {
		return nil, err
	}
	p.call.Prompt, p.call.Images, p.call.Stop = prompt, rendered.Images, r.Stop
	p.reserved, p.thinking = p.cost+p.call.MaxTokens, parse.OpensReasoning(rendered.Tail)
	return p, nil
}

// complete records a turn, unless its call failed with err.
func (l *Ledger) complete(ctx context.Context, p *pending, err error) (*Reply, error) {
	if backend.CodeOf(err) == backend.CodeTooLong {
		return nil, fmt.Errorf("%w: %w", ErrTokenLimit, err)
	} else if err != nil {
		return nil, err
	}
	t, r, sample := p.turn, p.request, p.sample
	if err := checkSample(sample); err != nil {
		return nil, err
	}
	reply := l.read(r, p.call, sample, p.thinking)
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}

	t.added = append(t.added, reply.Message)
	t.ids = slices.Concat(t.ids, sample.IDs)
	t.cost += len(sample.IDs)
	t.endedByText = reply.Stopped
	t.generation = messages.Generation{
		Start: len(p.call.Prompt), Logprobs: sample.Logprobs, Version: sample.Version,
		Role: r.Role, Trainable: !slices.Contains(l.settings.UntrainedRoles, r.Role),
	}
	reply.ledger, reply.turn = l, t
	k := p.history.add(reply.Message)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byKey == nil {
		l.byKey = map[key][]*turn{}
	}
	l.turns, l.byKey[k] = append(l.turns, t), append(l.byKey[k], t)
	if t.extends && !t.parent.extended {
		t.parent.extended = true
		l.ids += len(t.ids)
	} else {
		l.ids += t.generation.End()
	}
	l.setDelivered(t, true)
	return reply, nil
}

// follow starts a turn after the latest reply of ours that the request's history holds.
func (l *Ledger) follow(history *chain, r Request) *turn {
	keys := make([]key, len(r.Messages))
	for i, m := range r.Messages {
		keys[i] = history.add(m)
	}
	t := &turn{tools: r.Tools}
	l.mu.Lock()
	defer l.mu.Unlock()
	known := len(keys)
	for ; known > 0; known-- {
		if t.parent = choose(l.byKey[keys[known-1]], r.Messages[:known]); t.parent != nil {
			t.parent.continued = true
			break
		}
	}
	t.added = append(make([]messages.Message, 0, len(keys)-known+1), r.Messages[known:]...)
	return t
}

// prompt returns the turn's whole prompt, and keeps in the turn the part that its parent does not hold.
func (l *Ledger) prompt(ctx context.Context, t *turn, history *chain) (backend.Rendered, error) {
	var rendered backend.Rendered
	var err error
	parent := t.parent
	if parent != nil && sameTools(parent.tools, t.tools) && (l.settings.Append || !parent.endedByText) {
		rendered, err = l.model.backend.Extend(ctx, backend.ExtendRequest{
			Messages: t.added, Tools: t.tools, LastID: parent.ids[len(parent.ids)-1],
			Reasoning: parent.reasoned(), ToolCalls: parent.reply().ToolCalls,
		})
		if err != nil {
			return rendered, err
		}
		if l.settings.Append || !rendered.Rewrites {
			t.extends, t.ids, t.images = true, rendered.IDs, rendered.Images
			rendered.IDs, rendered.Images = parent.context(t.ids, t.images)
			return rendered, nil
		}
	}
	whole := backend.RenderRequest{Messages: t.conversation(), Tools: t.tools}
	if parent == nil {
		rendered, err = l.model.renderShared(ctx, history.exact(t.added, t.tools), whole)
	} else {
		rendered, err = l.model.backend.Render(ctx, whole)
	}
	if err == nil && len(rendered.IDs) == 0 {
		err = backend.Errorf(backend.CodeInvalid, "the chat template renders the conversation as no tokens")
	}
	t.ids, t.images = rendered.IDs, rendered.Images
	return rendered, err
}

// reserve takes a turn and the tokens for one call. Where calls in flight may yet leave more, it waits for them, so
// that running in parallel neither passes the budget nor shortens a reply.
func (l *Ledger) reserve(ctx context.Context, prompt, added int) (backend.SampleRequest, error) {
	s := &l.settings
	want := s.MaxGenerationTokens
	if limit := l.model.info.MaxSeqLen; limit > 0 {
		if want = min(want, limit-prompt); want <= 0 {
			return backend.SampleRequest{}, fmt.Errorf("%w: a prompt of %d tokens leaves no room in model.max_seq_len = %d", ErrTokenLimit, prompt, limit)
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	room := func() int { return s.MaxTrajectoryTokens - l.spent.tokens - l.held.tokens - added }
	for l.held.turns > 0 && (room() < want || l.spent.turns+l.held.turns >= MaxTurns) {
		if l.settled == nil {
			l.settled = make(chan struct{})
		}
		settled := l.settled
		l.mu.Unlock()
		select {
		case <-settled:
		case <-ctx.Done():
		}
		l.mu.Lock()
		if err := context.Cause(ctx); err != nil {
			return backend.SampleRequest{}, err
		}
	}
	if l.spent.turns >= MaxTurns {
		return backend.SampleRequest{}, fmt.Errorf("%w: the episode has used its %d model calls", ErrTurnLimit, MaxTurns)
	}
	if l.ids+prompt > MaxIDs {
		return backend.SampleRequest{}, fmt.Errorf("%w: the episode's sequences would hold over %d tokens", ErrTokenLimit, MaxIDs)
	}
	if want = min(want, room()); want <= 0 {
		return backend.SampleRequest{}, fmt.Errorf("%w: the episode has used %d tokens and this prompt adds %d, and sampling.max_trajectory_tokens = %d",
			ErrTokenLimit, l.spent.tokens, added, s.MaxTrajectoryTokens)
	}
	if s.MaxPolicyDelta > 0 && len(l.turns) > 0 {
		if latest := s.Latest(); latest.Version > l.policy.Version && latest.Version <= s.Policy.Version+s.MaxPolicyDelta {
			l.policy = latest
		}
	}
	l.held.turns++
	l.held.tokens += added + want
	l.calls++
	return backend.SampleRequest{
		Policy: l.policy, MaxTokens: want, Temperature: s.Temperature, TopP: s.TopP, TopK: s.TopK,
		Seed: int64(Seed(s.Seed, l.calls) >> 1), Affinity: s.Affinity,
	}, nil
}

func (l *Ledger) release(tokens int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held.turns--
	l.held.tokens -= tokens
	if l.settled != nil {
		close(l.settled)
		l.settled = nil
	}
}

func (l *Ledger) setDelivered(t *turn, delivered bool) {
	if t.delivered == delivered {
		return
	}
	sign := -1
	if t.delivered = delivered; delivered {
		sign = 1
	}
	l.spent.turns += sign
	l.spent.tokens += sign * t.cost
}

// Seed mixes numbers into one seed.
func Seed(parts ...uint64) uint64 {
	data := make([]byte, 0, 64)
	for _, part := range parts {
		data = binary.LittleEndian.AppendUint64(data, part)
	}
	sum := sha256.Sum256(data)
	return binary.LittleEndian.Uint64(sum[:])
}

// checkSample guards the record against every sampler, whatever its client has checked.
func checkSample(s backend.Sample) error {
	if len(s.IDs) == 0 || len(s.IDs) != len(s.Logprobs) {
		return backend.Errorf(backend.CodeBadLogprobs, "the sampler returned %d ids and %d log-probabilities", len(s.IDs), len(s.Logprobs))
	}
	for i, p := range s.Logprobs {
		// Rounding puts a certain token a little above zero, and vLLM writes -9999 for minus infinity.
		if !(p > -9999 && p < 1e-3) {
			return backend.Errorf(backend.CodeBadLogprobs, "the sampler returned the log-probability %v for token %d of a reply", p, i)
		}
	}
	return nil
}

// read takes a sample's text apart.
func (l *Ledger) read(r Request, call backend.SampleRequest, s backend.Sample, thinking bool) *Reply {
	options := parse.Options{Thinking: thinking}
	if !r.NoCalls {
		options.Tools = parameters(r.Tools)
	}
	parsed := parse.Text(s.Text, options)
	if r.NoCalls && len(parsed.Calls) > 0 {
		parsed.Calls, parsed.Malformed = nil, append(parsed.Malformed, "no call is allowed in this turn")
	}
	if r.OneCall && len(parsed.Calls) > 1 {
		parsed.Calls, parsed.Malformed = parsed.Calls[:1], append(parsed.Malformed, "only one call is allowed in a turn; the others were left out")
	}
	reply := &Reply{
		Message:   messages.Message{Role: "assistant", Content: parsed.Content, Reasoning: parsed.Reasoning},
		Malformed: parsed.Malformed, Truncated: s.Truncated,
		Stopped:      len(r.Stop) > 0 && !s.Truncated && !slices.Contains(l.model.info.StopIDs, s.IDs[len(s.IDs)-1]),
		PromptTokens: len(call.Prompt), SampledTokens: len(s.IDs),
	}
	for i, c := range parsed.Calls {
		// Nine letters and digits, which the strictest templates demand.
		id := fmt.Sprintf("c%08x", uint32(Seed(uint64(call.Seed), uint64(i))))
		reply.Message.ToolCalls = append(reply.Message.ToolCalls, messages.ToolCall{ID: id, Name: c.Name, Arguments: c.Arguments})
	}
	return reply
}

// parameters maps each tool to the schema of its parameters.
func parameters(tools json.RawMessage) map[string]json.RawMessage {
	var list []struct {
		Function struct {
			Name       string
			Parameters json.RawMessage
		}
	}
	if len(tools) == 0 || json.Unmarshal(tools, &list) != nil {
		return nil
	}
	schemas := make(map[string]json.RawMessage, len(list))
	for _, tool := range list {
		schemas[tool.Function.Name] = tool.Function.Parameters
	}
	return schemas
}
