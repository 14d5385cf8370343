//go:build bench

package bench

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io/fs"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/testkit"
)

const (
	promptTokens = 256
	roleVariable = "ROLLMILL_BENCH_ROLE"
)

// workload is what the model answers with, and how many episodes a subject keeps in flight.
type workload struct {
	Tokens, InFlight int
	// Delay is a sample's mean duration, and Step a step's.
	Delay, Step time.Duration
	// URL is the model's address, and Dir a folder for the floor's broker.
	URL, Dir string
}

// TestMain lets the test's own binary be the model and the floor, each as a process whose CPU is counted apart.
func TestMain(m *testing.M) {
	role, spec, _ := strings.Cut(os.Getenv(roleVariable), " ")
	if role == "" {
		os.Exit(m.Run())
	}
	var w workload
	if err := json.Unmarshal([]byte(spec), &w); err != nil {
		log.Fatal(err)
	}
	log.Fatal(map[string]func(workload) error{"model": serveModel, "floor": runFloor, "proxy": runProxy}[role](w))
}

func start(t *testing.T, command *exec.Cmd) (pid int, output *bufio.Reader) {
	command.Stderr = os.Stderr
	testkit.Must(command.StdinPipe())(t)
	output = bufio.NewReader(testkit.Must(command.StdoutPipe())(t))
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	return command.Process.Pid, output
}

func startRole(t *testing.T, role string, w workload) (pid int, output *bufio.Reader) {
	command := exec.Command(os.Args[0])
	command.Env = append(os.Environ(), roleVariable+"="+role+" "+string(testkit.Must(json.Marshal(w))(t)))
	return start(t, command)
}

// withModel starts the model, and returns the workload with its address.
func (w workload) withModel(t *testing.T) workload {
	_, output := startRole(t, "model", w)
	w.URL, w.Dir = "http://"+strings.TrimSpace(testkit.Must(output.ReadString('\n'))(t)), t.TempDir()
	return w
}

func project(t *testing.T, tasks int) string {
	var rows strings.Builder
	for i := range tasks {
		// The sim backend's template has a token for each byte, and 19 of its own.
		fmt.Fprintf(&rows, `{"prompt": "%0*d", "answer": "yes"}`+"\n", promptTokens-19, i)
	}
	return testkit.Project(t, map[string]string{"tasks.jsonl": rows.String(), "train.toml": `
[model]
base_model = "sim"
[backend]
kind = "http"
url = "http://127.0.0.1:1"
[runtime.files]
tasks = "tasks.jsonl"
[[graders]]
name = "correct"
kind = "contains"
[training]
max_steps = 100000000
[output]
console = "off"
`})
}

func (w workload) sets() []string {
	return []string{
		"backend.url=" + w.URL, fmt.Sprint("sampling.max_generation_tokens=", w.Tokens), fmt.Sprint("rollout.max_concurrent_rollouts=", w.InFlight),
		// Enough steps ahead that the limit on concurrency is the one that binds.
		"training.admission_steps_ahead=8",
	}
}

// count returns the samples that the model has answered, and those in flight.
func (w workload) count(t *testing.T) (answered, flying int) {
	response := testkit.Must(http.Get(strings.Replace(w.URL, "h2c:", "http:", 1) + "/count"))(t)
	defer response.Body.Close()
	testkit.Must(fmt.Fscan(response.Body, &answered, &flying))(t)
	return answered, flying
}

// await waits until the model has answered so many samples, and returns how many it has and those in flight at each look.
func (w workload) await(t *testing.T, samples int) (answered int, flights []float64) {
	for moved := time.Now(); answered < samples; time.Sleep(50 * time.Millisecond) {
		now, flying := w.count(t)
		if flights = append(flights, float64(flying)); now > answered {
			answered, moved = now, time.Now()
		} else if time.Since(moved) > testkit.Patience+w.Delay {
			t.Fatalf("nothing has moved since sample %d", answered)
		}
	}
	return answered, flights
}

// cost is what a subject used for each episode, once it was warm.
type cost struct {
	cpu       time.Duration
	perSecond float64
	peakMiB   int
	// flights are the numbers of samples that the model held, where it delays them.
	flights []float64
}

func (c cost) String() string {
	text := fmt.Sprintf("%.3f ms of CPU an episode, %.0f episodes a second, at most %d MiB", c.cpu.Seconds()*1000, c.perSecond, c.peakMiB)
	if len(c.flights) > 0 {
		text += fmt.Sprintf("; in flight: median %.0f, at most %.0f", median(c.flights), slices.Max(c.flights))
	}
	return text
}

// measure counts the CPU of processes over some episodes, after a warm-up.
func (w workload) measure(t *testing.T, warmUp, episodes int, pids ...int) (c cost) {
	from, _ := w.await(t, warmUp)
	began, before := time.Now(), cpuOf(t, pids...)
	to, flights := w.await(t, from+episodes)
	c = cost{cpu: (cpuOf(t, pids...) - before) / time.Duration(to-from), perSecond: float64(to-from) / time.Since(began).Seconds()}
	if w.Delay > 0 {
		c.flights = flights
	}
	for _, pid := range pids {
		c.peakMiB += memoryMiB(t, pid, "VmHWM:")
	}
	return c
}

func cpuOf(t *testing.T, pids ...int) (cpu time.Duration) {
	for _, pid := range pids {
		stat := string(testkit.Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)))(t))
		for _, ticks := range strings.Fields(stat[strings.LastIndex(stat, ")"):])[12:14] { // User and system time.
			cpu += time.Duration(testkit.Must(strconv.Atoi(ticks))(t)) * 10 * time.Millisecond
		}
	}
	return cpu
}

// spoolMiB is the size of the process's temporary files of episodes, which have no names.
func spoolMiB(pid int) (mib int64) {
	open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, path := range open {
		target, _ := os.Readlink(path)
		if info, err := os.Stat(path); err == nil && strings.Contains(target, "rollmill-spool-") {
			mib += info.Size() >> 20
		}
	}
	return mib
}

func memoryMiB(t *testing.T, pid int, field string) (kib int) {
	_, rest, _ := strings.Cut(string(testkit.Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))(t)), field)
	testkit.Must(fmt.Sscan(rest, &kib))(t)
	return kib >> 10
}

func diskMiB(dir string) (mib float64) {
	// A file that is trimmed away meanwhile counts for nothing.
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		if info, err := os.Stat(path); err == nil {
			mib += float64(info.Size()) / (1 << 20)
		}
		return nil
	})
	return mib
}
