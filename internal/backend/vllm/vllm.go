// Package vllm starts a vLLM replica on each of a run's sampling devices, and starts one again when
// it dies. No replica outlives this process.
package vllm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollmill/rollmill/internal/backend/remote"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/input"
	"github.com/rollmill/rollmill/internal/proc"
)

const (
	// maxDeaths in a row, each within steadyAfter of its start, end the supervision.
	maxDeaths   = 5
	steadyAfter = 10 * time.Minute
	stopGrace   = 10 * time.Second
)

// Options say where the replicas' output goes. Both may be nil.
type Options struct {
	Log      io.Writer
	Progress func(line string)
}

// Replicas are the supervised servers.
type Replicas struct {
	// URLs and Token stay the same across restarts.
	URLs  []string
	Token string

	stop context.CancelFunc
	all  *errgroup.Group
}

// Start returns once every replica answers. They run until ctx ends or Close is called.
func Start(ctx context.Context, c *config.Config, o Options) (*Replicas, error) {
	if _, err := proc.LookPath(c.Backend.Sampler.Command[0], c.Dir, nil); err != nil {
		return nil, c.Errorf("backend.sampler.devices", "%v; install vLLM (pip install vllm), or set backend.sampler.command to its path", err)
	}
	if o.Log = cmp.Or(o.Log, io.Discard); o.Progress == nil {
		o.Progress = func(string) {}
	}
	devices := c.Backend.Sampler.Devices
	placements := make([][]string, len(devices))
	for i, device := range devices {
		var err error
		if placements[i], err = placement(device); err != nil {
			return nil, c.Errorf("backend.sampler.devices", "backend.sampler.devices: %v", err)
		}
	}
	ports, err := proc.FreePorts(len(devices))
	if err != nil {
		return nil, err
	}
	r := &Replicas{Token: rand.Text()}
	ctx, r.stop = context.WithCancel(ctx)
	r.all, ctx = errgroup.WithContext(ctx)
	ready := make(chan struct{}, len(devices))
	for i, device := range devices {
		p := &replica{Options: o, config: c, device: device, port: ports[i], token: r.Token, placement: placements[i]}
		r.URLs = append(r.URLs, p.url())
		o.Progress("starting vLLM on device " + device)
		r.all.Go(func() error { return p.supervise(ctx, ready) })
	}
	for range devices {
		select {
		case <-ready:
		case <-ctx.Done():
			return nil, cmp.Or(r.Close(), ctx.Err())
		}
	}
	return r, nil
}

// Wait returns nil after Close or the end of the context, and otherwise why a replica could not be
// kept running.
func (r *Replicas) Wait() error { return r.all.Wait() }

// Close stops the replicas, and returns what Wait does.
func (r *Replicas) Close() error {
	r.stop()
	return r.Wait()
}

type replica struct {
	Options
	config              *config.Config
	device, port, token string
	placement           []string
}

func (p *replica) url() string { return "http://127.0.0.1:" + p.port }

// supervise gives up at once if the first start fails, since the flags are then likely at fault.
func (p *replica) supervise(ctx context.Context, ready chan<- struct{}) error {
	for deaths := 0; ; {
		began := time.Now()
		err := p.live(ctx, func() {
			if ready != nil {
				ready <- struct{}{}
				ready = nil
			}
		})
		if ctx.Err() != nil {
			return nil
		}
		if time.Since(began) > steadyAfter {
			deaths = 0
		}
		if deaths++; ready != nil || deaths >= maxDeaths {
			return err
		}
		p.Progress("starting vLLM again: " + input.Line(err.Error(), 200))
	}
}

