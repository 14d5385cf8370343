package bridge

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/conform"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/pkg/messages"
)

// perform carries out an action within its time, and returns the fact that records it, if any.
func (d *driver) perform(ctx context.Context, a action) (fact messages.Fact, err error) {
	limit, key := d.run.Config.Backend.StepTimeout, "step_timeout_seconds"
	if a.verb == restore {
		limit, key = d.run.Config.Backend.StartTimeout, "start_timeout_seconds"
	}
	ctx, cancel := context.WithTimeout(ctx, limit.Duration())
	defer cancel()
	switch a.verb {
	case restore:
		err = d.restore(ctx, a)
	case publishStart:
		fact, err = d.publishStart(ctx)
	case replay:
		err = d.replay(ctx, a)
	case train:
		fact, err = d.train(ctx, a)
	case saveFinal:
		var saved *messages.Checkpoint
		if saved, err = d.checkpoint(ctx, true); err == nil {
			fact = &messages.Saved{Checkpoint: *saved}
		}
	}
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("no answer within backend.%s (%v s): %w", key, limit, err)
	}
	return fact, err
}

func (d *driver) at() backend.VersionRequest {
	return backend.VersionRequest{Fence: d.fence, Version: d.version}
}

func (d *driver) restore(ctx context.Context, a action) error {
	d.awaitPrune()
	if !d.adopted && a.ready {
		if d.adopted = true; d.adopt(ctx, a) {
			return nil
		}
	}
	if other := d.occupant(ctx); other != "" {
		return backend.Errorf(backend.CodeUnavailable, "run %s is using the trainer, which trains one run at a time; this run goes on when that one ends", other)
	}
	c := d.run.Config
	request := backend.RestoreRequest{
		Fence: d.fence, Dir: d.dir, Checkpoint: a.from, BaseModel: c.Model.BaseModel, LoraRank: c.Model.LoraRank,
		LoraAlpha: c.Model.LoraAlpha, TargetModules: c.Model.TargetModules, Seed: c.Training.Seed, InitFrom: c.Training.InitFrom,
	}
	if !a.ready && c.Backend.Sampler.Kind != "" {
		mismatch, err := conform.Probe(ctx, d.trainer, request, c.Backend.MaxMismatch)
		if err != nil {
			return err
		}
		d.run.Logger.Info("the samplers agree with the trainer", "abs_logprob_diff", mismatch)
	}
	restored, err := d.trainer.Restore(ctx, request)
	if err != nil {
		return err
	}
	if restored.Version != a.fromVersion {
		return backend.Errorf(backend.CodeInvalid, "the trainer restored version %d, and the log expects %d from %q", restored.Version, a.fromVersion, a.from)
	}
	d.version, d.checkpointBytes = restored.Version, restored.CheckpointBytes
	if d.version < a.policy.Version {
		d.run.Logger.Info("replaying batches", "from", d.version, "to", a.policy.Version)
	}
	return nil
}

// occupant names another run that the trainer holds and that a bridge still serves. Two runs that restored one trainer
// in turn would spend their time on replays, until both failed.
func (d *driver) occupant(ctx context.Context) string {
	info, err := d.trainer.Info(ctx)
	if err != nil || info.Run == d.run.ID || bus.CheckRunID(info.Run) != nil {
		return ""
	}
	workers, _ := d.run.Log.Bus().Workers(ctx, info.Run) // without the broker this run trains nothing either
	if slices.ContainsFunc(workers, func(p bus.Presence) bool { return p.Service == serviceName && p.Declined == "" }) {
		return info.Run
	}
	return ""
}

// adopt takes over a trainer that outlived the last bridge, which saves a replay. That is safe
// when its weights have the name that the log records, or when it has taken the step that waits:
// it then repeats its answer only to that very batch.
func (d *driver) adopt(ctx context.Context, a action) bool {
	info, err := d.trainer.Info(ctx)
	if err != nil || info.Run != d.run.ID {
		return false
	}
	d.version = a.policy.Version
	if a.batch != nil && info.Version == d.version+1 {
		return true
	}
	policy, err := d.trainer.Publish(ctx, d.at())
	return err == nil && policy.Adapter == a.policy.Adapter
}

func (d *driver) publishStart(ctx context.Context) (*messages.Ready, error) {
	metrics := map[string]float64{}
	if d.run.Start.Recipe == messages.RecipeSFT {
		if err := d.checkRows(ctx); err != nil {
			return nil, err
		}
		if err := d.validate(ctx, false, metrics); err != nil {
			return nil, err
		}
	}
	policy, err := d.trainer.Publish(ctx, d.at())
	return &messages.Ready{Policy: policy, CheckpointBytes: d.checkpointBytes, Metrics: metrics}, err
}

// replay takes a recorded step again, with the settings that it had then, and publishes nothing.
func (d *driver) replay(ctx context.Context, a action) (err error) {
	c, recorded := d.run.Config, a.batch.Taken.Metrics
	if a.batch.Config != d.run.Start.Config {
		if c, err = config.Parse([]byte(a.batch.Config)); err != nil {
			return err
		}
	}
	request, metrics, err := d.request(ctx, c, a.batch, recorded[learningRate])
	if err != nil {
		return err
	}
	if metrics[lostTokens] != recorded[lostTokens] {
		return backend.Errorf(backend.CodeInvalid, "batch %d cannot be replayed: the broker has lost tokens that it was trained on", a.batch.Step)
	}
	return d.step(ctx, request, metrics)
}

func (d *driver) step(ctx context.Context, request backend.StepRequest, metrics map[string]float64) error {
	stepped, err := d.trainer.Step(ctx, request)
	if err != nil {
		return err
	}
	if stepped.Version != request.Step+1 {
		return backend.Errorf(backend.CodeInternal, "the trainer answered step %d with version %d", request.Step, stepped.Version)
	}
	d.version = stepped.Version
	maps.Copy(metrics, stepped.Metrics)
	metrics[learningRate] = request.Optimizer.LearningRate
	return nil
}

func (d *driver) train(ctx context.Context, a action) (_ *messages.Step, err error) {
	c, began := d.run.Config, time.Now()
	fact := &messages.Step{Step: a.batch.Step}
	lap := func(name string) {
		fact.Metrics["time/"+name+"_seconds"], began = time.Since(began).Seconds(), time.Now()
	}
	var request backend.StepRequest
	if request, fact.Metrics, err = d.request(ctx, c, a.batch, c.Training.LearningRateAt(a.batch.Step, a.planned)); err != nil {
		return nil, err
	}
	lap("load")
	if err := d.step(ctx, request, fact.Metrics); err != nil {
		return nil, err
	}
	lap("train")
	if a.batch.Rows != nil {
		if err := d.validate(ctx, a.batch.Last, fact.Metrics); err != nil {
			return nil, err
		}
		lap("validate")
	}
	// A prune that is still under way would delete the new adapter.
	d.awaitPrune()
	if fact.Policy, err = d.trainer.Publish(ctx, d.at()); err != nil {
		return nil, err
	}
	lap("publish")
	if a.checkpoint {
		fact.Checkpoint, err = d.checkpoint(ctx, a.keep)
		lap("checkpoint")
	}
	return fact, err
}

func (d *driver) checkpoint(ctx context.Context, keep bool) (*messages.Checkpoint, error) {
	saved, err := d.trainer.Checkpoint(ctx, d.at())
	saved.Version, saved.Keep = d.version, keep
	return &saved, err
}
