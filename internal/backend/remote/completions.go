package remote

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/rawjson"
	"github.com/rollmill/rollmill/pkg/messages"
)

// completions is the dialect of vLLM and of our model server.
type completions struct{}

// completionSettings is a request less its prompt. It has every sampling field, because vLLM fills
// an omitted one from the model's generation config.
type completionSettings struct {
	Model             string            `json:"model"`
	MaxTokens         int               `json:"max_tokens"`
	Temperature       float64           `json:"temperature"`
	TopP              float64           `json:"top_p"`
	TopK              int               `json:"top_k"`
	MinP              float64           `json:"min_p"`
	RepetitionPenalty float64           `json:"repetition_penalty"`
	PresencePenalty   float64           `json:"presence_penalty"`
	FrequencyPenalty  float64           `json:"frequency_penalty"`
	Seed              int64             `json:"seed"`
	Stop              []string          `json:"stop,omitempty"`
	Logprobs          int               `json:"logprobs"`
	ReturnTokenIDs    bool              `json:"return_token_ids"`
	SkipSpecialTokens bool              `json:"skip_special_tokens"`
	SpaceSpecials     bool              `json:"spaces_between_special_tokens"`
	Images            []messages.Digest `json:"images,omitempty"`
}

func (completions) paths() (sample, adapters string) { return "/v1/completions", "/v1" }

func (completions) request(model string, r *backend.SampleRequest) []byte {
	return withIDs(completionSettings{
		Model: model, MaxTokens: r.MaxTokens, Temperature: r.Temperature, TopP: cmp.Or(r.TopP, 1), TopK: r.TopK,
		RepetitionPenalty: 1, Seed: r.Seed, Stop: r.Stop, ReturnTokenIDs: true, Images: r.Images,
	}, "prompt", r.Prompt)
}

// withIDs encodes a struct of plain, finite fields as a JSON object with one more key.
func withIDs(settings any, key string, ids messages.IDs) []byte {
	object, err := json.Marshal(settings)
	if err != nil {
		return nil
	}
	// The body is held for as long as the sample takes, so it gets no more room than it needs.
	size := len(object) + len(key) + len(`,"":[]`)
	for _, id := range ids {
		size += digits(id) + 1
	}
	out := append(make([]byte, 0, size), object[:len(object)-1]...)
	out = append(append(append(out, `,"`...), key...), `":[`...)
	for i, id := range ids {
		if i > 0 {
			out = append(out, ',')
		}
		out = appendID(out, id)
	}
	return append(out, "]}"...)
}

func digits(id int32) (n int) {
	for n = 1; id >= 10; id /= 10 {
		n++
	}
	return n
}

// appendID writes in place, where strconv would write elsewhere and copy. Each turn sends the whole history's ids.
func appendID(out []byte, id int32) []byte {
	from, to := len(out), len(out)+digits(id)
	if id < 0 || to > cap(out) {
		return strconv.AppendInt(out, int64(id), 10)
	}
	out = out[:to]
	for i, rest := to-1, uint32(id); i >= from; i, rest = i-1, rest/10 {
		out[i] = '0' + byte(rest%10)
	}
	return out
}

func (completions) reply(body []byte) (s backend.Sample, err error) {
	c, finish, found := rawjson.New(body), "", false
	for key := range c.Fields() {
		if key != "choices" {
			c.Skip()
			continue
		}
		for i := range c.Items() {
			if found = true; i == 0 {
				finish = readChoice(c, &s)
			} else {
				c.Skip()
			}
		}
	}
	if err := c.End(); err != nil {
		return s, fmt.Errorf("the reply cannot be read: %w", err)
	} else if !found {
		return s, fmt.Errorf("the reply has no choices: %.200s", body)
	}
	return s, finished(&s, finish)
}

func readChoice(c *rawjson.Cursor, s *backend.Sample) (finish string) {
	for key := range c.Fields() {
		switch key {
		case "text":
			s.Text = c.Text()
		case "finish_reason":
			finish = c.Text()
		case "version":
			s.Version, _ = strconv.Atoi(string(c.Skip())) // Only our own servers give one.
		case "token_ids":
			s.IDs = rawjson.List(c, (*rawjson.Cursor).ID)
		case "logprobs":
			for key := range c.Fields() {
				if key == "token_logprobs" {
					s.Logprobs = rawjson.List(c, (*rawjson.Cursor).Float)
				} else {
					c.Skip()
				}
			}
		default:
			c.Skip()
		}
	}
	return finish
}

func finished(s *backend.Sample, reason string) error {
	if reason != "stop" && reason != "length" {
		return backend.Errorf(backend.CodeUnavailable, "the sampler ended the reply with %q", reason)
	}
	s.Truncated = reason == "length"
	return nil
}
