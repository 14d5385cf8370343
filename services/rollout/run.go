package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/rollmill/rollmill/internal/bundle"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/images"
	"github.com/rollmill/rollmill/internal/sandbox"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/ledger"
	"github.com/rollmill/rollmill/services/rollout/play"
)

// served is a run while this worker serves it.
type served struct {
	*worker.Run
	sampler *sampler
	budget  *worker.Budget
	stages  map[stageKey]*play.Stage
	latest  atomic.Pointer[messages.Policy]
	warned  sync.Once
	// stopReaping is nil in a run without sandboxes.
	stopReaping func()
}

type stageKey struct{ lane, environment string }

// open gets everything ready before any attempt is taken, so that a worker takes no work that it cannot do.
func (s *service) open(ctx context.Context, run *worker.Run) (_ *served, err error) {
	c := run.Config
	folder, err := bundle.Open(ctx, s.Bus, run.Start, c)
	if err != nil {
		return nil, err
	}
	if missing := folder.MissingSecrets(); len(missing) > 0 {
		return nil, worker.Decline("bundle.secrets names %s, which this worker's environment lacks", strings.Join(missing, ", "))
	}
	environ, err := folder.Prepare(ctx, func(line string) { run.Logger.Info(line) })
	if err != nil {
		return nil, worker.Decline("%v", err)
	}
	r := &served{Run: run, budget: s.budget, stages: map[stageKey]*play.Stage{}}
	r.latest.Store(new(messages.Policy))
	defer func() {
		if err != nil {
			r.close()
		}
	}()
	var sandboxes *sandbox.Manager
	if c.Sandbox.Provider != "" {
		if sandboxes, err = sandbox.NewManager(sandbox.Options{Config: c.Sandbox, Log: run.Log, Worker: run.Worker, Logger: run.Logger}); err != nil {
			return nil, worker.Decline("%v", err)
		}
		r.stopReaping = sandboxes.StartReaping()
	}
	for _, env := range played(run) {
		stage := &play.Stage{
			Env:      play.Env{Env: env, Config: c, Folder: folder, Environ: environ, Log: run.Log, Worker: run.Worker, Logger: run.Logger, Sandboxes: sandboxes},
			TasksDir: folder.TasksDir(env.Runtime.Files.Tasks), Gateway: s.gateway, Overridden: r.warnOverridden,
		}
		if stage.Runtime, err = openRuntime(ctx, stage.Env); err != nil {
			return nil, worker.Decline("the %s runtime of %s: %v", env.Runtime.Kind, env.Key(), err)
		}
		r.stages[stageKey{env.Lane, env.Name}] = stage
	}

	b, err := s.Backend(ctx, run)
	if err != nil {
		return nil, err
	}
	r.sampler = newSampler(b, run)
	info, err := r.sampler.info(ctx)
	if err != nil {
		return nil, err
	}
	if limit := c.Model.MaxSeqLen; limit > 0 {
		info.MaxSeqLen = min(limit, cmp.Or(info.MaxSeqLen, limit))
	}
	model := ledger.NewModel(r.sampler, info)
	pictures := images.NewStore(objects(s.Bus), images.Model{Name: c.Model.BaseModel, Vision: info.Vision, MaxPixels: c.Model.MaxImagePixels})
	for _, stage := range r.stages {
		stage.Model, stage.Images, stage.Sampler = model, pictures, samplerName(c)
		if r.moves() {
			stage.Latest = func() messages.Policy { return *r.latest.Load() }
		}
		if c.Rollout.PrestartAllowance > 0 {
			stage.Slots = s.acting
		}
	}
	return r, nil
}

// played returns the environments that the run has attempts for.
func played(run *worker.Run) []config.Env {
	return slices.DeleteFunc(run.Config.AllEnvs(), func(env config.Env) bool {
		p := run.Start.Play
		return p != nil && len(p.Lanes) > 0 && !slices.Contains(p.Lanes, env.Lane)
	})
}

func (r *served) close() {
	if r.stopReaping != nil {
		defer r.stopReaping()
	}
	for _, stage := range r.stages {
		if err := stage.Runtime.Close(); err != nil {
			r.Logger.Warn("a runtime did not close cleanly", "environment", stage.Env.Key(), "error", err)
		}
	}
}

func objects(b *bus.Bus) images.Objects {
	return images.Objects{
		Put: func(ctx context.Context, data []byte) error {
			_, err := b.PutObject(ctx, data)
			return err
		},
		Get: func(ctx context.Context, digest messages.Digest) ([]byte, error) {
			data, err := b.Object(ctx, digest)
			if errors.Is(err, bus.ErrNotFound) {
				err = images.ErrUnknown
			}
			return data, err
		},
	}
}

func samplerName(c *config.Config) string {
	if s := c.Backend.Sampler; s.Kind != "" {
		return fmt.Sprintf("the %s sampler", s.Kind)
	}
	return fmt.Sprintf("the sampler of the %s backend", c.Backend.Kind)
}

func (r *served) warnOverridden(parameters []string) {
	r.warned.Do(func() {
		r.Logger.Warn("the agent sets " + strings.Join(parameters, ", ") + "; the run's [sampling] is used instead")
	})
}

// moves reports whether an episode may take a newer policy between its turns.
func (r *served) moves() bool {
	return r.Start.Recipe == messages.RecipeRL && r.Config.Training.MaxPolicyDeltaInTrajectory > 0
}

func (r *served) followPolicy(ctx context.Context) error {
	// Any message of the bridge may hold a step, since facts share messages.
	return r.Log.Watch(ctx, 0, []string{messages.Prefix(r.ID, messages.ByBridge) + ".>"}, func(record bus.Record) error {
		facts, _ := record.Facts() // The fold is what records a malformed message.
		for _, fact := range facts {
			switch f := fact.(type) {
			case *messages.Ready: // It comes again when the log loses its tail, perhaps with every step.
				r.latest.Store(&f.Policy)
			case *messages.Step:
				r.latest.Store(&f.Policy)
			}
		}
		return nil
	})
}
