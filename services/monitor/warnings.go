package monitor

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/internal/runstate"
)

// warnings holds what is wrong now, by topic. The user is told when a topic begins, not at each repeat.
type warnings struct {
	logger *slog.Logger
	notify func(string)

	mu     sync.Mutex
	active map[string]string
}

// set replaces a topic's warning. An empty text withdraws it.
func (w *warnings) set(topic, text string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if text == "" {
		delete(w.active, topic)
		return
	}
	if w.active == nil {
		w.active = map[string]string{}
	}
	_, known := w.active[topic]
	if w.active[topic] = text; known {
		return
	}
	if w.logger.Warn(text); w.notify != nil {
		w.notify(text)
	}
}

func (w *warnings) all() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Sorted(maps.Values(w.active))
}

const (
	// defaultMismatch is above what bfloat16 kernels explain, and below what a wrong temperature or adapter gives.
	defaultMismatch = 0.05
	// lengthBias is the ratio under which long episodes are plainly being left out, once biasSteps have shown it.
	lengthBias = 0.9
	biasSteps  = 10
)

// review warns of what a step's metrics show. A warning stays until its metric is well clear of the limit, so that
// a value near it does not warn at every other step.
func (r *recorder) review(row rundir.Step) {
	limit := cmp.Or(r.run.Config.Backend.MaxMismatch, defaultMismatch)
	if mismatch, measured := row["mismatch/abs_logprob_diff"]; mismatch > limit {
		r.warnings.set("mismatch", fmt.Sprintf("step %.0f: sampler and trainer log-probabilities differ by %.3g on average with the same weights "+
			"(the limit is %g), which biases every update; check that the sampler returns them after temperature "+
			"(vLLM: --logprobs-mode processed_logprobs) and uses the trainer's dtype", row["step"], mismatch, limit))
	} else if measured && mismatch < limit/2 {
		r.warnings.set("mismatch", "")
	}
	if ratio, measured := row["length/trained_over_started"]; measured && ratio < lengthBias && row["step"] >= biasSteps {
		r.warnings.set("length", fmt.Sprintf("trained episodes are %.0f%% as long as started ones, so training leans towards short episodes; "+
			"see discard/ in steps.jsonl, and raise training.patience or training.max_steps_off_policy", 100*ratio))
	} else if ratio > (1+lengthBias)/2 {
		r.warnings.set("length", "")
	}
}

// reviewSize warns of a short batch before the last, which the batcher makes only when a whole one would not fit in a step.
func (r *recorder) reviewSize(e runstate.StepTaken) {
	if groups, size := len(e.Groups), r.state.Settings.BatchGroups; groups == size {
		r.warnings.set("size", "")
	} else if groups > 0 && groups < size && !e.Batch.Last {
		r.warnings.set("size", fmt.Sprintf("step %d trained %d of %d groups, since one step cannot carry more tokens; the others wait, "+
			"and may go stale: lower training.groups_per_step", e.Step.Step, groups, size))
	}
}
