package remote

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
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
	// The body is held for as long as the sample takes, so it gets little more room than it needs.
	size := len(object) + len(key) + len(`,"":[]`)
	if len(ids) > 0 {
		size += len(ids) * len(strconv.Itoa(int(slices.Max(ids)))+",")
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

// appendID is a few times faster than strconv for the ids of any vocabulary. Each turn sends its whole history's.
func appendID(out []byte, id int32) []byte {
	if id < 0 || id >= 1e6 {
		return strconv.AppendInt(out, int64(id), 10)
	}
	high, low := triples[id/1000], triples[id%1000]
	switch {
	case id >= 1e5:
		out = append(out, high[0], high[1], high[2])
	case id >= 1e4:
		out = append(out, high[1], high[2])
	case id >= 1e3:
		out = append(out, high[2])
	case id < 10:
		return append(out, low[2])
	case id < 100:
		return append(out, low[1], low[2])
	}
	return append(out, low[0], low[1], low[2])
}

// triples are the digits of 000 to 999.
var triples = func() (all [1000][3]byte) {
	for i := range all {
		all[i] = [3]byte{byte('0' + i/100), byte('0' + i/10%10), byte('0' + i%10)}
	}
	return all
}()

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
