package gateway

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/rollmill/rollmill/internal/rawjson"
	"github.com/rollmill/rollmill/pkg/messages"
)

// params are a request's parameters. A dialect takes each that it knows, and any that is left is refused by name.
type params struct {
	left       map[string]json.RawMessage
	overridden []string
	err        *Refusal
}

// newParams only finds where each value is. Whatever takes or drops a value checks it.
func newParams(body []byte) (*params, error) {
	p, c := &params{left: map[string]json.RawMessage{}}, rawjson.New(body)
	for name := range c.Fields() {
		p.drop(name)
		if value := c.Skip(); string(value) != "null" {
			p.left[name] = value
		}
	}
	if err := c.End(); err != nil {
		return nil, notJSON(err)
	}
	return p, nil
}

func notJSON(err error) *Refusal {
	return &Refusal{Code: "invalid_json", Message: "the request is not a JSON object: " + err.Error()}
}

// drop discards a parameter unread, and reports whether it was given.
func (p *params) drop(name string) bool {
	value, given := p.left[name]
	if given {
		delete(p.left, name)
		if !json.Valid(value) && p.err == nil {
			p.err = notJSON(fmt.Errorf("the value of %.80q is malformed", name))
		}
	}
	return given
}

// take decodes a parameter, and reports whether it was given and well-formed.
func (p *params) take(name string, into any) bool {
	value, given := p.left[name]
	if !given {
		return false
	}
	delete(p.left, name)
	err := json.Unmarshal(value, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("%s cannot be a JSON %s", strings.TrimSuffix(name+"."+wrong.Field, "."), wrong.Value)
	}
	if _, malformed := errors.AsType[*json.SyntaxError](err); malformed && p.err == nil {
		p.err = notJSON(fmt.Errorf("in %.80q: %w", name, err))
	} else if err != nil {
		p.refuse(name, "is not valid: "+err.Error())
	}
	return err == nil
}

// ignore drops parameters that have no bearing on a reply.
func (p *params) ignore(names ...string) {
	for _, name := range names {
		p.drop(name)
	}
}

// override drops sampling settings, which are the run's to choose.
func (p *params) override(names ...string) {
	for _, name := range names {
		if p.drop(name) {
			p.overridden = append(p.overridden, name)
		}
	}
}

// only refuses every value of a parameter but the given JSON texts.
func (p *params) only(name, advice string, allowed ...string) {
	var value json.RawMessage
	if !p.take(name, &value) {
		return
	}
	var compact bytes.Buffer
	if json.Compact(&compact, value) != nil || !slices.Contains(allowed, compact.String()) {
		p.refuse(name, fmt.Sprintf("= %.80s cannot be honoured: %s", compact.Bytes(), advice))
	}
}

func (p *params) refuse(name, problem string) {
	if p.err == nil {
		p.err = &Refusal{Code: "unsupported_parameter", Parameter: name, Message: fmt.Sprintf("the parameter %.80q %s", name, problem)}
	}
}

func (p *params) finish() error {
	for _, name := range slices.Sorted(maps.Keys(p.left)) {
		p.refuse(name, "cannot be honoured; leave it out")
	}
	if p.err != nil {
		return p.err
	}
	return nil
}

const unconstrained = "the policy is sampled without constraints, so ask in the prompt"

// overrideSampling takes the sampling settings of every dialect and of the usual open-source servers.
func (p *params) overrideSampling() {
	p.override("temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty",
		"max_tokens", "max_completion_tokens", "max_output_tokens", "reasoning_effort", "reasoning", "thinking", "verbosity")
	p.ignore("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "cache_control")
}

// takeToolChoice reads the parameters that both of OpenAI's APIs have for tools.
func (p *params) takeToolChoice(r *request) {
	r.NoCalls = string(p.left["tool_choice"]) == `"none"`
	p.only("tool_choice", unconstrained, `"auto"`, `"none"`)
	parallel := true
	p.take("parallel_tool_calls", &parallel)
	r.OneCall = !parallel
}

// takeStop reads a stop text or a list of them.
func (p *params) takeStop(name string, r *request) {
	if bytes.HasPrefix(p.left[name], []byte(`"`)) {
		r.Stop = []string{""}
		p.take(name, &r.Stop[0])
	} else {
		p.take(name, &r.Stop)
	}
	if r.Stop = slices.DeleteFunc(r.Stop, func(s string) bool { return s == "" }); len(r.Stop) > 16 {
		p.refuse(name, "has more than 16 texts")
	}
}

// function is a tool. Every dialect's tools take this one shape, so that the model sees the same prompt.
type function struct {
	Name        string          `json:"name"`
	Description string          `json:"description,omitempty"`
	Parameters  json.RawMessage `json:"parameters,omitempty"`
}

type tool struct {
	Type     string   `json:"type"`
	Function function `json:"function"`
}

func (p *params) setTools(r *request, tools []tool) {
	for i, t := range tools {
		if t.Type != "function" || t.Function.Name == "" {
			p.refuse("tools", fmt.Sprintf("cannot be honoured: tool %d (type %.40q) is not a function with a name", i+1, t.Type))
		}
	}
	if len(tools) > 0 {
		r.Tools, _ = json.Marshal(tools) // Its raw parts were just decoded.
	}
}

// setMessages gives the history the roles that chat templates know.
func (p *params) setMessages(name string, r *request, list []messages.Message) {
	for i := range list {
		switch m := &list[i]; m.Role {
		case "developer":
			m.Role = "system"
		case "system", "user", "assistant", "tool":
		default:
			p.refuse(name, fmt.Sprintf("has the role %.40q; the roles are system, developer, user, assistant and tool", m.Role))
		}
	}
	if r.Messages = list; len(list) == 0 {
		p.refuse(name, "needs at least one message")
	}
}

// withParts returns a message with the parts as its content. Parts that are all text are joined.
func withParts(m messages.Message, parts []messages.Part) messages.Message {
	if m.Parts = parts; !slices.ContainsFunc(parts, func(p messages.Part) bool { return p.Type == messages.PartImage }) {
		m.Content, m.Parts = m.Text(), nil
	}
	return m
}

// textOr is content that is either a string or a list.
type textOr[Item any] struct {
	text  string
	items []Item
}

func (c *textOr[Item]) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		return json.Unmarshal(data, &c.text)
	}
	return json.Unmarshal(data, &c.items)
}
