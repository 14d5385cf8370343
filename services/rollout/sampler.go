package rollout

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/worker"
)

const (
	healthEvery   = 250 * time.Millisecond
	healthTimeout = 10 * time.Second
)

// sampler is a run's backend as episodes use it. It rides out a blip within a call, and after an outage it holds new
// episodes back until the backend is healthy, so that the outage does not use up their tries.
type sampler struct {
	backend.Backend
	run    *worker.Run
	render func(context.Context, backend.RenderRequest) (backend.Rendered, error)
	extend func(context.Context, backend.ExtendRequest) (backend.Rendered, error)
	sample func(context.Context, *exchange) (struct{}, error)

	suspect atomic.Bool
	// probing lets one episode ask for all. It guards the times after it.
	probing            chan struct{}
	healthy, downSince time.Time
}

func newSampler(b backend.Backend, run *worker.Run) *sampler {
	s := &sampler{Backend: b, run: run, probing: make(chan struct{}, 1)}
	retry := worker.Retry(2, 200*time.Millisecond, func(err error) bool {
		unavailable := backend.CodeOf(err) == backend.CodeUnavailable
		if unavailable {
			s.suspect.Store(true)
		}
		return unavailable
	})
	s.render = worker.Wrap(b.Render, worker.Measure("render"), retry)
	s.extend = worker.Wrap(b.Extend, worker.Measure("extend"), retry)
	s.sample = worker.Wrap(func(ctx context.Context, x *exchange) (none struct{}, err error) {
		x.sample, err = b.Sample(ctx, x.request)
		return none, err
	}, worker.Measure("sample"), retry)
	return s
}

func (s *sampler) Render(ctx context.Context, r backend.RenderRequest) (backend.Rendered, error) {
	return s.render(ctx, r)
}

func (s *sampler) Extend(ctx context.Context, r backend.ExtendRequest) (backend.Rendered, error) {
	return s.extend(ctx, r)
}

func (s *sampler) Sample(ctx context.Context, r backend.SampleRequest) (backend.Sample, error) {
	x := &exchange{request: r}
	_, err := s.sample(ctx, x)
	return x.sample, err
}

// An exchange goes through the middleware by pointer, or each layer would keep copies on a waiting episode's stack.
type exchange struct {
	request backend.SampleRequest
	sample  backend.Sample
}

// info waits for a backend that is still starting.
func (s *sampler) info(ctx context.Context) (backend.Info, error) {
	limit := s.run.Config.Backend.StartTimeout.Duration()
	defer s.run.SetDeclined("")
	for began, said := time.Now(), false; ; said = true {
		asking, cancel := context.WithTimeout(ctx, time.Minute)
		info, err := s.Info(asking)
		cancel()
		switch {
		case err == nil:
			return info, nil
		case backend.CodeOf(err) == backend.CodeUnauthorized:
			return info, worker.Decline("the backend refuses this worker: %v", err)
		case time.Since(began) > limit:
			return info, fmt.Errorf("the backend has not answered for %s: %w", limit, err)
		case !said:
			s.run.SetDeclined("waiting for the backend: " + err.Error())
		}
		if err := bus.Sleep(ctx, healthEvery); err != nil {
			return info, err
		}
	}
}

// awaitHealth returns at once unless a call has failed here, or the attempt's earlier try failed anywhere. Once an
// outage has lasted for the queue's timeout, episodes go ahead, and their failures end the run.
func (s *sampler) awaitHealth(ctx context.Context, retried bool) error {
	if !retried && !s.suspect.Load() {
		return nil
	}
	asked := time.Now()
	select {
	case s.probing <- struct{}{}:
		defer func() { <-s.probing }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	for s.healthy.Before(asked) {
		probe, cancel := context.WithTimeout(ctx, healthTimeout)
		err := s.Health(probe)
		cancel()
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err == nil:
			if !s.downSince.IsZero() {
				s.run.Logger.Info("the backend is healthy again")
				s.run.SetDeclined("")
			}
			s.healthy, s.downSince = time.Now(), time.Time{}
			s.suspect.Store(false)
			return nil
		case s.downSince.IsZero():
			s.downSince = time.Now()
			s.run.Logger.Warn("the backend is not healthy; episodes wait for it", "error", err)
			s.run.SetDeclined("waiting for the backend: " + err.Error())
		case time.Since(s.downSince) > s.run.Config.Rollout.QueueTimeout.Duration():
			return nil
		}
		if err := bus.Sleep(ctx, healthEvery); err != nil {
			return err
		}
	}
	return nil
}
