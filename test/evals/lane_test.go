// Package evals tests evals, and the commands that use a run's results, through the real binary.
package evals

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/sim"
	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/internal/testkit"
)

const (
	heldOut = 12
	laneCap = 8
)

// project trains on 4 prompts. The simulation cannot generalise, so the eval set repeats them under other ids, with
// evalPrefix in front.
func project(t *testing.T, evalPrefix string) string {
	var train, val strings.Builder
	for i := range heldOut {
		const row = `{"id": "%s%d", "prompt": "%squestion %d", "answer": "%d"}` + "\n"
		answer := max(1, i%4)
		if fmt.Fprintf(&val, row, "v", i, evalPrefix, i%4, answer); i < 4 {
			fmt.Fprintf(&train, row, "t", i, "", i, answer)
		}
	}
	return testkit.Project(t, map[string]string{"train.jsonl": train.String(), "val.jsonl": val.String(), "train.toml": `
[model]
base_model = "sim"
[backend]
kind = "sim"
[runtime.files]
tasks = "train.jsonl"
[[graders]]
name = "correct"
[training]
mode = "sync"
group_size = 16
groups_per_step = 2
max_steps = 8
[eval]
every_steps = 4
[eval.sets.val]
samples_per_task = 4
[eval.sets.val.runtime.files]
tasks = "val.jsonl"
[output]
trainer_checkpoint_every = 4
[broker]
min_free_mb = 0
`})
}

var adapterVersion = regexp.MustCompile(`-v(\d+)-[^-]*$`)

// slowEvals answers no eval prompt until more than laneCap are waiting, which may happen only once training is over.
type slowEvals struct {
	backend.Backend
	lifted chan struct{}

	mu      sync.Mutex
	trained bool
	asked   int
	early   int // eval prompts that came before the last step ended
	seeds   map[int][]int64
}

func (s *slowEvals) Step(ctx context.Context, r backend.StepRequest) (backend.Stepped, error) {
	stepped, err := s.Backend.Step(ctx, r)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trained = s.trained || r.Step == 7
	return stepped, err
}

func (s *slowEvals) Sample(ctx context.Context, r backend.SampleRequest) (backend.Sample, error) {
	if prompt, _ := s.Decode(ctx, backend.DecodeRequest{IDs: r.Prompt}); !strings.Contains(prompt.Text, "held-out") {
		return s.Backend.Sample(ctx, r)
	}
	s.mu.Lock()
	if !s.trained {
		s.early++
	}
	if s.asked++; s.asked == laneCap+1 {
		close(s.lifted)
	}
	s.mu.Unlock()
	select {
	case <-s.lifted:
	case <-ctx.Done():
	}
	sample, err := s.Backend.Sample(ctx, r)
	if err == nil {
		version, _ := strconv.Atoi(adapterVersion.FindStringSubmatch(r.Policy.Adapter)[1])
		s.mu.Lock()
		defer s.mu.Unlock()
		s.seeds[version] = append(s.seeds[version], r.Seed)
	}
	return sample, err
}

func TestTrainingDoesNotWaitForAnEvalWhichKeepsItsVersionAndSeeds(t *testing.T) {
	model := &slowEvals{Backend: sim.New(sim.Options{}), lifted: make(chan struct{}), seeds: map[int][]int64{}}
	sets := append(testkit.ServeBackend(t, model), fmt.Sprint("eval.sets.val.max_concurrent_rollouts=", laneCap), "training.learning_rate=1e-9")
	run := testkit.Train(t, project(t, "held-out "), sets...)

	var versions []int
	for _, row := range run.Evals() {
		if versions = append(versions, row.Step); row.Set != "val" || row.Metrics["episodes/scored"] != 4*heldOut {
			t.Errorf("eval = %+v", row)
		}
	}
	if !slices.Equal(versions, []int{0, 4, 8}) {
		t.Errorf("evals at %v", versions)
	}
	for _, e := range run.Episodes() {
		if e.Lane == "val" && (*e.VersionMin != e.At || *e.VersionMax != e.At || e.Status != rundir.Scored) {
			t.Errorf("the eval of version %d has an episode %s at versions %d to %d", e.At, e.Status, *e.VersionMin, *e.VersionMax)
		}
	}
	model.mu.Lock()
	defer model.mu.Unlock()
	first := slices.Compact(slices.Sorted(slices.Values(model.seeds[0])))
	for _, version := range versions {
		if seeds := slices.Sorted(slices.Values(model.seeds[version])); len(seeds) != 4*heldOut || !slices.Equal(seeds, first) {
			t.Errorf("version %d sampled %d times, with other seeds than version 0", version, len(seeds))
		}
	}
	if model.early > laneCap {
		t.Errorf("%d eval episodes ran at once while training went on", model.early)
	}
}
