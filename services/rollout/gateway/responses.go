package gateway

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/ledger"
)

// responses is OpenAI's Responses API.
type responses struct{}

// stored is a response that a later request may name as its previous one.
type stored struct {
	reply *ledger.Reply
	// instructions counts the leading messages that a later request does not inherit.
	instructions int
}

func (s *stored) history() []messages.Message {
	if s == nil {
		return nil
	}
	return s.reply.Conversation()[s.instructions:]
}

type item struct {
	Type, ID, Role, Name, Arguments string
	CallID                          string `json:"call_id"`
	Content, Output, Summary        json.RawMessage
}

func (responses) read(s *Session, p *params) (*request, error) {
	r := &request{echo: object{"tools": []object{}, "tool_choice": "auto", "parallel_tool_calls": true}}
	for _, name := range []string{"tools", "tool_choice", "parallel_tool_calls", "instructions", "previous_response_id", "metadata"} {
		if value, given := p.left[name]; given {
			r.echo[name] = value
		}
	}
	var input textOr[item]
	if bytes.HasPrefix(p.left["input"], []byte("[")) {
		takeList(s, p, "input", &input.items)
	} else {
		p.take("input", &input)
	}
	added, err := s.fromItems(input.items)
	if err != nil {
		p.refuse("input", "cannot be honoured: "+err.Error())
	} else if input.text != "" {
		added = []messages.Message{{Role: "user", Content: input.text}}
	}
	var previous *stored
	if id := ""; p.take("previous_response_id", &id) {
		s.mu.Lock()
		previous = s.responses[id]
		s.mu.Unlock()
		if previous == nil {
			p.refuse("previous_response_id", "names no response of this episode")
		}
	}
	var system []messages.Message
	if text := ""; p.take("instructions", &text) && text != "" {
		system = []messages.Message{{Role: "system", Content: text}}
	}
	p.setMessages("input", r, slices.Concat(system, previous.history(), added))
	r.remember = func(a answer) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.responses == nil {
			s.responses = map[string]*stored{}
		}
		s.responses["resp_"+a.id] = &stored{reply: a.Reply, instructions: len(system)}
	}

	var flat []struct {
		Type string
		function
	}
	takeList(s, p, "tools", &flat)
	tools := make([]tool, len(flat))
	for i, t := range flat {
		tools[i] = tool{Type: t.Type, Function: t.function}
	}
	p.setTools(r, tools)
	p.takeToolChoice(r)
	var text struct{ Format struct{ Type string } }
	if p.take("text", &text) && cmp.Or(text.Format.Type, "text") != "text" {
		p.refuse("text.format", "cannot be honoured: "+unconstrained)
	}
	p.overrideSampling()
	p.ignore("stream_options")
	p.only("include", "replies hold their reasoning as text, and nothing more", "[]", `["reasoning.encrypted_content"]`)
	p.only("top_logprobs", "log-probabilities are not returned", "0")
	p.only("truncation", "a history is never cut", `"disabled"`)
	p.only("background", "every call waits for its reply", "false")
	return r, nil
}

// recall returns the output item that an id names. Each id holds that of its response.
func (s *Session) recall(id string) (it item, found bool) {
	_, response, _ := strings.Cut(id, "_")
	response, _, _ = strings.Cut(response, "_")
	s.mu.Lock()
	earlier := s.responses["resp_"+response]
	s.mu.Unlock()
	if earlier == nil {
		return it, false
	}
	for _, candidate := range outputItems(response, earlier.reply.Message) {
		if candidate["id"] == id {
			text, err := json.Marshal(candidate)
			found = err == nil && json.Unmarshal(text, &it) == nil
			return it, found
		}
	}
	return it, false
}

// fromItems joins the reasoning, text and calls of each assistant's turn into one message.
func (s *Session) fromItems(items []item) ([]messages.Message, error) {
	var list []messages.Message
	assistant := func(fresh func(messages.Message) bool) *messages.Message {
		if n := len(list); n == 0 || list[n-1].Role != "assistant" || fresh(list[n-1]) {
			list = append(list, messages.Message{Role: "assistant"})
		}
		return &list[len(list)-1]
	}
	for i, it := range items {
		var err error
		var m messages.Message
		if id := it.ID; it.Type == "item_reference" || it.Type == "" && it.Role == "" && id != "" {
			var found bool
			if it, found = s.recall(id); !found {
				return nil, fmt.Errorf("item %d: %.80q names no output of this episode", i+1, id)
			}
		}
		switch it.Type {
		case "", "message":
			if m, err = withContent(messages.Message{Role: it.Role}, it.Content); it.Role != "assistant" {
				list = append(list, m)
			} else {
				assistant(func(last messages.Message) bool { return last.Content != "" }).Content = m.Text()
			}
		case "reasoning":
			turn := assistant(func(last messages.Message) bool { return last.Content != "" || len(last.ToolCalls) > 0 })
			turn.Reasoning += cmp.Or(joinedText(it.Content), joinedText(it.Summary))
		case "function_call":
			turn := assistant(func(messages.Message) bool { return false })
			turn.ToolCalls = append(turn.ToolCalls, messages.ToolCall{ID: it.CallID, Name: it.Name, Arguments: it.Arguments})
		case "function_call_output":
			m, err = withContent(messages.Message{Role: "tool", ToolCallID: it.CallID}, it.Output)
			list = append(list, m)
		default:
			err = fmt.Errorf("its type %.40q is none of message, reasoning, function_call, function_call_output and item_reference", it.Type)
		}
		if err != nil {
			return nil, fmt.Errorf("item %d: %w", i+1, err)
		}
	}
	return list, nil
}

