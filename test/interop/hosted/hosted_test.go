//go:build interop

package hosted

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/proc"
	"github.com/rollmill/rollmill/internal/pyenv"
	"github.com/rollmill/rollmill/internal/testkit"
)

const model = "HuggingFaceTB/SmolLM2-135M-Instruct"

func project(t *testing.T, kind, base string) string {
	return testkit.Project(t, map[string]string{
		"tasks.jsonl": `{"prompt": "Say a digit.", "answer": "7"}`,
		"train.toml": fmt.Sprintf(`model = {base_model = %q, lora_rank = 4}
backend = {kind = %q}
runtime = {files = {tasks = "tasks.jsonl"}}
graders = [{kind = "exact"}]
sampling = {max_generation_tokens = 3}
training = {mode = "sync", group_size = 16, groups_per_step = 2, max_steps = 6}
output = {trainer_checkpoint_every = 2}`, base, kind),
	})
}

// newPython finds an interpreter for the Loops SDK and SkyRL, which need 3.12.
func newPython(t *testing.T) string {
	home, _ := os.UserHomeDir()
	candidates, _ := filepath.Glob(home + "/.pyenv/versions/3.1[23].*/bin/python")
	for _, python := range append(candidates, "python3.13", "python3.12") {
		if exec.Command(python, "--version").Run() == nil {
			return python
		}
	}
	t.Fatal("this test needs Python 3.12 or 3.13; install one")
	return ""
}

// onLoops returns a command that reaches the stand-in.
func onLoops(t *testing.T, s *loopsServer) testkit.Command {
	return testkit.Command{Timeout: 20 * time.Minute, Env: []string{
		pyenv.PythonVar + "=" + newPython(t), "BASETEN_API_KEY=test-key", "LOOPS_BASE_URL=" + s.url, "WANDB_MODE=disabled", "OTEL_SDK_DISABLED=true",
	}}
}

func TestCheckAsksLoopsForTheModelAndStartsNothing(t *testing.T) {
	s := newLoopsServer(t, -1)
	onLoops(t, s).Run(t, "check", project(t, "loops", model)).Expect(t, 0, "may bill")
	onLoops(t, s).Run(t, "check", project(t, "loops", "openai-community/gpt2"), "--set", "model.chat_template=hermes").Expect(t, 2, "does not serve", model)
	if runs := s.snapshot(); len(runs) > 0 {
		t.Errorf("check started %+v", runs)
	}
}

func TestAServerlessLoopsRunNeverAppliesALostStepTwice(t *testing.T) {
	s := newLoopsServer(t, 3)
	run := onLoops(t, s).Train(t, project(t, "loops", model))
	run.Expect(t, 0, "MAY STILL BE BILLING", "rollmill deactivate")
	runs, steps := s.snapshot(), run.Steps()
	if len(runs) != 2 || runs[0].weights.steps != 4 || runs[1].weights.steps != 6 || len(steps) != 6 {
		t.Fatalf("want a second Loops run with exactly 6 steps in its weights; got %d steps and %+v", len(steps), runs)
	}
	for _, r := range runs {
		if r.created.Scope != "serverless" {
			t.Errorf("a run asked for the scope %q", r.created.Scope)
		}
	}
	if first, last, mismatch := steps[0]["reward/mean"], steps[5]["reward/mean"], testkit.Mean(t, steps, "mismatch/abs_logprob_diff"); last <= first || mismatch > 1e-6 {
		t.Errorf("the reward went from %v to %v, with a mismatch of %v", first, last, mismatch)
	}
	onLoops(t, s).Run(t, "deactivate", string(run.Dir)).Expect(t, 0, "Deactivated the Loops run id0, id1")
	if s.anyActive() {
		t.Error("a run is still active")
	}
}

func TestADedicatedLoopsRunIsDeactivatedAndResumes(t *testing.T) {
	s := newLoopsServer(t, -1)
	run := onLoops(t, s).Train(t, project(t, "loops", model),
		"compute.scope=dedicated", "compute.spot=true", "compute.trainer_replicas=2", "compute.keep_run=false", "training.max_steps=2")
	run.Expect(t, 0, "Deactivated the Loops run id0")
	onLoops(t, s).Run(t, "resume", string(run.Dir), "--set", "training.max_steps=3").Expect(t, 0)
	runs := s.snapshot()
	if created := runs[1].created; created.Scope != "deployment" || created.Availability != "spot" || created.Replicas != 2 || created.Reuse != "id0" {
		t.Errorf("the resumed run asked for %+v", created)
	}
	if runs[1].weights.steps != 3 || s.anyActive() {
		t.Errorf("got %+v", runs)
	}
}

