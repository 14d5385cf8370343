package rollout_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/remote"
	"github.com/rollmill/rollmill/internal/backend/sim"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/testkit"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout"
)

const baseConfig = `
[model]
base_model = "sim"
[backend]
kind = "sim"
[runtime.files]
tasks = "tasks.jsonl"
[[graders]]
kind = "exact"
`

// A bench is a real broker with one run and a rollout worker. The test stands in for the scheduler.
type bench struct {
	t      *testing.T
	bus    *bus.Bus
	log    *bus.Log
	groups messages.GroupID
	logged syncBuffer
}

type syncBuffer struct {
	sync.Mutex
	buffer bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.buffer.Write(p)
}

func (b *syncBuffer) String() string {
	b.Lock()
	defer b.Unlock()
	return b.buffer.String()
}

// newBench makes the run, whose commands run in dir.
func newBench(t *testing.T, dir string, sets ...string) *bench {
	t.Helper()
	c := testkit.Must(config.Parse([]byte(baseConfig), sets...))(t)
	b := &bench{t: t, bus: bustest.New(t)}
	b.log = testkit.Must(b.bus.CreateRun(t.Context(), &messages.Start{Run: "test", Recipe: messages.RecipeRL, Config: string(c.TOML()), Folder: dir}))(t)
	return b
}

func start(t *testing.T, model backend.Backend, dir string, sets ...string) *bench {
	t.Helper()
	b := newBench(t, dir, sets...)
	b.serve(model, rollout.Options{})
	return b
}

func (b *bench) run(ctx context.Context, model backend.Backend, o rollout.Options) error {
	o.Bus, o.Run, o.Logger = b.bus, "test", slog.New(slog.NewTextHandler(&b.logged, nil))
	o.Backend = func(context.Context, *worker.Run) (backend.Backend, error) { return model, nil }
	return rollout.Run(ctx, o)
}

// serve starts a worker, and returns the function that stops it.
func (b *bench) serve(model backend.Backend, o rollout.Options) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := b.run(ctx, model, o); err != nil {
			b.t.Errorf("the worker ended: %v", err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	b.t.Cleanup(stop)
	return stop
}

func (b *bench) append(facts ...messages.Fact) {
	b.t.Helper()
	if err := b.log.Append(b.t.Context(), facts...); err != nil {
		b.t.Fatal(err)
	}
}

// attempt returns the first member of a new group.
func (b *bench) attempt(row string) *messages.Attempt {
	b.groups++
	return &messages.Attempt{
		ID: messages.AttemptID{Group: b.groups}, Lane: messages.TrainLane, Environment: config.DefaultEnv,
		Task: messages.Task{ID: "task", Row: row, Where: "tasks.jsonl:1"}, Index: 3,
	}
}

// play plays a row, and again if this process stood still meanwhile, as the scheduler would have it.
func (b *bench) play(row string) played {
	b.t.Helper()
	p := b.playAll(b.attempt(row))[0]
	for tries := 0; p.Cause == messages.CauseWorkerLost && tries < 2; tries++ {
		b.t.Log(p.Detail)
		p = b.playAll(b.attempt(row))[0]
	}
	return p
}

func (b *bench) playAll(attempts ...*messages.Attempt) (all []played) {
	b.t.Helper()
	for _, a := range attempts {
		b.append(a)
	}
	for _, a := range attempts {
		all = append(all, b.await(a))
	}
	return all
}

type played struct {
	*messages.Episode
	tokens messages.Tokens
	text   *messages.Transcript
}

func (b *bench) await(a *messages.Attempt) (p played) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.t.Context(), testkit.Patience)
	defer cancel()
	err := b.log.Watch(ctx, 0, b.log.Subjects(&messages.Episode{}), func(r bus.Record) error {
		facts, err := r.Facts()
		if err == nil && facts[0].(*messages.Episode).Attempt == a.ID {
			p.Episode, err = facts[0].(*messages.Episode), bus.Stop
		}
		return err
	})
	if err == nil && p.Tokens != nil {
		err = b.log.Value(ctx, *p.Tokens, &p.tokens)
	}
	if err != nil {
		b.t.Fatalf("no episode for the attempt %s: %v\n%s", a.ID, err, b.logged.String())
	}
	if p.Index == nil || *p.Index != a.Index {
		b.t.Errorf("the episode of the attempt %s does not name its task's index", a.ID)
	}
	p.text = testkit.Must(b.log.Transcript(ctx, p.Episode))(b.t)
	return p
}

// expect fails the test unless the episode has the cause, and its detail holds each of the texts.
func (p played) expect(t *testing.T, cause messages.Cause, texts ...string) played {
	t.Helper()
	if p.Cause != cause {
		t.Fatalf("the episode ended as %s, want %s: %s", p.Cause, cause, p.Detail)
	}
	contains(t, p.Detail, texts...)
	return p
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in %.2000q", part, text)
		}
	}
}

func receive[T any](t *testing.T, what string, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(testkit.Patience):
		t.Fatalf("still waiting for %s", what)
		panic("unreachable")
	}
}

// hooked is a backend whose samples pass through a function.
type hooked struct {
	backend.Backend
	hook func(ctx context.Context, r backend.SampleRequest, next func() (backend.Sample, error)) (backend.Sample, error)
}

func (h hooked) Sample(ctx context.Context, r backend.SampleRequest) (backend.Sample, error) {
	return h.hook(ctx, r, func() (backend.Sample, error) { return h.Backend.Sample(ctx, r) })
}

func script(replies ...string) *sim.Backend { return sim.New(sim.Options{Script: replies}) }

func callOf(name, arguments string) string {
	return fmt.Sprintf(`<tool_call>{"name":%q,"arguments":%s}</tool_call>`, name, arguments)
}

// toJSON also gives strings and lists of them as TOML reads them.
func toJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

const hello = `{"prompt":"Hello"}`

// overHTTP puts the real client and server between the worker and a backend.
func overHTTP(t *testing.T, b backend.Backend) backend.Backend {
	server := httptest.NewUnstartedServer(nil)
	server.Config = remote.NewServer(b, "")
	server.Start()
	t.Cleanup(server.Close)
	return testkit.Must(remote.New(remote.Options{URL: server.URL, Model: sim.Model}))(t)
}