func withContent(m messages.Message, raw json.RawMessage) (messages.Message, error) {
	var content textOr[messages.Part]
	if len(raw) > 0 {
		if err := json.Unmarshal(raw, &content); err != nil {
			return m, err
		}
	}
	m.Content = content.text
	return withParts(m, content.items), nil
}

func joinedText(raw json.RawMessage) (text string) {
	var parts []struct{ Text string }
	_ = json.Unmarshal(raw, &parts) // Reasoning that cannot be read is no loss: the ledger has its own.
	for _, part := range parts {
		text += part.Text
	}
	return text
}

func outputItems(id string, m messages.Message) []object {
	output := []object{}
	if m.Reasoning != "" {
		output = append(output, object{"type": "reasoning", "id": "rs_" + id, "summary": []object{},
			"content": []object{{"type": "reasoning_text", "text": m.Reasoning}}})
	}
	if m.Content != "" || len(m.ToolCalls) == 0 {
		output = append(output, object{"type": "message", "id": "msg_" + id, "role": "assistant", "status": "completed",
			"content": []object{{"type": "output_text", "text": m.Content, "annotations": []object{}, "logprobs": []object{}}}})
	}
	for i, call := range m.ToolCalls {
		output = append(output, object{"type": "function_call", "id": fmt.Sprintf("fc_%s_%d", id, i), "call_id": call.ID,
			"name": call.Name, "arguments": call.Arguments, "status": "completed"})
	}
	return output
}

func (responses) whole(a answer) object {
	body := object{
		"id": "resp_" + a.id, "object": "response", "created_at": time.Now().Unix(), "model": a.request.model,
		"status": "completed", "error": nil, "incomplete_details": nil, "output": outputItems(a.id, a.Message),
		"usage": object{
			"input_tokens": a.PromptTokens, "output_tokens": a.SampledTokens, "total_tokens": a.PromptTokens + a.SampledTokens,
			"input_tokens_details": object{"cached_tokens": 0}, "output_tokens_details": object{"reasoning_tokens": 0},
		},
	}
	if a.Truncated {
		body["status"], body["incomplete_details"] = "incomplete", object{"reason": "max_output_tokens"}
	}
	maps.Copy(body, a.request.echo)
	return body
}

func (d responses) stream(out *stream, a answer) {
	event := func(name string, bodies ...object) {
		body := with(object{"sequence_number": out.events}, bodies...)
		out.event("response."+name, body)
	}
	final := a.notes(d.whole(a))
	begun := object{"response": with(final, object{"status": "in_progress", "output": []object{}, "usage": nil, "incomplete_details": nil})}
	event("created", begun)
	event("in_progress", begun)
	for i, it := range final["output"].([]object) {
		index, at := object{"output_index": i}, object{"output_index": i, "item_id": it["id"]}
		if it["type"] == "function_call" {
			event("output_item.added", index, object{"item": with(it, object{"arguments": "", "status": "in_progress"})})
			event("function_call_arguments.delta", at, object{"delta": it["arguments"]})
			event("function_call_arguments.done", at, object{"arguments": it["arguments"], "name": it["name"]})
		} else {
			part := it["content"].([]object)[0]
			kind := part["type"].(string)
			at["content_index"] = 0
			event("output_item.added", index, object{"item": with(it, object{"content": []object{}, "status": "in_progress"})})
			event("content_part.added", at, object{"part": with(part, object{"text": ""})})
			event(kind+".delta", at, object{"delta": part["text"], "logprobs": []object{}})
			event(kind+".done", at, object{"text": part["text"], "logprobs": []object{}})
			event("content_part.done", at, object{"part": part})
		}
		event("output_item.done", index, object{"item": it})
	}
	event(final["status"].(string), object{"response": final})
}

// with returns a copy of an object with the fields of others on top.
func with(base object, others ...object) object {
	merged := maps.Clone(base)
	for _, other := range others {
		maps.Copy(merged, other)
	}
	return merged
}

func (responses) refuse(w http.ResponseWriter, r *Refusal) { chat{}.refuse(w, r) }

// interrupt gives the error both in the event's own fields and under "error", which is where clients look.
func (responses) interrupt(out *stream, r *Refusal) {
	e := openAIError(r)
	out.event("error", with(e, object{"error": e, "sequence_number": out.events}))
	_ = out.flush()
}
