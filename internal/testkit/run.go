package testkit

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rollmill/rollmill/internal/rundir"
)

// Project writes files, by path, into a new folder and returns it. Those that start with "#!" are executable.
func Project(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		path, mode := filepath.Join(dir, name), fs.FileMode(0o644)
		if strings.HasPrefix(content, "#!") {
			mode = 0o755
		}
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(content), mode); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// Example returns a temporary copy of a built-in example, made by `rollmill init`.
func Example(t testing.TB, name string) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), name)
	Rollmill(t, "init", dir, "--from", name).Expect(t, 0)
	return dir
}

// Run is a run directory, and the command that wrote it.
type Run struct {
	Result
	Dir rundir.Dir
	t   testing.TB
}

// OpenRun reads the run in dir.
func OpenRun(t testing.TB, dir string) Run { return Run{Dir: rundir.Dir(dir), t: t} }

// Train runs a config, with overrides of the form KEY=VALUE, and fails the test unless the run ends done.
func Train(t testing.TB, config string, sets ...string) Run {
	t.Helper()
	return Command{}.Train(t, config, sets...)
}

// Train is the package's Train with the command's folder, environment and timeout.
func (c Command) Train(t testing.TB, config string, sets ...string) Run {
	t.Helper()
	process, run := c.StartRun(t, config, sets...)
	run.Result = process.Wait().Expect(t, 0)
	return run
}

// StartRun starts `rollmill run` with a temporary run directory.
func (c Command) StartRun(t testing.TB, config string, sets ...string) (*Process, Run) {
	t.Helper()
	run := OpenRun(t, filepath.Join(t.TempDir(), "run"))
	return c.Start(t, append([]string{"run", config, "--run-dir", string(run.Dir)}, Sets(sets...)...)...), run
}

// Sets turns overrides into --set flags.
func Sets(sets ...string) []string {
	var args []string
	for _, set := range sets {
		args = append(args, "--set", set)
	}
	return args
}

// Info reads run.json.
func (r Run) Info() rundir.Info {
	r.t.Helper()
	return Must(r.Dir.Info())(r.t)
}

// Steps reads steps.jsonl.
func (r Run) Steps() []rundir.Step {
	r.t.Helper()
	return Must(r.Dir.Steps())(r.t)
}

// Rollouts reads rollouts.jsonl.
func (r Run) Rollouts() []rundir.Rollout {
	r.t.Helper()
	return Must(r.Dir.Rollouts())(r.t)
}

// Evals reads evals.jsonl, and sorts it by step. The file has evals in the order in which they happened to finish.
func (r Run) Evals() []rundir.Eval {
	r.t.Helper()
	evals := Must(r.Dir.Evals())(r.t)
	slices.SortStableFunc(evals, func(a, b rundir.Eval) int { return a.Step - b.Step })
	return evals
}

// Episodes reads every episode with its transcript.
func (r Run) Episodes() []rundir.Episode {
	r.t.Helper()
	archive := Must(r.Dir.Archive())(r.t)
	defer archive.Close()
	episodes := make([]rundir.Episode, archive.Len())
	for i := range episodes {
		episodes[i] = *Must(archive.Episode(i))(r.t)
	}
	return episodes
}

// Mean averages a metric over the steps that have it, and fails the test if none does.
func Mean(t testing.TB, steps []rundir.Step, metric string) float64 {
	t.Helper()
	sum, count := 0.0, 0.0
	for _, step := range steps {
		if value, ok := step[metric]; ok {
			sum, count = sum+value, count+1
		}
	}
	if count == 0 {
		t.Fatalf("none of %d steps has %s", len(steps), metric)
	}
	return sum / count
}
