//go:build bench

package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/heap"
)

const (
	turns = 20
	// warmCalls last until a process has touched all of its heap once.
	warmCalls = 6000
)

// agent is an http runtime whose episodes are conversations through the gateway. Its CPU is not counted.
type agent struct {
	// pace, unless nil, hands out the right to make a call.
	pace <-chan time.Time
	// bytes is the length of each user turn.
	bytes int
	// conversations is how many an episode has, and turns how many each of them has.
	conversations, turns int

	mu    sync.Mutex
	calls []time.Duration
}

// talker is the agent of the agentic workload.
func talker(bytes int, pace <-chan time.Time) *agent {
	return &agent{pace: pace, bytes: bytes, conversations: 1, turns: turns}
}

func (a *agent) converse(address, key string) error {
	var history []any
	for range a.turns {
		history = append(history, object{"role": "user", "content": fmt.Sprintf("%0*d", a.bytes, rand.Uint64())})
		request := must(http.NewRequest(http.MethodPost, address, bytes.NewReader(must(json.Marshal(object{"model": "policy", "messages": history})))))
		request.Header.Set("Authorization", "Bearer "+key)
		if a.pace != nil {
			<-a.pace
		}
		began := time.Now()
		response, err := httpClient.Do(request)
		if err != nil {
			return err
		}
		body, err := io.ReadAll(response.Body)
		response.Body.Close()
		a.mu.Lock()
		a.calls = append(a.calls, time.Since(began))
		a.mu.Unlock()
		var reply struct{ Choices []struct{ Message object } }
		if err != nil || json.Unmarshal(body, &reply) != nil || len(reply.Choices) == 0 {
			return fmt.Errorf("%s: %.200s", response.Status, body)
		}
		history = append(history, reply.Choices[0].Message)
	}
	return nil
}

// serve returns the overrides that make a run use the agent.
func (a *agent) serve(t *testing.T) []string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var episode struct {
			URL string `json:"base_url"`
			Key string `json:"api_key"`
		}
		if json.NewDecoder(r.Body).Decode(&episode) != nil {
			return // A health check.
		}
		for range a.conversations {
			if err := a.converse(episode.URL+"/chat/completions", episode.Key); err != nil {
				http.Error(w, err.Error(), http.StatusBadGateway)
				return
			}
		}
	}))
	t.Cleanup(func() { server.Listener.Close() })
	return []string{"runtime.kind=http", "runtime.config.url=" + server.URL, "sampling.max_trajectory_tokens=100000"}
}

// latency returns the median and the 99th percentile of the calls after the warm-up.
func (a *agent) latency() (median, tail time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	calls := slices.Sorted(slices.Values(a.calls[warmCalls:]))
	return calls[len(calls)/2], calls[len(calls)*99/100]
}

var agentic = workload{Tokens: 64, InFlight: 256}

func TestAgenticEpisodes(t *testing.T) {
	calls := func(bytes, n int) cost {
		return subject(t, fmt.Sprint(bytes, " bytes a turn"), agentic, func(t *testing.T, w workload) cost {
			return pipeline(1000, n, talker(bytes, nil).serve(t)...)(t, w)
		})
	}
	small, large := calls(200, 20000), calls(2000, 20000)
	t.Logf("the figures above are for each call; an episode of %d takes %v, and ten times the bytes %.2f times that", turns, turns*small.cpu, ratio(large, small))
}

// A huge episode is 15 conversations whose replies have a million tokens each: 120 MiB of ids and log-probabilities,
// and 64 MiB of text. Two are in flight, and a batch is one group of two.
func TestHugeEpisodes(t *testing.T) {
	const conversations = 15
	w := workload{Tokens: 1<<20 - 2*promptTokens, InFlight: 2}.withModel(t)
	sets := (&agent{bytes: 200, conversations: conversations, turns: 1}).serve(t)
	process, run := w.rollmill(t, 1000, append(sets, "sampling.max_trajectory_tokens=0", "training.group_size=2", "training.groups_per_step=1",
		"training.admission_steps_ahead=1", "output.trainer_checkpoint_every=0")...)
	for _, episodes := range []int{16, 48} {
		w.await(t, episodes*conversations)
		t.Logf("up to %d episodes and %d steps: at most %d MiB", episodes, len(run.Steps()), memoryMiB(t, process.Pid(), "VmHWM:"))
	}
}

// runProxy is a bare reverse proxy to the sampler.
func runProxy(w workload) error {
	heap.Pace()
	proxy, listener := httputil.NewSingleHostReverseProxy(must(url.Parse(w.URL))), must(net.Listen("tcp", "127.0.0.1:0"))
	proxy.Transport = httpClient.Transport
	fmt.Println(listener.Addr())
	return http.Serve(listener, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		// Otherwise a quick reply makes the server close the request's body under the proxy.
		_ = http.NewResponseController(out).EnableFullDuplex()
		proxy.ServeHTTP(out, r)
	}))
}

func TestTheGatewaysLatency(t *testing.T) {
	const rate, calls, conversations = 500, 4 * warmCalls, 32
	pace := time.NewTicker(time.Second / rate)
	defer pace.Stop()
	bare, ours := talker(200, pace.C), talker(200, pace.C)
	w := workload{Tokens: agentic.Tokens, InFlight: conversations}
	subject(t, "proxy", w, func(t *testing.T, w workload) cost {
		pid, output := startRole(t, "proxy", w)
		address := "http://" + strings.TrimSpace(must(output.ReadString('\n'))) + "/v1/completions"
		for range conversations {
			drive(t, func(int) error { return bare.converse(address, "") })
		}
		return w.measure(t, calls/4, calls, pid)
	})
	subject(t, "gateway", w, func(t *testing.T, w workload) cost { return pipeline(1000, calls, ours.serve(t)...)(t, w) })
	bareMedian, bareTail := bare.latency()
	median, tail := ours.latency()
	t.Logf("at %d calls a second the median is %v (a bare proxy's: %v) and the 99th percentile %v (%v)", rate, median, bareMedian, tail, bareTail)
}
