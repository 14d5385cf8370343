package bridge

import (
	"context"
	"fmt"
	"slices"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/sft"
	"github.com/rollmill/rollmill/pkg/messages"
)

// The metrics of a step that its replay reads back.
const (
	learningRate = "train/learning_rate"
	lostTokens   = "discard/tokens_lost"
)

// request turns a batch into a step, and gives the metrics that describe it.
func (d *driver) request(ctx context.Context, c *config.Config, b *runstate.Batch, rate float64) (backend.StepRequest, map[string]float64, error) {
	t, metrics := c.Training, map[string]float64{}
	r := backend.StepRequest{
		Fence: d.fence, Step: b.Step, Temperature: c.Sampling.Temperature,
		Loss: backend.Loss{Name: t.LossFn, Options: t.LossFnConfig, KLCoef: t.KLLossCoef},
		Optimizer: backend.Optimizer{
			LearningRate: rate, Beta1: t.AdamBeta1, Beta2: t.AdamBeta2, Eps: t.AdamEps, WeightDecay: t.WeightDecay, MaxGradNorm: t.GradClipNorm,
		},
	}
	var err error
	if b.Rows != nil {
		var rows sft.Batch
		rows, err = d.rowBatch(ctx, b.Rows)
		r.Batch, r.Sequences, r.Temperature, metrics = rows.Digest, rows.Sequences, 1, rows.Metrics
	} else {
		r.Batch = b.Episodes.Digest()
		r.Sequences, err = d.episodes(ctx, b.Episodes, t.MaxStepsOffPolicy, metrics)
	}
	if err != nil {
		return r, nil, err
	}
	trained := 0
	for _, s := range r.Sequences {
		trained += s.Trained()
	}
	metrics["train/tokens"], metrics["train/sequences"] = float64(trained), float64(len(r.Sequences))
	r.Loss.Denominator = map[string]float64{"mean": float64(max(trained, 1)), "sum": 1, "fixed": float64(t.LossTokenBudget)}[t.LossAggregation]
	return r, metrics, nil
}

// episodes fetches a batch's tokens. After a power cut the log may hold an episode whose tokens
// the broker had not synced; it is left out and counted.
func (d *driver) episodes(ctx context.Context, b *messages.Batch, staleness int, metrics map[string]float64) ([]backend.Sequence, error) {
	stored, err := d.tokens(ctx, b.Episodes)
	if err != nil {
		return nil, busError{err}
	}
	// On one core, which leaves the others of a local run to the gateway.
	var all []backend.Sequence
	for i, e := range b.Episodes {
		if stored[i] == nil {
			d.run.Logger.Warn("an episode's tokens are lost, so it does not train", "step", b.Step, "attempt", e.Attempt)
			metrics[lostTokens]++
			continue
		}
		own, err := sequences(stored[i], e.Advantage, b.Step, staleness)
		if err != nil {
			return nil, backend.Errorf(backend.CodeInvalid, "batch %d, attempt %s: %v", b.Step, e.Attempt, err)
		}
		all, stored[i] = append(all, own...), nil
	}
	return all, nil
}

// sequences marks an episode's trainable tokens, after checking their lag once more.
func sequences(data []byte, advantage float64, step, staleness int) (out []backend.Sequence, _ error) {
	var tokens messages.Tokens
	if err := messages.Unmarshal(data, &tokens); err != nil {
		return nil, err
	}
	for _, s := range tokens.Sequences {
		if err := s.Check(); err != nil {
			return nil, err
		}
		trainable := slices.DeleteFunc(s.Generations, func(g messages.Generation) bool { return !g.Trainable || len(g.Logprobs) == 0 })
		if len(trainable) == 0 {
			continue
		}
		// What follows the last trained token costs time and teaches nothing. It stays only
		// where it may hold the tokens of a picture.
		if len(s.Images) == 0 {
			s.IDs = s.IDs[:trainable[len(trainable)-1].End()]
		}
		marked := backend.NewSequence(s.IDs)
		marked.Images = s.Images
		for _, g := range trainable {
			mask := backend.Trained
			if lag := step - g.Version; lag < 0 || lag > staleness {
				return nil, fmt.Errorf("tokens of version %d are outside the staleness limit of %d", g.Version, staleness)
			} else if lag == 0 {
				mask = backend.Fresh
			}
			marked.Train(g.Start, g.Logprobs, advantage, mask)
		}
		out = append(out, marked)
	}
	return out, nil
}