// skyRL starts SkyRL's Tinker server on the CPU, and returns its address.
func skyRL(t *testing.T, base string) string {
	t.Setenv(pyenv.PythonVar, newPython(t))
	env := testkit.Must(pyenv.Light(t.Context(), nil, "skyrl[tinker,jax]==0.3.0", "jax==0.10.2", "flax==0.12.7", "psutil", "uv"))(t)
	port := testkit.Must(proc.FreePorts(1))(t)[0]
	address := "127.0.0.1:" + port
	dir, bin, output := t.TempDir(), filepath.Dir(env.Python), new(proc.Tail)
	// The server starts its engine with the `uv run` flags that it was started with.
	server := testkit.Must(proc.Start(t.Context(), proc.Command{
		Args: []string{
			filepath.Join(bin, "uv"), "run", "--no-project", "--offline", "-m", "skyrl.tinker.api", "--host", "127.0.0.1", "--port", port, "--base-model", base,
			"--checkpoints-base", dir, "--database-url", "sqlite:///" + dir + "/tinker.db", "--backend-config", `{"max_lora_adapters": 4, "max_lora_rank": 4, "sample_max_num_sequences": 1}`,
		},
		Env: append(os.Environ(), "VIRTUAL_ENV="+filepath.Dir(bin), "PATH="+bin+":"+os.Getenv("PATH"), "JAX_PLATFORMS=cpu"),
		Dir: dir, Stdout: output, Stderr: output,
	}))(t)
	t.Cleanup(func() {
		if server.Stop(time.Second); t.Failed() {
			t.Log(output)
		}
	})
	for deadline := time.After(10 * time.Minute); ; {
		select {
		case <-server.Done():
			t.Fatal("SkyRL ended")
		case <-deadline:
			t.Fatal("SkyRL did not start")
		case <-time.After(200 * time.Millisecond):
			if response, err := http.Get("http://" + address + "/api/v1/healthz"); err == nil {
				response.Body.Close()
				return "http://" + address
			}
		}
	}
}

func TestTinkerTrainsCheckpointsAndResumesOnSkyRL(t *testing.T) {
	// A small random model of a real architecture, since JAX compiles each shape anew.
	base := t.TempDir()
	testkit.Python(t, testkit.Root(t), "python/tests/server/tiny.py", "llama", base)
	command := testkit.Command{Timeout: 12 * time.Minute, Env: []string{"TINKER_API_KEY=tml-test", "TINKER_TELEMETRY=0", "TINKER_BASE_URL=" + skyRL(t, base)}}
	// SkyRL answers in JSON, which later SDKs no longer read.
	run := command.Train(t, project(t, "tinker", base), "training.max_steps=3", "training.group_size=8", "training.groups_per_step=1",
		"training.learning_rate=0.02", "graders.0.kind=regex", "graders.0.pattern=^ ?[a-m]", "backend.sdk_version=0.24.0")
	command.Run(t, "resume", string(run.Dir), "--set", "training.max_steps=5").Expect(t, 0)
	pointer := testkit.Must(os.ReadFile(run.Dir.Path("checkpoints/step-000005/hosted.json")))(t)
	steps := run.Steps()
	if len(steps) != 5 || !strings.Contains(string(pointer), `"state": "tinker://`) {
		t.Fatalf("got %d steps, and the checkpoint %s", len(steps), pointer)
	}
	// Step 3 is sampled from the first process's weights and trained by the restored ones.
	for _, step := range steps {
		t.Logf("step %v: reward %.2f, mismatch %.2g", step["step"], step["reward/mean"], step["mismatch/abs_logprob_diff"])
		if mismatch, ok := step["mismatch/abs_logprob_diff"]; !ok || mismatch > 0.02 {
			t.Errorf("sampler and trainer differ at step %v", step["step"])
		}
	}
}
