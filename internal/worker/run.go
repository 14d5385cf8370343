package worker

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Run is a run as Discover hands it to a service.
type Run struct {
	ID string
	// Start is the run's start fact, with the config of its latest resume.
	Start *messages.Start
	// Config is Start.Config, parsed.
	Config *config.Config
	Log    *bus.Log
	// Logger names the run in each line.
	Logger *slog.Logger
	// Worker names this process.
	Worker string

	service  string
	revision uint64
	stop     context.CancelFunc
	stopped  chan struct{}
	changed  chan struct{}

	mu       sync.Mutex
	presence bus.Presence
	pools    []*Pool
}

func newRun(o Options, info bus.RunInfo) *Run {
	id := info.Start.Run
	return &Run{
		ID: id, Start: info.Start, Log: o.Bus.Log(id), Logger: o.Logger.With("run", id), Worker: o.Worker,
		service: o.Service, revision: info.Revision, stopped: make(chan struct{}), changed: make(chan struct{}, 1),
		presence: bus.Presence{Worker: o.Worker, Service: o.Service, Pools: o.Pools},
	}
}

// Open returns a run without discovery, whether or not it has ended.
func Open(ctx context.Context, o Options) (*Run, error) {
	o.Worker = cmp.Or(o.Worker, Name())
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	start, err := o.Bus.Log(o.Run).Start(ctx)
	if err != nil {
		return nil, err
	}
	run := newRun(o, bus.RunInfo{Start: start})
	return run, run.parseConfig()
}

func (r *Run) parseConfig() (err error) {
	if r.Config, err = config.Parse([]byte(r.Start.Config)); err != nil {
		return Decline("this build cannot read the run's config: %v", err)
	}
	return nil
}

// AckWait is how long a job of this run may go without a heartbeat.
func (r *Run) AckWait() time.Duration { return r.Config.Broker.AckWait.Duration() }

// Retire tells every service to stop serving the run, unless it was resumed meanwhile. The monitor calls it once it has
// written down a run that has ended.
func (r *Run) Retire(ctx context.Context) error { return r.Log.Retire(ctx, r.revision) }

// SetDeclined tells status why this process leaves part of the run's work to others. An empty reason takes that back.
func (r *Run) SetDeclined(reason string) {
	r.change(func() { r.presence.Declined = reason })
}

func (r *Run) change(edit func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	edit()
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

// join records that a pool works for the run, and returns false if the run is being drained.
func (r *Run) join(p *Pool) (ok bool) {
	r.change(func() {
		if ok = !r.presence.Draining; !slices.Contains(r.pools, p) {
			r.pools = append(r.pools, p)
		}
	})
	return ok
}

func (r *Run) drain(ctx context.Context) {
	var idle []<-chan struct{}
	// In one change, so that no job is taken once status shows the worker as draining.
	r.change(func() {
		r.presence.Draining = true
		for _, p := range r.pools {
			idle = append(idle, p.drain())
		}
	})
	for _, done := range idle {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}

func (r *Run) announce(ctx context.Context) {
	tick := time.NewTicker(bus.PresenceEvery)
	defer tick.Stop()
	for {
		r.mu.Lock()
		presence, pools := r.presence, r.pools
		r.mu.Unlock()
		for _, p := range pools {
			presence.Slots += p.slots
			presence.Busy += p.busyWith(r)
		}
		// A missed announcement is made good by the next.
		_ = r.Log.Bus().Announce(ctx, r.ID, presence)
		select {
		case <-tick.C:
		case <-r.changed:
		case <-ctx.Done():
			r.Log.Bus().Withdraw(r.ID, presence)
			return
		}
	}
}
