//go:build bench

package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/proc"
	"github.com/rollmill/rollmill/internal/pyenv"
	"github.com/rollmill/rollmill/internal/testkit"
)

// python starts an interpreter in an environment of its own that has the requirements.
func python(t *testing.T, requirements string, args ...any) (pid int) {
	command := exec.Command(testkit.Must(pyenv.Light(t.Context(), nil, strings.Fields(requirements)...))(t).Python)
	for _, arg := range args {
		command.Args = append(command.Args, fmt.Sprint(arg))
	}
	command.Dir = t.TempDir()
	command.Env = append(os.Environ(), "HF_HUB_DISABLE_TELEMETRY=1", "WANDB_MODE=disabled", "WANDB_ERROR_REPORTING=false", "DO_NOT_TRACK=1", "PRIME_API_KEY=none")
	pid, output := start(t, command)
	go func() { _, _ = io.Copy(io.Discard, output) }()
	return pid
}

func script(t *testing.T, name string) string { return testkit.Root(t) + "/bench/peers/" + name }

var httpClient = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1024}}

type object = map[string]any

// call sends JSON, and returns the body of a successful reply.
func call(method, url string, in any) ([]byte, error) {
	request := must(http.NewRequest(method, url, bytes.NewReader(must(json.Marshal(in)))))
	request.Header.Set("Content-Type", "application/json")
	response, err := httpClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode/100 != 2 {
		return nil, fmt.Errorf("%s %s: %s: %.300s", method, url, response.Status, body)
	}
	return body, err
}

// first makes the first call to a server, once it listens.
func first(t *testing.T, url string, in any) {
	for began := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		if _, err := call(http.MethodPost, url, in); err == nil {
			return
		} else if time.Since(began) > testkit.Patience {
			t.Fatal(err)
		}
	}
}

// drive repeats what a peer's agents or its trainer would do, until the test ends. Its CPU is not counted.
func drive(t *testing.T, step func(n int) error) {
	go func() {
		for n := 0; t.Context().Err() == nil; n++ {
			if err := step(n); err != nil && t.Context().Err() == nil {
				t.Error(err)
				return
			}
		}
	}()
}

// verifiers is 0.3.1, the last release that can play an episode without starting a process for it.
func verifiers(t *testing.T, w workload) cost {
	return w.measure(t, 1000, 3000, python(t, "verifiers==0.3.1 uvloop", script(t, "run_verifiers.py"), w.URL, w.Tokens, w.InFlight))
}

// recentPython finds an interpreter of version 3.12 or later, or skips.
func recentPython(t *testing.T) string {
	for _, name := range []string{os.Getenv(pyenv.PythonVar), "python3", "python3.12", "python3.13"} {
		if path, err := exec.LookPath(name); err == nil && exec.Command(path, "-c", "import sys; sys.exit(sys.version_info < (3, 12))").Run() == nil {
			return path
		}
	}
	t.Skip("it needs Python 3.12 on the PATH")
	return ""
}

// agentLightning counts its server alone, the proxy and the store, and not the process that it starts for each agent.
func agentLightning(t *testing.T, w workload) cost {
	port := testkit.Must(proc.FreePorts(1))(t)[0]
	t.Setenv(pyenv.PythonVar, recentPython(t))
	pid := python(t, "agentlightning==1.0.2 uvloop httptools", "-m", "agentlightning.server", "host=127.0.0.1", fmt.Sprint("port=", port), "default_proxy.model_name=sim")
	server := fmt.Sprint("http://127.0.0.1:", port)
	first(t, server+"/api/models", []object{{"model": "sim", "endpoint": w.URL + "/v1"}})
	// Its client pool is cheapest with few calls at once, so it gets a sixteenth of the others' load.
	for agent := range w.InFlight / 16 {
		drive(t, func(n int) error {
			id, prompt := fmt.Sprint(agent, "-", n), strings.Repeat("0", promptTokens-19)
			rollout := "/api/rollouts/" + id
			for _, c := range []struct {
				method, path string
				body         any
			}{
				{http.MethodPost, "/api/rollouts", []object{{"rollout_id": id, "input": prompt}}},
				{http.MethodPatch, rollout, object{"status": object{"state": "running"}}},
				{http.MethodPost, "/proxy/rollout/" + id + "/attempt/0/mode/train/openai/v1/completions", object{"prompt": prompt, "max_tokens": w.Tokens}},
				{http.MethodPost, rollout + "/attempt/0/events", object{"event_type": "reward", "data": object{"value": 1}}},
				{http.MethodPatch, rollout, object{"status": object{"state": "succeeded"}}},
				{http.MethodGet, rollout + "/events?format=triplet", nil},
				{http.MethodDelete, rollout, nil},
			} {
				if _, err := call(c.method, server+c.path, c.body); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return w.measure(t, 200, 1000, pid)
}

func atropos(t *testing.T, w workload) cost {
	const requirements = "atroposlib==0.4.0 uvloop httptools"
	port := testkit.Must(proc.FreePorts(1))(t)[0]
	api := python(t, requirements, "-m", "uvicorn", "atroposlib.api.server:app", "--host", "127.0.0.1", "--port", port, "--log-level", "warning")
	server := fmt.Sprint("http://127.0.0.1:", port)
	first(t, server+"/register", object{
		"wandb_group": "", "wandb_project": "", "batch_size": 64, "max_token_len": 2 * w.Tokens, "checkpoint_dir": w.Dir,
		"save_checkpoint_interval": -1, "starting_step": 0, "num_steps": 1 << 30,
	})
	drive(t, func(int) error {
		batch, err := call(http.MethodGet, server+"/batch", nil)
		if len(batch) < 100 {
			_ = bus.Sleep(t.Context(), 200*time.Millisecond)
		}
		return err
	})
	return w.measure(t, 1000, 2000, api, python(t, requirements, script(t, "run_atropos.py"), w.URL, w.Tokens, w.InFlight, server))
}

func TestShortEpisodes(t *testing.T) {
	ours := subject(t, "rollmill", short, pipeline(1000, 64000))
	for _, other := range []struct {
		name    string
		measure func(*testing.T, workload) cost
	}{{"floor", floor(64000)}, {"verifiers", verifiers}, {"agentlightning", agentLightning}, {"atropos", atropos}} {
		if theirs := subject(t, other.name, short, other.measure); theirs.cpu > 0 {
			t.Logf("Rollmill takes %.2f times the CPU of %s", ratio(ours, theirs), other.name)
		}
	}
}
