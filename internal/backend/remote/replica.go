package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/pkg/messages"
)

// dialect is one sampler's way to ask for a sample and to answer.
type dialect interface {
	// paths gives the route that samples, and the prefix of the routes that load and unload.
	paths() (sample, adapters string)
	request(model string, r *backend.SampleRequest) []byte
	reply(body []byte) (backend.Sample, error)
}

// replica is one sampler.
type replica struct {
	server  *endpoint
	dialect dialect
	model   string
	loads   singleflight.Group
}

// sample loads the adapter when the sampler does not know it, as after a restart.
func (p *replica) sample(ctx context.Context, r *backend.SampleRequest, out *backend.Sample) error {
	path, _ := p.dialect.paths()
	body := p.body(r)
	for loaded := false; ; loaded = true {
		err := p.server.send(ctx, http.MethodPost, path, body, func(reply []byte) error { return p.read(reply, r, out) })
		if loaded || backend.CodeOf(err) != backend.CodeUnknownAdapter {
			return err
		}
		if err := p.supply(ctx, &r.Policy, err); err != nil {
			return err
		}
	}
}

// body returns a request's JSON. Where it is large, or calls are many, it is not kept while the sampler works.
func (p *replica) body(r *backend.SampleRequest) payload {
	encode := func() []byte { return p.dialect.request(cmp.Or(r.Policy.Adapter, p.model), r) }
	data := encode()
	if len(data) <= writeBuffer && p.server.transport == http1Transport() {
		return whole(data) // HTTP/1 sends this in one write with its headers.
	}
	return &fleeting{length: len(data), first: data, encode: encode}
}

func (p *replica) read(reply []byte, r *backend.SampleRequest, out *backend.Sample) error {
	sample, err := p.dialect.reply(reply)
	if err == nil {
		err = checkSample(sample, r.MaxTokens)
	}
	if sample.Version = max(sample.Version, r.Policy.Version); err == nil {
		*out = sample
	}
	return err
}

// supply gives the sampler the policy that it has refused as unknown, or says why it cannot.
func (p *replica) supply(ctx context.Context, policy *messages.Policy, refusal error) error {
	switch {
	case policy.Adapter == "":
		return backend.Errorf(backend.CodeUnknownAdapter, "the sampler does not serve model.base_model, %s; start it with that model, or change the key (%v)", p.model, refusal)
	case policy.Path == "":
		return refusal
	}
	return p.load(ctx, *policy)
}

func (p *replica) load(ctx context.Context, policy messages.Policy) error {
	_, prefix := p.dialect.paths()
	loaded := p.loads.DoChan(policy.Adapter, func() (any, error) {
		// Other calls wait for this load, so it outlives the one that began it.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Minute)
		defer cancel()
		return nil, p.server.call(ctx, prefix+"/load_lora_adapter", map[string]string{"lora_name": policy.Adapter, "lora_path": policy.Path}, nil)
	})
	select {
	case <-ctx.Done():
		return ctx.Err()
	case result := <-loaded:
		switch err := result.Err; {
		case err == nil, strings.Contains(err.Error(), "already"):
			return nil
		case backend.CodeOf(err) == backend.CodeUnavailable:
			return err
		default:
			return backend.Errorf(backend.CodeUnknownAdapter, "the sampler cannot load the adapter at %s: %v; it must see "+
				"backend.checkpoint_dir at the same path, and allow adapters to be loaded while it runs", policy.Path, err)
		}
	}
}

// unload drops the run's adapters that are not kept. The sampler's own list says which it holds,
// so those that other workers loaded go too.
func (p *replica) unload(ctx context.Context, r backend.PruneRequest) error {
	var models struct{ Data []struct{ ID string } }
	if err := p.server.call(ctx, "/v1/models", nil, &models); err != nil {
		return err
	}
	_, prefix := p.dialect.paths()
	var errs []error
	for _, m := range models.Data {
		if r.Drops(m.ID) {
			errs = append(errs, p.server.call(ctx, prefix+"/unload_lora_adapter", map[string]string{"lora_name": m.ID}, nil))
		}
	}
	return errors.Join(errs...)
}

func checkSample(s backend.Sample, maxTokens int) error {
	// vLLM writes -9999 for minus infinity. Rounding can lift a certain token a little over zero.
	const sentinel, rounding = -9999, 1e-4
	switch {
	case len(s.IDs) == 0:
		return errors.New("the reply has no token ids; the sampler must support return_token_ids")
	case len(s.IDs) > maxTokens:
		return fmt.Errorf("the reply has %d tokens, over the %d asked for", len(s.IDs), maxTokens)
	case len(s.Logprobs) != len(s.IDs):
		return backend.Errorf(backend.CodeBadLogprobs, "the reply has %d log-probabilities for %d tokens", len(s.Logprobs), len(s.IDs))
	}
	for i, p := range s.Logprobs {
		if math.IsNaN(float64(p)) {
			return backend.Errorf(backend.CodeBadLogprobs, "the log-probability of token %d is null or NaN", i)
		} else if p <= sentinel || p > rounding {
			return backend.Errorf(backend.CodeBadLogprobs, "the log-probability of token %d is %v", i, p)
		}
	}
	return nil
}
