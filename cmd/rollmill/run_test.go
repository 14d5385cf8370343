package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/cookiejar"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/sim"
	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/internal/testkit"
)

// breakable is a backend whose sampler fails from the second version on, until it is mended.
type breakable struct {
	backend.Backend
	trained, mended atomic.Bool
}

func (b *breakable) Step(ctx context.Context, r backend.StepRequest) (backend.Stepped, error) {
	b.trained.Store(true)
	return b.Backend.Step(ctx, r)
}

func (b *breakable) Sample(ctx context.Context, r backend.SampleRequest) (backend.Sample, error) {
	if b.trained.Load() && !b.mended.Load() {
		return backend.Sample{}, backend.Errorf(backend.CodeInternal, "the sampler has crashed")
	}
	return b.Backend.Sample(ctx, r)
}

func TestACrashedSamplerFailsTheRunWhichResumesOnceItIsMended(t *testing.T) {
	t.Parallel()
	model, project := &breakable{Backend: sim.New(sim.Options{Replies: []string{"1", "2"}})}, smallProject(t, nil)
	process, run := project.StartRun(t, ".", append(testkit.ServeBackend(t, model), "training.mode=sync", "rollout.max_consecutive_rollout_failures=4")...)
	process.Wait().Expect(t, 1, "the run failed", "the sampler has crashed", "rollmill resume")
	wantEnd(t, run, rundir.Failed, "failures")
	wantSteps(t, run, 1)

	model.mended.Store(true)
	project.Run(t, "resume", string(run.Dir)).Expect(t, 0)
	wantEnd(t, run, rundir.Done, "max_steps")
	wantSteps(t, run, 3)
}

func TestARunInWhichEveryGroupHasEqualRewardsFailsAndShowsReplies(t *testing.T) {
	t.Parallel()
	process, run := smallProject(t, nil).StartRun(t, ".", `backend.sim.replies=["no idea\u001b[2J"]`)
	if result := process.Wait().Expect(t, 1, "gave nothing to train on", "no idea"); strings.Contains(result.Output, "\x1b") {
		t.Errorf("the model's escape reached the terminal: %q", result.Output)
	}
	wantEnd(t, run, rundir.Failed, "unusable_groups")
	wantSteps(t, run, 0)
}

func TestSeventyPercentEqualGroupsDoNotStopARun(t *testing.T) {
	t.Parallel()
	var tasks strings.Builder
	for i, answer := range "1219999999" {
		fmt.Fprintf(&tasks, `{"prompt": "Task %d.", "answer": "%c"}`+"\n", i, answer)
	}
	run := smallProject(t, map[string]string{"tasks.jsonl": tasks.String()}).Train(t, ".", "training.max_steps=20")
	wantSteps(t, run, 20)
	flat := 0
	for _, row := range run.Rollouts() {
		if row.Status == "no_variance" {
			flat++
		}
	}
	if flat <= 64*4 {
		t.Errorf("only %d episodes were in equal groups, fewer than would stop a run if they came in a row", flat)
	}
}

func TestARunThatHasLearntEverythingEndsDoneAsSaturated(t *testing.T) {
	t.Parallel()
	run := smallProject(t, nil).Train(t, ".", "training.max_steps=1000", "training.learning_rate=2e-4", `backend.sim.replies=["1", "2", "3"]`)
	run.Expect(t, 0, "nothing left to teach")
	wantEnd(t, run, rundir.Done, "saturated")
}

func TestTheDashboardAnswersAtThePrintedAddress(t *testing.T) {
	t.Parallel()
	process, _ := smallProject(t, nil).StartRun(t, ".", endless...)
	jar := testkit.Must(cookiejar.New(nil))(t)
	reply := testkit.Must((&http.Client{Jar: jar}).Get(process.Await(`dashboard (http://127\.0\.0\.1:\S+)\n`)[1]))(t)
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		t.Errorf("the dashboard answers %s", reply.Status)
	}
}

func TestChatAndInitFromUseTheWeightsThatARunLearnt(t *testing.T) {
	t.Parallel()
	project := smallProject(t, map[string]string{"tasks.jsonl": `{"prompt": "Say it.", "answer": "7"}`})
	digits := `backend.sim.replies=[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]`
	// Only in sync mode does the seed fix the weights. They answer 7 with a chance of 0.95, and chat draws unseeded.
	first := project.Train(t, ".", digits, "training.mode=sync", "training.group_size=16", "training.max_steps=6", "training.learning_rate=2e-4",
		"output.trainer_checkpoint_every=1")
	dir, last := string(first.Dir), testkit.Must(first.Dir.Version("latest"))(t)

	const turns = 40
	chat := project
	chat.Stdin = strings.Repeat("Say it.\n/new\n", turns)
	sevens := func(args ...string) int {
		return strings.Count(chat.Run(t, append([]string{"chat", dir}, args...)...).Expect(t, 0).Stdout, "7\n")
	}
	if trained, base := sevens(), sevens("--step", "base"); trained < turns*2/3 || base > turns/2 {
		t.Errorf("of %d replies, %d were right after training and %d before", turns, trained, base)
	}
	chat.Run(t, "chat", dir, "--step", "99").Expect(t, 2, "no checkpoint", "choose from base, ")

	for from, want := range map[string]string{dir: last.Path, last.Path: last.Path, dir + "@1": testkit.Must(first.Dir.Version("1"))(t).Path} {
		process, next := project.StartRun(t, ".", digits, "training.init_from="+from, "training.max_steps=1",
			"eval.sets.val.runtime.files.tasks=tasks.jsonl", "eval.sets.val.samples_per_task=32", "training.max_consecutive_unusable_groups=100000", "sampling.temperature=10",
			"eval.sets.val.sampling.temperature=1")
		process.Wait().Expect(t, 0)
		if resolved := string(testkit.Must(os.ReadFile(next.Dir.Path(rundir.ConfigFile)))(t)); !strings.Contains(resolved, `init_from = "`+want+`"`) {
			t.Errorf("init_from = %s was not resolved to %s", from, want)
		}
		if reward := next.Evals()[0].Metrics["reward/mean"]; want == last.Path && reward < 0.6 {
			t.Errorf("a run from %s starts at a reward of %v", from, reward)
		}
	}
	project.Run(t, "run", ".", "--training.init_from", dir+"@99").Expect(t, 2, "no checkpoint")
	project.Run(t, "run", ".", "--training.init_from", dir, "--model.base_model", "other", "--backend.kind", "sim").Expect(t, 2, "trained sim, and model.base_model is other")
}

func TestChatTalksToARunThatIsGoingOn(t *testing.T) {
	t.Parallel()
	project := smallProject(t, nil)
	process, run := project.StartRun(t, ".", append(endless, "output.trainer_checkpoint_every=1")...)
	process.Await(`step +2 `)
	project.Stdin = "Say one.\r\nAgain."
	if replies := project.Run(t, "chat", string(run.Dir), "--step", "1").Expect(t, 0).Stdout; strings.Trim(replies, "12\n") != "" || len(replies) != 4 {
		t.Errorf("the two replies were %q", replies)
	}
}

func TestInitGivesAProjectThatChecks(t *testing.T) {
	t.Parallel()
	command := testkit.Command{Dir: t.TempDir()}
	command.Run(t, "init", "my task", "--from", "examples/simulated").Expect(t, 0, "rollmill check 'my task'")
	command.Run(t, "check", "my task").Expect(t, 0, filepath.Join("my task", "train.toml"), "\nok\n")
	command.Run(t, "init", "--list").Expect(t, 0, "simulated\n")
}
