package backend

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/segmentio/asm/base64"

	"github.com/rollmill/rollmill/internal/packed"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Trainer holds the weights that learn. Each method is POST /v1/train/<its name in lower case>.
//
// Every call carries a Fence. The trainer refuses a claim below the highest that it has seen for
// the run (CodeFenced), and anything but Restore until it is restored for that run
// (CodeNotRestored).
type Trainer interface {
	// Restore sets the weights and the optimizer to a checkpoint, or to the run's start.
	Restore(ctx context.Context, r RestoreRequest) (Restored, error)
	// Step takes step n only at version n. At version n+1 it repeats its answer if Batch is that
	// of the step that it took. Anything else is CodeWrongVersion.
	Step(ctx context.Context, r StepRequest) (Stepped, error)
	// Score returns log-probabilities under the present weights, and changes nothing.
	Score(ctx context.Context, r ScoreRequest) (Scored, error)
	// Publish syncs the present weights to <dir>/adapters/<name>, and lets samplers use them.
	Publish(ctx context.Context, r VersionRequest) (messages.Policy, error)
	// Checkpoint syncs the adapter and the optimizer's state to <dir>/step-<version, 6 digits>.
	Checkpoint(ctx context.Context, r VersionRequest) (messages.Checkpoint, error)
	// Prune deletes adapters and checkpoints of the run. It answers {}.
	Prune(ctx context.Context, r PruneRequest) error
}

// Fence says who calls. A bridge that takes over has a higher claim than any before it.
type Fence struct {
	Run   string `json:"run"`
	Claim int64  `json:"claim"`
}

// RestoreRequest prepares the trainer for a run.
type RestoreRequest struct {
	Fence
	// Dir is where the run's adapters and checkpoints go.
	Dir string `json:"dir"`
	// Checkpoint is a path that Checkpoint returned. Empty means version 0, which Seed and
	// InitFrom determine, so that it is the same every time.
	Checkpoint string `json:"checkpoint,omitempty"`
	// BaseModel lets a trainer that holds another model refuse.
	BaseModel     string   `json:"base_model"`
	LoraRank      int      `json:"lora_rank"`
	LoraAlpha     float64  `json:"lora_alpha"`
	TargetModules []string `json:"target_modules,omitempty"`
	Seed          int64    `json:"seed"`
	// InitFrom is a PEFT adapter's folder or Hub name. KL is measured against it.
	InitFrom string `json:"init_from,omitempty"`
}

// Restored is the trainer's state after Restore.
type Restored struct {
	Version int `json:"version"`
	// CheckpointBytes is about how much disk one checkpoint takes.
	CheckpointBytes int64 `json:"checkpoint_bytes"`
}

// StepRequest is one optimizer step.
type StepRequest struct {
	Fence
	Step int `json:"step"`
	// Batch identifies the step's content.
	Batch     messages.Digest `json:"batch"`
	Sequences []Sequence      `json:"sequences"`
	// Temperature divides the logits, as the sampler's did.
	Temperature float64   `json:"temperature"`
	Loss        Loss      `json:"loss"`
	Optimizer   Optimizer `json:"optimizer"`
}

// Loss says what a step minimises: the sum of the trained tokens' losses over Denominator.
type Loss struct {
	// Name is cispo, ppo, importance_sampling, cross_entropy, dro, dppo, or "module:function".
	Name string `json:"name"`
	// Options replace the loss's defaults, such as "clip_low_threshold".
	Options map[string]float64 `json:"options,omitempty"`
	// Denominator is the batch's trained tokens for a mean, 1 for a sum, or a fixed budget.
	Denominator float64 `json:"denominator"`
	KLCoef      float64 `json:"kl_coef"`
}

// Optimizer is AdamW's settings for one step. The schedule is already applied to LearningRate.
type Optimizer struct {
	LearningRate float64 `json:"learning_rate"`
	Beta1        float64 `json:"beta1"`
	Beta2        float64 `json:"beta2"`
	Eps          float64 `json:"eps"`
	WeightDecay  float64 `json:"weight_decay"`
	// MaxGradNorm of 0 does not clip.
	MaxGradNorm float64 `json:"max_grad_norm"`
}

// Sequence is ids and what to learn from them. Nothing is shifted: position i of every array is
// about ids[i], given the ids before it. In JSON each array is base64 of little-endian values:
// int32 for ids, float32 for weights and logprobs, one byte each for the mask.
type Sequence struct {
	IDs messages.IDs
	// Mask is Untrained, Trained or Fresh for each id.
	Mask []byte
	// Weights are the advantage in RL, and the turn's weight in SFT. A trained token's may be 0.
	Weights messages.Floats
	// Logprobs are the sampler's. SFT has none.
	Logprobs messages.Floats
	Images   []messages.Digest
}

