package remote

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"sync"
	"time"

	"github.com/sony/gobreaker/v2"

	"github.com/rollmill/rollmill/internal/backend"
)

// FleetOptions describe samplers that stand apart from the trainer.
type FleetOptions struct {
	// Kind is "vllm" or "sglang".
	Kind  string
	URLs  []string
	Token string
	Model string
	// Rest is how long a failing replica gets no calls. The default is 5 seconds.
	Rest time.Duration
}

// Fleet is a backend whose samples come from vLLM or SGLang replicas.
type Fleet struct {
	backend.Backend
	kind    string
	members []*member

	mu sync.Mutex
	// homes remembers the replica of each recent affinity. When the newer map is full it replaces
	// the older, which bounds both.
	homes, olderHomes map[string]*member
}

type member struct {
	*replica
	breaker *gobreaker.CircuitBreaker[backend.Sample]
	// inFlight is guarded by Fleet.mu.
	inFlight int
}

const maxHomes = 1 << 16

// NewFleet returns a backend that renders and trains on trainer, and samples on the replicas.
func NewFleet(trainer backend.Backend, o FleetOptions) (*Fleet, error) {
	if len(o.URLs) == 0 {
		return nil, errors.New("no sampler is named; set backend.sampler.urls or backend.sampler.devices")
	}
	var speaks dialect = completions{}
	if o.Kind == "sglang" {
		speaks = sglang{}
	}
	if o.Rest == 0 {
		o.Rest = 5 * time.Second
	}
	f := &Fleet{Backend: trainer, kind: o.Kind, homes: map[string]*member{}}
	for _, url := range o.URLs {
		server, err := newEndpoint(url, o.Token)
		if err != nil {
			return nil, err
		}
		f.members = append(f.members, &member{
			replica: &replica{server: server, dialect: speaks, model: o.Model},
			breaker: gobreaker.NewCircuitBreaker[backend.Sample](gobreaker.Settings{
				Timeout: o.Rest, MaxRequests: 16,
				ReadyToTrip:  func(c gobreaker.Counts) bool { return c.ConsecutiveFailures >= 3 },
				IsSuccessful: func(err error) bool { return backend.CodeOf(err) != backend.CodeUnavailable },
			}),
		})
	}
	return f, nil
}

// Sample tries each replica at most once, starting with the request's home.
func (f *Fleet) Sample(ctx context.Context, r backend.SampleRequest) (backend.Sample, error) {
	if len(r.Images) > 0 {
		return backend.Sample{}, backend.Errorf(backend.CodeInvalid,
			"a %s sampler does not take pictures together with token ids; remove [backend.sampler] to sample in the model server", f.kind)
	}
	last := backend.Errorf(backend.CodeUnavailable, "every %s replica has failed its last calls", f.kind)
	tried := map[*member]bool{}
	for {
		m := f.take(r.Affinity, tried)
		if m == nil {
			return backend.Sample{}, last
		}
		s, err := m.breaker.Execute(func() (backend.Sample, error) { return m.Sample(ctx, r) })
		f.mu.Lock()
		m.inFlight--
		f.mu.Unlock()
		switch code := backend.CodeOf(err); {
		case errors.Is(err, gobreaker.ErrOpenState), errors.Is(err, gobreaker.ErrTooManyRequests):
		case code == backend.CodeUnavailable, code == backend.CodeInternal, code == backend.CodeUnknownAdapter:
			last = err
		default:
			return s, err
		}
		tried[m] = true
	}
}

// take picks a replica and counts the call. An affinity stays at its home. A new one goes to one of
// the least loaded replicas, chosen by a hash, so that workers agree without talking.
func (f *Fleet) take(affinity string, tried map[*member]bool) *member {
	f.mu.Lock()
	defer f.mu.Unlock()
	usable := func(m *member) bool { return m != nil && !tried[m] && m.breaker.State() != gobreaker.StateOpen }
	best := f.homes[affinity]
	if best == nil {
		best = f.olderHomes[affinity]
	}
	if !usable(best) {
		best = f.lightest(affinity, usable)
	}
	if best == nil {
		return nil
	}
	best.inFlight++
	if affinity != "" {
		if len(f.homes) >= maxHomes {
			f.homes, f.olderHomes = map[string]*member{}, f.homes
		}
		f.homes[affinity] = best
	}
	return best
}

func (f *Fleet) lightest(affinity string, usable func(*member) bool) (best *member) {
	least := math.MaxInt
	for _, m := range f.members {
		if usable(m) {
			least = min(least, m.inFlight)
		}
	}
	var bestRank uint64
	for _, m := range f.members {
		if !usable(m) || m.inFlight-least > least/4 {
			continue
		}
		hash := fnv.New64a()
		fmt.Fprint(hash, m.server.url, affinity, m.server.url)
		if rank := hash.Sum64() * 0x9e3779b97f4a7c15; best == nil || rank > bestRank {
			best, bestRank = m, rank
		}
	}
	return best
}

// Health needs the renderer and one replica.
func (f *Fleet) Health(ctx context.Context) error {
	if err := f.Backend.Health(ctx); err != nil {
		return err
	}
	errs := f.each(func(m *member) error {
		if err := m.server.health(ctx); err != nil || m.breaker.State() != gobreaker.StateOpen {
			return err
		}
		return backend.Errorf(backend.CodeUnavailable, "%s has failed its last calls", m.server.name)
	})
	for _, err := range errs {
		if err == nil {
			return nil
		}
	}
	return errors.Join(errs...)
}

// Prune also unloads the adapters from the replicas. The trainer goes first, as it holds the fence.
func (f *Fleet) Prune(ctx context.Context, r backend.PruneRequest) error {
	if err := f.Backend.Prune(ctx, r); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	return errors.Join(f.each(func(m *member) error {
		if m.breaker.State() == gobreaker.StateOpen {
			return nil
		}
		return m.unload(ctx, r)
	})...)
}

// Replicas returns each replica as a sampler of its own, by its URL, so that each can be checked.
func (f *Fleet) Replicas() map[string]backend.Sampler {
	samplers := map[string]backend.Sampler{}
	for _, m := range f.members {
		samplers[m.server.name] = m
	}
	return samplers
}

// Sample implements backend.Sampler.
func (m *member) Sample(ctx context.Context, r backend.SampleRequest) (out backend.Sample, err error) {
	err = m.sample(ctx, &r, &out)
	return out, err
}

func (f *Fleet) each(do func(*member) error) []error {
	errs := make([]error, len(f.members))
	var all sync.WaitGroup
	for i, m := range f.members {
		all.Go(func() { errs[i] = do(m) })
	}
	all.Wait()
	return errs
}
