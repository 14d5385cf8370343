package rundir

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/rollmill/rollmill/pkg/messages"
)

// The statuses of a member that came to its intended end. Every other status says why not.
const (
	Trained = "trained"
	Scored  = "scored" // in an eval set or a play run
)

// Rollout is a row of rollouts.jsonl: one member of one group. Nil means that there is none.
type Rollout struct {
	Task          string   `json:"task"`
	Environment   string   `json:"environment,omitempty"`
	Group         int64    `json:"group"`
	Member        int      `json:"member"`
	Status        string   `json:"status"`
	Step          *int     `json:"step"` // the batch that trained it
	Reward        *float64 `json:"reward"`
	Advantage     *float64 `json:"advantage"`
	VersionMin    *int     `json:"version_min"`
	VersionMax    *int     `json:"version_max"`
	SampledTokens *int     `json:"sampled_tokens"`
	Seconds       *float64 `json:"seconds"`
}

// Episode is a line of the archive.
type Episode struct {
	Summary
	Transcript
}

// Summary is the part of an episode that a list shows.
type Summary struct {
	Rollout
	Lane string `json:"lane"`
	// At places the episode on the run's axis: the step under which it was judged, or the version that its eval measures.
	At           int                `json:"at"`
	Cause        string             `json:"cause,omitempty"` // how the play ended
	Rewards      map[string]float64 `json:"rewards,omitempty"`
	Metrics      map[string]float64 `json:"metrics,omitempty"`
	PromptTokens int                `json:"prompt_tokens,omitempty"`
	Turns        int                `json:"turns,omitempty"`
	ToolCalls    int                `json:"tool_calls,omitempty"`
	Images       int                `json:"images,omitempty"`
	Errors       int                `json:"errors,omitempty"`
	Worker       string             `json:"worker,omitempty"`
	Prompt       string             `json:"prompt_preview,omitempty"`
	Reply        string             `json:"reply_preview,omitempty"`
}

// Transcript is the part of an episode that is read only on demand. Messages are in OpenAI's chat format.
type Transcript struct {
	Row json.RawMessage `json:"row,omitempty"` // the task, as written
	messages.Transcript
	// Own is what the environment scored by itself; Summary.Rewards has it too.
	Own *messages.Score `json:"own,omitempty"`
	// Fixed says that the config gave the reward, and no grader.
	Fixed     bool       `json:"fixed_reward,omitempty"`
	Notes     []Note     `json:"notes,omitempty"`
	Sequences []Sequence `json:"sequences,omitempty"` // only with output.trace = "full"
}

// quick returns a value with the transcript's JSON. It writes a message that is only text as a plain struct, because
// encoding/json scans whatever a MarshalJSON returns once more, which doubles the cost of archiving an episode.
func (t *Transcript) quick() any {
	type textOnly struct {
		Role    string `json:"role"`
		Content string `json:"content"`
	}
	conversation := make([]any, len(t.Messages))
	for i := range t.Messages {
		m := &t.Messages[i]
		if conversation[i] = m; m.Parts == nil && m.ToolCalls == nil && m.Weight == nil && m.Reasoning+m.ToolCallID+m.Name == "" {
			conversation[i] = textOnly{m.Role, m.Content}
		}
	}
	return struct {
		*Transcript
		Messages []any `json:"messages"`
	}{t, conversation}
}

// Sequence is token ids, and the generations among them.
type Sequence struct {
	IDs         []int32      `json:"ids"`
	Generations []Generation `json:"generations"`
}

// Generation is the ids from Start on that one model call sampled, one for each log-probability.
type Generation struct {
	Start     int       `json:"start"`
	Logprobs  []float32 `json:"logprobs"`
	Version   int       `json:"version"`
	Role      string    `json:"role,omitempty"`
	Trainable bool      `json:"trainable"`
}

// Note is an error or an explanation from the runtime or a grader.
type Note struct {
	From  string `json:"from"`
	Text  string `json:"text"`
	Error bool   `json:"error,omitempty"`
}

// previewRunes is the length of a preview in a list.
const previewRunes = 160

// Describe fills the fields of the Summary that follow from the Transcript, and mends whatever a worker sent that
// could not be read back.
func (e *Episode) Describe() {
	if !json.Valid(e.Row) {
		e.Row = nil
	}
	e.ToolCalls, e.Images, e.Errors, e.Prompt, e.Reply = 0, 0, 0, "", ""
	// The conversations may be those of a fact that graders are reading.
	e.Messages, e.Others = slices.Clone(e.Messages), slices.Clone(e.Others)
	for i := range e.Others {
		e.Others[i].Messages = slices.Clone(e.Others[i].Messages)
	}
	for m := range e.AllMessages {
		mend(m)
		e.ToolCalls += len(m.ToolCalls)
	}
	for range e.ImageDigests {
		e.Images++
	}
	replied := false
	for _, m := range e.Messages {
		if m.Role == "user" && !replied {
			e.Prompt = preview(m.Text())
		}
		if m.Role == "assistant" {
			replied, e.Reply = true, preview(m.Text())
		}
	}
	for _, note := range e.Notes {
		if note.Error {
			e.Errors++
		}
	}
}

func mend(m *messages.Message) {
	m.Role, m.Weight = cmp.Or(m.Role, "unknown"), nil
	m.ToolCalls, m.Parts = slices.Clone(m.ToolCalls), slices.Clone(m.Parts)
	for i := range m.ToolCalls {
		m.ToolCalls[i].Name = cmp.Or(m.ToolCalls[i].Name, "unknown")
	}
	for i, part := range m.Parts {
		if part.Type == messages.PartImage && !part.Image.Valid() {
			m.Parts[i] = messages.Part{Type: messages.PartText, Text: "[image]"}
		}
	}
}

// AllMessages yields the messages of every conversation.
func (t *Transcript) AllMessages(yield func(*messages.Message) bool) {
	for i := range t.Messages {
		if !yield(&t.Messages[i]) {
			return
		}
	}
	for _, other := range t.Others {
		for i := range other.Messages {
			if !yield(&other.Messages[i]) {
				return
			}
		}
	}
}

// ImageDigests yields the pictures of every conversation.
func (t *Transcript) ImageDigests(yield func(messages.Digest) bool) {
	for m := range t.AllMessages {
		for _, part := range m.Parts {
			if part.Type == messages.PartImage && !yield(part.Image) {
				return
			}
		}
	}
}

func preview(text string) string {
	runes := 0
	for at := range text {
		if runes++; runes > previewRunes {
			return text[:at] + "…"
		}
	}
	return text
}
