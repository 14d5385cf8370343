package gateway

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/rollmill/rollmill/pkg/messages"
)

// anthropic is Anthropic's Messages API.
type anthropic struct{}

type block struct {
	Type, Text, Thinking, ID, Name string
	Input                          json.RawMessage
	ToolUseID                      string `json:"tool_use_id"`
	Content                        textOr[block]
	Source                         struct {
		Type, Data, URL string
		MediaType       string `json:"media_type"`
	}
}

func (anthropic) read(s *Session, p *params) (*request, error) {
	r := new(request)
	var list []messages.Message
	var err error
	var system textOr[block]
	if p.take("system", &system) && (system.text != "" || len(system.items) > 0) {
		if list, err = fromBlocks(list, messages.Message{Role: "system"}, system); err != nil {
			p.refuse("system", "cannot be honoured: "+err.Error())
		}
	}
	var turns []struct {
		Role    string
		Content textOr[block]
	}
	takeList(s, p, "messages", &turns)
	for i, turn := range turns {
		if list, err = fromBlocks(list, messages.Message{Role: turn.Role}, turn.Content); err != nil {
			p.refuse("messages", fmt.Sprintf("cannot be honoured: message %d: %v", i+1, err))
		}
	}
	if len(turns) > 0 && turns[len(turns)-1].Role == "assistant" {
		p.refuse("messages", "cannot end with the start of a reply (a prefill); end it with a user's message")
	}
	p.setMessages("messages", r, list)

	var flat []struct {
		Type, Name, Description string
		InputSchema             json.RawMessage `json:"input_schema"`
	}
	takeList(s, p, "tools", &flat)
	tools := make([]tool, len(flat))
	for i, t := range flat {
		if t.Type == "" || t.Type == "custom" {
			t.Type = "function"
		}
		tools[i] = tool{Type: t.Type, Function: function{Name: t.Name, Description: t.Description, Parameters: t.InputSchema}}
	}
	p.setTools(r, tools)
	var choice struct {
		Type   string
		Serial bool `json:"disable_parallel_tool_use"`
	}
	if p.take("tool_choice", &choice) && choice.Type != "auto" && choice.Type != "none" {
		p.refuse("tool_choice", fmt.Sprintf("= %.40q cannot be honoured: %s", choice.Type, unconstrained))
	}
	r.NoCalls, r.OneCall = choice.Type == "none", choice.Serial
	p.takeStop("stop_sequences", r)
	p.overrideSampling()
	return r, nil
}

// fromBlocks appends a turn. Each tool result in it becomes a message of its own, ahead of the rest.
func fromBlocks(list []messages.Message, m messages.Message, content textOr[block]) ([]messages.Message, error) {
	m.Content = content.text
	var parts []messages.Part
	var err error
	results := false
	for _, b := range content.items {
		switch b.Type {
		case "text":
			parts = append(parts, messages.Part{Type: messages.PartText, Text: b.Text})
		case "image":
			source := cmp.Or(b.Source.URL, "data:"+b.Source.MediaType+";base64,"+b.Source.Data)
			parts = append(parts, messages.Part{Type: messages.PartImage, Source: source})
		case "thinking", "redacted_thinking":
			m.Reasoning += b.Thinking
		case "tool_use":
			m.ToolCalls = append(m.ToolCalls, messages.ToolCall{ID: b.ID, Name: b.Name, Arguments: cmp.Or(string(b.Input), "{}")})
		case "tool_result":
			results = true
			list, err = fromBlocks(list, messages.Message{Role: "tool", ToolCallID: b.ToolUseID}, b.Content)
		default:
			err = fmt.Errorf("the block type %.40q is none of text, image, thinking, tool_use and tool_result", b.Type)
		}
		if err != nil {
			return nil, err
		}
	}
	if results && len(parts) == 0 {
		return list, nil
	}
	return append(list, withParts(m, parts)), nil
}

func (anthropic) whole(a answer) object {
	content := []object{}
	if text := a.Message.Reasoning; text != "" {
		content = append(content, object{"type": "thinking", "thinking": text, "signature": a.id})
	}
	if text := a.Message.Content; text != "" || len(a.Message.ToolCalls) == 0 {
		content = append(content, object{"type": "text", "text": text})
	}
	for _, call := range a.Message.ToolCalls {
		content = append(content, object{"type": "tool_use", "id": call.ID, "name": call.Name, "input": json.RawMessage(call.Arguments)})
	}
	body := object{
		"id": "msg_" + a.id, "type": "message", "role": "assistant", "model": a.request.model, "content": content,
		"stop_reason": "end_turn", "stop_sequence": nil,
		"usage": object{"input_tokens": a.PromptTokens, "output_tokens": a.SampledTokens},
	}
	switch {
	case a.Truncated:
		body["stop_reason"] = "max_tokens"
	case len(a.Message.ToolCalls) > 0:
		body["stop_reason"] = "tool_use"
	case a.Stopped:
		// A sampler does not say which of several texts it met.
		if body["stop_reason"] = "stop_sequence"; len(a.request.Stop) == 1 {
			body["stop_sequence"] = a.request.Stop[0]
		}
	}
	return body
}

func (d anthropic) stream(out *stream, a answer) {
	final := a.notes(d.whole(a))
	out.event("message_start", object{"message": with(final, object{
		"content": []object{}, "stop_reason": nil, "stop_sequence": nil, "usage": object{"input_tokens": a.PromptTokens, "output_tokens": 0},
	})})
	for i, b := range final["content"].([]object) {
		var empty object
		var deltas []object
		switch b["type"] {
		case "thinking":
			empty = object{"thinking": "", "signature": ""}
			deltas = []object{{"type": "thinking_delta", "thinking": b["thinking"]}, {"type": "signature_delta", "signature": b["signature"]}}
		case "text":
			empty, deltas = object{"text": ""}, []object{{"type": "text_delta", "text": b["text"]}}
		default:
			empty, deltas = object{"input": object{}}, []object{{"type": "input_json_delta", "partial_json": string(b["input"].(json.RawMessage))}}
		}
		out.event("content_block_start", object{"index": i, "content_block": with(b, empty)})
		for _, delta := range deltas {
			out.event("content_block_delta", object{"index": i, "delta": delta})
		}
		out.event("content_block_stop", object{"index": i})
	}
	out.event("message_delta", object{
		"delta": object{"stop_reason": final["stop_reason"], "stop_sequence": final["stop_sequence"]}, "usage": final["usage"],
	})
	out.event("message_stop", object{})
}

func (anthropic) refuse(w http.ResponseWriter, r *Refusal) {
	_ = writeJSON(w, r.status(), anthropicError(r))
}

func (anthropic) interrupt(out *stream, r *Refusal) {
	out.event("error", anthropicError(r))
	_ = out.flush()
}

var anthropicErrorTypes = map[int]string{
	http.StatusBadRequest: "invalid_request_error", http.StatusUnauthorized: "authentication_error",
	http.StatusNotFound: "not_found_error", http.StatusRequestEntityTooLarge: "request_too_large",
}

func anthropicError(r *Refusal) object {
	return object{"type": "error", "error": object{"type": cmp.Or(anthropicErrorTypes[r.status()], "api_error"), "message": r.Message}}
}
