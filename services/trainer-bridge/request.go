package bridge

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/bus"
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

// fetchers is how many episodes' tokens are read at once.
const fetchers = 16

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
	each, lost := make([][]backend.Sequence, len(b.Episodes)), make([]bool, len(b.Episodes))
	fetches, ctx := errgroup.WithContext(ctx)
	for first := range min(fetchers, len(b.Episodes)) {
		fetches.Go(func() error {
			for i := first; i < len(b.Episodes); i += fetchers {
				e := b.Episodes[i]
				data, err := d.tokens(ctx, e.Tokens)
				if lost[i] = errors.Is(err, bus.ErrNotFound); lost[i] {
					d.run.Logger.Warn("an episode's tokens are lost, so it does not train", "step", b.Step, "attempt", e.Attempt)
				} else if err != nil {
					return busError{err}
				} else if each[i], err = sequences(data, e.Advantage, b.Step, staleness); err != nil {
					return backend.Errorf(backend.CodeInvalid, "batch %d, attempt %s: %v", b.Step, e.Attempt, err)
				}
			}
			return nil
		})
	}
	err := fetches.Wait()
	for _, gone := range lost {
		if gone {
			metrics[lostTokens]++
		}
	}
	return slices.Concat(each...), err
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