// The values of a Sequence's mask.
const (
	Untrained byte = iota
	Trained
	// Fresh is a trained token that the present weights sampled. The mismatch covers these.
	Fresh
)

// NewSequence returns a sequence of ids in which nothing trains yet.
func NewSequence(ids messages.IDs) Sequence {
	n := len(ids)
	return Sequence{IDs: ids, Mask: make([]byte, n), Weights: make(messages.Floats, n), Logprobs: make(messages.Floats, n)}
}

// Train marks the sampled ids from start on, one for each log-probability.
func (s Sequence) Train(start int, logprobs messages.Floats, weight float64, mask byte) {
	copy(s.Logprobs[start:], logprobs)
	for i := start; i < start+len(logprobs); i++ {
		s.Mask[i], s.Weights[i] = mask, float32(weight)
	}
}

// Trained counts the tokens that train.
func (s Sequence) Trained() int { return len(s.Mask) - bytes.Count(s.Mask, []byte{Untrained}) }

type sequenceJSON struct {
	IDs      []byte            `json:"ids"`
	Mask     []byte            `json:"mask"`
	Weights  []byte            `json:"weights"`
	Logprobs []byte            `json:"logprobs,omitempty"`
	Images   []messages.Digest `json:"images,omitempty"`
}

// MarshalJSON implements json.Marshaler.
func (s Sequence) MarshalJSON() ([]byte, error) { return s.AppendJSON(nil), nil }

// AppendJSON appends what MarshalJSON returns.
func (s Sequence) AppendJSON(out []byte) []byte {
	s.parts(func(text string, array []byte) {
		out = append(out, text...)
		from, n := len(out), base64.StdEncoding.EncodedLen(len(array))
		out = slices.Grow(out, n)[:from+n]
		base64.StdEncoding.Encode(out[from:], array)
	})
	return out
}

// JSONSize is the length of what MarshalJSON returns.
func (s Sequence) JSONSize() (size int) {
	s.parts(func(text string, array []byte) { size += len(text) + base64.StdEncoding.EncodedLen(len(array)) })
	return size
}

// parts gives the sequence's JSON as texts, each followed by an array that goes in base64.
func (s Sequence) parts(part func(text string, array []byte)) {
	part(`{"ids":"`, packed.View(s.IDs))
	part(`","mask":"`, s.Mask)
	part(`","weights":"`, packed.View(s.Weights))
	if len(s.Logprobs) > 0 {
		part(`","logprobs":"`, packed.View(s.Logprobs))
	}
	if len(s.Images) == 0 {
		part(`"}`, nil)
		return
	}
	images, _ := json.Marshal(s.Images) // Strings always encode.
	part(`","images":`+string(images)+"}", nil)
}

// UnmarshalJSON implements json.Unmarshaler.
func (s *Sequence) UnmarshalJSON(data []byte) error {
	var in sequenceJSON
	if err := json.Unmarshal(data, &in); err != nil {
		return err
	}
	s.Mask, s.Images = in.Mask, in.Images
	return errors.Join(s.IDs.SetBytes(in.IDs), s.Weights.SetBytes(in.Weights), s.Logprobs.SetBytes(in.Logprobs))
}

// Stepped is the result of a step.
type Stepped struct {
	Version int `json:"version"`
	// Metrics have their names in steps.jsonl: train/loss, train/entropy, train/grad_norm,
	// train/clip_fraction, train/kl, and with Fresh tokens mismatch/abs_logprob_diff.
	Metrics map[string]float64 `json:"metrics"`
}

// ScoreRequest asks for the log-probabilities of the masked tokens.
type ScoreRequest struct {
	Fence
	Sequences   []Sequence `json:"sequences"`
	Temperature float64    `json:"temperature"`
}

// Scored has, for each sequence, one value for each token whose mask is not Untrained.
type Scored struct {
	Logprobs []messages.Floats `json:"logprobs"`
}

// VersionRequest names the version that the caller expects the trainer to be at.
type VersionRequest struct {
	Fence
	Version int `json:"version"`
}

// PruneRequest says what is no longer needed.
type PruneRequest struct {
	Fence
	// Keep names the adapters that stay. All others in the run's folder go.
	Keep []string `json:"keep"`
	// Checkpoints are the paths of checkpoints to delete. One that is gone already is no error.
	Checkpoints []string `json:"checkpoints,omitempty"`
}

// Drops reports whether the request deletes the adapter, whose name is <run>-v<version>-<digest>.
func (r PruneRequest) Drops(adapter string) bool {
	return strings.HasPrefix(adapter, r.Run+"-v") && !slices.Contains(r.Keep, adapter)
}