// live runs one process to its end, and calls up once it answers.
func (p *replica) live(ctx context.Context, up func()) error {
	client, err := remote.New(remote.Options{URL: p.url(), Token: p.token})
	if err != nil {
		return err
	}
	tail := new(proc.Tail)
	output := io.MultiWriter(tail, p.Log)
	process, err := proc.Start(context.WithoutCancel(ctx), proc.Command{Args: p.args(), Env: p.env(), Dir: p.config.Dir, Stdout: output, Stderr: output})
	if err != nil {
		return fmt.Errorf("start vLLM: %w", err)
	}
	defer process.Stop(stopGrace)
	limit := p.config.Backend.StartTimeout.Duration()
	late, poll := time.After(limit), time.Tick(200*time.Millisecond)
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-process.Done():
			return fmt.Errorf("vLLM on device %s ended (%w). It last printed:\n%s", p.device, cmp.Or(process.Wait(), errors.New("exit status 0")), input.Escape(tail.String()))
		case <-late:
			return fmt.Errorf("vLLM on device %s was not ready after %v; raise backend.start_timeout_seconds. It last printed:\n%s", p.device, limit, input.Escape(tail.String()))
		case <-poll:
			if client.Health(ctx) == nil {
				late, poll = nil, nil
				up()
			}
		}
	}
}

// loraRanks are the values that vLLM takes for --max-lora-rank.
var loraRanks = []int{8, 16, 32, 64, 128, 256, 320, 512}

func (p *replica) args() []string {
	c := p.config
	rank, _ := slices.BinarySearch(loraRanks, c.Model.LoraRank)
	// One adapter for each version that may still sample, the next one, and each eval set's.
	adapters := c.Training.MaxStepsOffPolicy + 2 + len(c.Eval.Sets)
	args := append(slices.Clone(c.Backend.Sampler.Command), "serve", c.Model.BaseModel,
		"--host", "127.0.0.1", "--port", p.port,
		"--logprobs-mode", "processed_logprobs", "--generation-config", "vllm", "--enable-prefix-caching",
		"--enable-lora", "--max-lora-rank", strconv.Itoa(loraRanks[min(rank, len(loraRanks)-1)]),
		"--max-loras", strconv.Itoa(adapters), "--max-cpu-loras", strconv.Itoa(2*adapters),
		"--tensor-parallel-size", strconv.Itoa(strings.Count(p.device, ",")+1),
		"--dtype", c.Backend.Dtype, "--disable-uvicorn-access-log")
	if c.Model.MaxSeqLen > 0 {
		args = append(args, "--max-model-len", strconv.Itoa(c.Model.MaxSeqLen))
	}
	if c.Model.Revision != "" {
		args = append(args, "--revision", c.Model.Revision)
	}
	if c.Model.TrustRemoteCode {
		args = append(args, "--trust-remote-code")
	}
	return append(args, c.Backend.Sampler.Args...)
}

func (p *replica) env() []string {
	env := append(os.Environ(), "VLLM_API_KEY="+p.token, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1")
	return append(env, p.placement...)
}

// placement returns the variables that put a replica on its devices. The config's numbers count
// among the devices that this process may see, as the trainer's do: any other is somebody else's.
func placement(entry string) ([]string, error) {
	if entry == "cpu" {
		return nil, nil
	}
	allowed, limited := os.LookupEnv("CUDA_VISIBLE_DEVICES")
	visible := strings.FieldsFunc(allowed, func(r rune) bool { return r == ',' || r == ' ' })
	devices := strings.Split(entry, ",")
	for i, device := range devices {
		devices[i] = strings.TrimPrefix(strings.TrimSpace(device), "cuda:")
		switch n, err := strconv.ParseUint(devices[i], 10, 8); {
		case err != nil:
			return nil, fmt.Errorf(`%q is not a device; write a GPU's number, several as "4,5", or "cpu"`, entry)
		case limited && int(n) >= len(visible):
			return nil, fmt.Errorf("there is no device %d: CUDA_VISIBLE_DEVICES=%s leaves %d, numbered from 0", n, allowed, len(visible))
		case limited:
			devices[i] = visible[n]
		}
	}
	return []string{"CUDA_VISIBLE_DEVICES=" + strings.Join(devices, ",")}, nil
}
