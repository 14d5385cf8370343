package rollmill_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/rollmill/rollmill/internal/app"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/testkit"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/pkg/rollmill"
)

type task struct {
	Prompt string `json:"prompt"`
	Answer string `json:"answer"`
}

func Example() {
	project, err := rollmill.Load("train.toml",
		rollmill.Tasks([]task{{"What is 3 + 4?", "7"}, {"What is 2 + 2?", "4"}}),
		rollmill.Set("training.max_steps", 20))
	if err != nil {
		log.Fatal(err)
	}
	project.Out = os.Stdout
	run, err := project.Train(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("the adapter is in", run.Adapter)
}

// load returns a project whose config names no tasks, so that only the rows from memory can train.
func load(t *testing.T, options ...rollmill.Option) (*rollmill.Project, error) {
	t.Setenv("ROLLMILL_CACHE_DIR", t.TempDir())
	dir := testkit.Project(t, map[string]string{"train.toml": "[model]\nbase_model = \"sim\"\n[[graders]]\nkind = \"exact\"\n"})
	return rollmill.Load(dir, append([]rollmill.Option{
		rollmill.Tasks([]task{{"Say 1.", "1"}, {"Say 2.", "2"}}),
		rollmill.Set("backend.sim.replies", []string{"1", "2", "3"}),
		rollmill.Set("training.groups_per_step", 2),
		rollmill.Set("training.max_steps", 3),
		rollmill.Set("training.learning_rate", 1e-9),
		rollmill.Set("output.output_dir", t.TempDir()),
	}, options...)...)
}

func TestCheckAndTrainOnRowsFromMemory(t *testing.T) {
	project := testkit.Must(load(t, rollmill.EvalTasks("val", []map[string]any{{"prompt": "Say 3.", "answer": 3}})))(t)
	var report strings.Builder
	project.Out = &report
	if err := project.Check(t.Context()); err != nil || !strings.Contains(report.String(), "tasks train 2, val 1") {
		t.Fatalf("Check: %v\n%s", err, &report)
	}
	seen := 0
	project.OnStep = func(map[string]float64) { seen++ }
	run := testkit.Must(project.Train(t.Context()))(t)
	if run.Status != "done" || len(run.Steps) != 3 || seen != 3 || len(run.Evals) != 2 || max(run.Evals[0].Step, run.Evals[1].Step) != 3 {
		t.Errorf("got %+v after %d calls of OnStep", run, seen)
	}
	testkit.Must(os.Stat(run.Adapter))(t)
}

func TestEndingTheContextStopsTheRun(t *testing.T) {
	project := testkit.Must(load(t, rollmill.Set("training.max_steps", 1_000_000)))(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	project.OnStep = func(map[string]float64) { cancel() }
	if run, err := project.Train(ctx); !errors.Is(err, context.Canceled) || run.Status != "stopped" {
		t.Errorf("got %+v, %v", run, err)
	}
}

func TestBadOptionsAreBadInput(t *testing.T) {
	for want, option := range map[string]rollmill.Option{
		"did you mean max_steps": rollmill.Set("training.max_step", 1),
		"cannot be set":          rollmill.Set("training.seed", func() {}),
		"row 1 is":               rollmill.Tasks([]string{"What is 3 + 4?"}),
	} {
		if _, err := load(t, option); !rollmill.IsBadInput(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want bad input with %q", err, want)
		}
	}
}

func TestLaunchTakesRowsFromMemoryToAFleet(t *testing.T) {
	broker := testkit.Must(bus.StartBroker(bus.BrokerOptions{Dir: t.TempDir()}))(t)
	defer broker.Close()
	t.Setenv("NATS_TOKEN", broker.Token())
	project := testkit.Must(load(t, rollmill.Set("backend.checkpoint_dir", t.TempDir())))(t)
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	var fleet sync.WaitGroup
	defer fleet.Wait()
	defer cancel()
	options := app.ServeOptions{Process: app.Process{Logger: slog.New(slog.DiscardHandler)}, NATS: broker.URL(), OutputDir: t.TempDir(), Dashboard: "off"}
	for _, name := range app.Services() {
		fleet.Go(func() {
			if err := app.Serve(ctx, name, options); err != nil {
				t.Error(err)
			}
		})
	}
	id := testkit.Must(project.Launch(ctx, broker.URL()))(t)
	run := testkit.Must(app.Attach(ctx, id, broker.URL()))(t)
	defer run.Close()
	if end := bustest.Await[*messages.End](t, run.Log, 1)[0]; end.Status != messages.StatusDone {
		t.Errorf("the run ended as %+v", end)
	}
}
