package gateway

import (
	"net/http"
	"time"

	"github.com/rollmill/rollmill/pkg/messages"
)

// chat is OpenAI's Chat Completions API.
type chat struct{}

func (chat) read(s *Session, p *params) (*request, error) {
	r := new(request)
	var list []messages.Message
	takeList(s, p, "messages", &list)
	p.setMessages("messages", r, list)
	var tools []tool
	takeList(s, p, "tools", &tools)
	p.setTools(r, tools)
	p.takeToolChoice(r)
	p.takeStop("stop", r)
	var options struct {
		IncludeUsage bool `json:"include_usage"`
	}
	p.take("stream_options", &options)
	r.usage = options.IncludeUsage
	p.overrideSampling()
	p.only("n", "make one call for each reply", "1")
	p.only("logprobs", "log-probabilities are not returned", "false")
	p.only("top_logprobs", "log-probabilities are not returned", "0")
	p.only("logit_bias", unconstrained, "{}")
	p.only("response_format", unconstrained, `{"type":"text"}`)
	p.only("modalities", "replies are text", `["text"]`)
	return r, nil
}

func (c chat) whole(a answer) object {
	body := c.envelope(a, "chat.completion", object{"message": c.message(a), "finish_reason": c.finish(a)})
	body["usage"] = c.usage(a)
	return body
}

func (c chat) stream(out *stream, a answer) {
	const kind = "chat.completion.chunk"
	out.data(c.envelope(a, kind, object{"delta": object{"role": "assistant", "content": ""}, "finish_reason": nil}))
	message := c.message(a)
	for _, field := range []string{"reasoning_content", "content"} {
		if text, _ := message[field].(string); text != "" {
			out.data(c.envelope(a, kind, object{"delta": object{field: text}, "finish_reason": nil}))
		}
	}
	for i, call := range a.Message.ToolCalls {
		delta := object{"index": i, "id": call.ID, "type": "function", "function": object{"name": call.Name, "arguments": call.Arguments}}
		out.data(c.envelope(a, kind, object{"delta": object{"tool_calls": []object{delta}}, "finish_reason": nil}))
	}
	out.data(a.notes(c.envelope(a, kind, object{"delta": object{}, "finish_reason": c.finish(a)})))
	if a.request.usage {
		last := c.envelope(a, kind, object{})
		last["choices"], last["usage"] = []object{}, c.usage(a)
		out.data(last)
	}
	out.buffer.WriteString("data: [DONE]\n\n")
}

func (chat) envelope(a answer, kind string, choice object) object {
	choice["index"], choice["logprobs"] = 0, nil
	return object{"id": "chatcmpl-" + a.id, "object": kind, "created": time.Now().Unix(), "model": a.request.model, "choices": []object{choice}}
}

func (chat) message(a answer) object {
	m := object{"role": "assistant", "content": a.Message.Content, "refusal": nil}
	if a.Message.Reasoning != "" {
		m["reasoning_content"] = a.Message.Reasoning
	}
	if len(a.Message.ToolCalls) > 0 {
		if m["tool_calls"] = a.Message.ToolCalls; a.Message.Content == "" {
			m["content"] = nil
		}
	}
	return m
}

func (chat) finish(a answer) string {
	switch {
	case a.Truncated:
		return "length"
	case len(a.Message.ToolCalls) > 0:
		return "tool_calls"
	}
	return "stop"
}

func (chat) usage(a answer) object {
	return object{"prompt_tokens": a.PromptTokens, "completion_tokens": a.SampledTokens, "total_tokens": a.PromptTokens + a.SampledTokens}
}

func (chat) refuse(w http.ResponseWriter, r *Refusal) {
	_ = writeJSON(w, r.status(), object{"error": openAIError(r)})
}

func (chat) interrupt(out *stream, r *Refusal) {
	out.data(object{"error": openAIError(r)})
	_ = out.flush()
}

func openAIError(r *Refusal) object {
	e := object{"message": r.Message, "type": "invalid_request_error", "code": r.Code, "param": nil}
	if r.Parameter != "" {
		e["param"] = r.Parameter
	}
	if r.status() >= http.StatusInternalServerError {
		e["type"] = "server_error"
	}
	return e
}
