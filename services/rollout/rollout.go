// Package rollout is the worker that plays attempts. It appends a start fact, has the environment's runtime play the
// episode, stores its tokens, and appends the episode.
package rollout

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/gateway"
)

// Options configures a rollout worker.
type Options struct {
	Bus    *bus.Bus
	Logger *slog.Logger
	// Run, unless empty, is the only run to serve.
	Run string
	// Worker names this process. The default is worker.Name().
	Worker string
	// Pools are the pools that this worker belongs to. None means every pool if Run is set, and otherwise "default".
	Pools []string
	// Slots is how many episodes it plays at once, over all runs. 0 means as many as each run has outstanding.
	Slots int
	// Backend returns a run's backend.
	Backend func(context.Context, *worker.Run) (backend.Backend, error)
	Gateway gateway.Options
}

// Run serves runs until the context ends.
func Run(ctx context.Context, o Options) error {
	if len(o.Pools) == 0 && o.Run == "" {
		o.Pools = []string{"default"}
	}
	s := &service{Options: o, gateway: gateway.New(o.Gateway), budget: worker.NewBudget(0)}
	defer s.gateway.Close()
	if o.Slots > 0 {
		s.pool, s.acting = worker.NewPool(o.Slots), make(chan struct{}, o.Slots)
	}
	return worker.Discover(ctx, worker.Options{
		Bus: o.Bus, Logger: o.Logger, Service: "rollout", Worker: o.Worker, Pools: o.Pools, Run: o.Run,
	}, s.serve)
}

type service struct {
	Options
	gateway *gateway.Gateway
	budget  *worker.Budget
	pool    *worker.Pool
	acting  chan struct{}
}

func (s *service) serve(ctx context.Context, run *worker.Run) error {
	if run.Start.Recipe == messages.RecipeSFT {
		return nil
	}
	settings := run.Config.Rollout
	if len(s.Pools) > 0 && !slices.Contains(s.Pools, settings.Pool) {
		return worker.Decline("the run asks for the pool %q, and this worker is in %q", settings.Pool, s.Pools)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, err := s.open(ctx, run)
	if err != nil {
		return err
	}
	defer r.close()

	group, ctx := errgroup.WithContext(ctx)
	outstanding := settings.MaxConcurrentRollouts
	for _, set := range run.Config.Eval.Sets {
		outstanding += set.MaxConcurrentRollouts
	}
	pools := []*worker.Pool{cmp.Or(s.pool, worker.NewPool(outstanding))}
	if s.pool != nil && settings.PrestartAllowance > 0 {
		pools = append(pools, worker.NewPool(settings.PrestartAllowance))
	}
	for _, pool := range pools {
		group.Go(func() error { return pool.Serve(ctx, run, worker.Attempts(run.Log, r.handle)) })
	}
	if r.moves() {
		group.Go(func() error { return r.followPolicy(ctx) })
	}
	return group.Wait()
}
