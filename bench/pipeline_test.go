//go:build bench

package bench

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/testkit"
)

var (
	short = workload{Tokens: 768, InFlight: 256}
	long  = workload{Tokens: 32768 - promptTokens, InFlight: 256}
)

// rollmill starts `rollmill run`: the broker and every service, with the log and the run directory on disk.
func (w workload) rollmill(t *testing.T, tasks int, sets ...string) (*testkit.Process, testkit.Run) {
	process, run := testkit.Command{Timeout: time.Hour}.StartRun(t, project(t, tasks), append(w.sets(), sets...)...)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(process.Output())
		}
	})
	process.Until("the run has begun", func() bool { return diskMiB(run.Dir.Path("checkpoints")) > 0 })
	return process, run
}

// subject measures one system against a model of its own, and stops both before the next starts.
func subject(t *testing.T, name string, w workload, measure func(*testing.T, workload) cost) (c cost) {
	t.Run(name, func(t *testing.T) {
		c = measure(t, w.withModel(t))
		t.Log(c)
	})
	return c
}

func floor(episodes int) func(*testing.T, workload) cost {
	return func(t *testing.T, w workload) cost {
		pid, _ := startRole(t, "floor", w)
		return w.measure(t, episodes/4, episodes, pid)
	}
}

func pipeline(tasks, episodes int, sets ...string) func(*testing.T, workload) cost {
	return func(t *testing.T, w workload) cost {
		process, _ := w.rollmill(t, tasks, sets...)
		return w.measure(t, episodes/4, episodes, process.Pid())
	}
}

func ratio(a, b cost) float64 { return a.cpu.Seconds() / b.cpu.Seconds() }

func TestLongEpisodes(t *testing.T) {
	least, ours := subject(t, "floor", long, floor(1200)), subject(t, "rollmill", long, pipeline(1000, 1200))
	t.Logf("Rollmill takes %.2f times the floor", ratio(ours, least))
}

func TestTenTimesTheTasksOrTokens(t *testing.T) {
	base := subject(t, "base", short, pipeline(10000, 8000))
	tasks := subject(t, "tasks", short, pipeline(100000, 8000))
	tokens := subject(t, "tokens", workload{Tokens: 10*(promptTokens+short.Tokens) - promptTokens, InFlight: 256}, pipeline(10000, 2000))
	t.Logf("ten times the tasks cost %.2f times the CPU an episode, and ten times the tokens %.2f", ratio(tasks, base), ratio(tokens, base))
}

// inFlight keeps n samples at the model, with batches of about a twelfth of that, and measures over some episodes.
func inFlight(t *testing.T, n, episodes int, delay time.Duration, scheme string) cost {
	return subject(t, fmt.Sprint(n), workload{Tokens: short.Tokens, InFlight: n, Delay: delay}, func(t *testing.T, w workload) cost {
		w.URL = strings.Replace(w.URL, "http", scheme, 1)
		process, run := w.rollmill(t, 1000, fmt.Sprint("training.groups_per_step=", n/100), "training.max_steps_off_policy=32", "training.admission_steps_ahead=32",
			"broker.ack_wait_seconds=50") // The default at 100,000, so that an episode has as many heartbeats at any n.
		// No sample ends in the first half of its mean duration.
		time.Sleep(delay / 5)
		before := cpuOf(t, process.Pid())
		time.Sleep(delay / 5)
		idle := (cpuOf(t, process.Pid()) - before) * 5 / time.Duration(n)
		c := w.measure(t, episodes/4, episodes, process.Pid())
		t.Logf("waiting alone takes %v an episode; %d steps were taken, and %d MiB are in spools", idle, len(run.Steps()), spoolMiB(process.Pid()))
		return c
	})
}

// Five minutes an episode is 333 a second, which leaves 2 cores room for the model as well.
func TestAHundredThousandInFlight(t *testing.T) {
	many := inFlight(t, 100000, 100000, 5*time.Minute, "h2c")
	few := inFlight(t, 1000, 400, 5*time.Minute, "h2c")
	t.Logf("an episode costs %.2f times as much with 100,000 in flight as with 1,000", ratio(many, few))
}

// vLLM and SGLang speak HTTP/1.1, which takes a connection for each call.
func TestSixteenThousandConnections(t *testing.T) { inFlight(t, 16000, 16000, 40*time.Second, "http") }

// The run is killed at the first mark and at the last. Between them it is one process, so that a leak would add up.
func TestAMillionEpisodes(t *testing.T) {
	const first, last, window = 100_000, 1_000_000, 60_000
	w := short.withModel(t)
	process, run := w.rollmill(t, 1000, "output.trace=off", "output.trainer_checkpoint_every=0")
	for mark := first; mark <= last; mark += (last - first) / 3 {
		// Memory and the broker's files rise and fall with each trim, so each is the most over the latest episodes.
		var memory, files float64
		for answered, _ := w.await(t, mark-window); answered < mark; answered, _ = w.await(t, answered+500) {
			memory, files = max(memory, float64(memoryMiB(t, process.Pid(), "VmRSS:"))), max(files, diskMiB(run.Dir.Path("store")))
		}
		t.Logf("up to %d episodes: at most %.0f MiB of memory and %.0f MiB in the broker", mark, memory, files)
		if mark != first && mark != last {
			continue
		}
		process.Kill()
		killed := time.Now()
		answered, _ := w.count(t)
		process = testkit.Command{Timeout: time.Hour}.Start(t, "resume", string(run.Dir))
		// More than the steps ahead can hold, so the trainer has replayed its batches and is taking new ones.
		w.await(t, answered+2000)
		t.Logf("killed there, it had played 2,000 more after %.1f s", time.Since(killed).Seconds())
	}
}

func TestTheTrainerIsKeptBusy(t *testing.T) {
	w := workload{Tokens: short.Tokens, InFlight: 256, Step: time.Second}.withModel(t)
	process, run := w.rollmill(t, 1000, "training.max_steps=19")
	process.Wait().Expect(t, 0)
	var seconds []float64
	for _, step := range run.Steps()[2:] {
		seconds = append(seconds, step["time/step_seconds"])
	}
	period := median(seconds)
	t.Logf("a step of 1 s comes round every %.3f s: the trainer is idle %.1f%% of the time", period, 100*(period-1)/period)
}

func TestEightWorkers(t *testing.T) {
	workers := func(n int) cost {
		return subject(t, fmt.Sprint(n), workload{Tokens: short.Tokens, InFlight: 512, Delay: time.Second}, func(t *testing.T, w workload) cost {
			fleet := testkit.Command{Env: []string{"NATS_TOKEN=bench"}}
			url := fleet.Start(t, "serve", "broker", "--dir", w.Dir, "--listen", "127.0.0.1:0").Await(`nats://\S+`)[0]
			fleet.Env = append(fleet.Env, "NATS_URL="+url)
			for _, service := range []string{"scheduler", "batcher", "trainer-bridge", "grader", "monitor"} {
				fleet.Start(t, "serve", service)
			}
			var pids []int
			for range n {
				pids = append(pids, fleet.Start(t, "serve", "rollout", "--slots", "16").Pid())
			}
			sets := testkit.Sets(append(w.sets(), "backend.checkpoint_dir="+filepath.Join(w.Dir, "checkpoints"))...)
			fleet.Run(t, append([]string{"launch", project(t, 1000), "--yes", "--no-validate"}, sets...)...).Expect(t, 0)
			return w.measure(t, 48*n, 640*n, pids...)
		})
	}
	one, eight := workers(1), workers(8)
	t.Logf("8 workers of 16 slots play %.2f times as many episodes as 1", eight.perSecond/one.perSecond)
}
