package remote

import (
	"cmp"
	"fmt"

	"github.com/tidwall/gjson"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/rawjson"
)

// sglang is the dialect of SGLang's native API.
type sglang struct{}

func (sglang) paths() (sample, adapters string) { return "/generate", "" }

func (sglang) request(_ string, r *backend.SampleRequest) []byte {
	sampling := map[string]any{
		"max_new_tokens": r.MaxTokens, "temperature": r.Temperature, "top_p": cmp.Or(r.TopP, 1), "top_k": cmp.Or(r.TopK, -1),
		"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0,
		"sampling_seed": r.Seed, "skip_special_tokens": false, "spaces_between_special_tokens": false,
	}
	if len(r.Stop) > 0 {
		sampling["stop"] = r.Stop
	}
	settings := map[string]any{"sampling_params": sampling, "return_logprob": true}
	if r.Policy.Adapter != "" {
		settings["lora_path"] = r.Policy.Adapter
	}
	return withIDs(settings, "input_ids", r.Prompt)
}

func (sglang) reply(body []byte) (s backend.Sample, err error) {
	c, finish := rawjson.New(body), ""
	for key := range c.Fields() {
		switch key {
		case "text":
			s.Text = c.Text()
		case "meta_info":
			finish = readMeta(c, &s)
		default:
			c.Skip()
		}
	}
	if err := c.End(); err != nil {
		return s, fmt.Errorf("the reply cannot be read: %w", err)
	}
	return s, finished(&s, finish)
}

func readMeta(c *rawjson.Cursor, s *backend.Sample) (finish string) {
	for key := range c.Fields() {
		switch key {
		case "finish_reason":
			finish = gjson.GetBytes(c.Skip(), "type").Str
		case "output_token_logprobs":
			for range c.Items() {
				readTriple(c, s)
			}
		default:
			c.Skip()
		}
	}
	return finish
}

// readTriple reads [log-probability, id, text].
func readTriple(c *rawjson.Cursor, s *backend.Sample) {
	for i := range c.Items() {
		switch i {
		case 0:
			s.Logprobs = append(s.Logprobs, c.Float())
		case 1:
			s.IDs = append(s.IDs, c.ID())
		default:
			c.Skip()
		}
	}
}
