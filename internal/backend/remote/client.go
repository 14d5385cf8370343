package remote

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/rawjson"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Options say how to reach a server.
type Options struct {
	URL   string
	Token string
	// Model is the name that the server knows the base model by.
	Model string
	// Images supplies the pictures that the server lacks.
	Images backend.Images
}

// Client is a backend behind one URL.
type Client struct {
	server  *endpoint
	sampler *replica
	images  backend.Images
}

// New returns a client. It does not contact the server.
func New(o Options) (*Client, error) {
	server, err := newEndpoint(o.URL, o.Token)
	if err != nil {
		return nil, err
	}
	return &Client{server: server, sampler: &replica{server: server, dialect: completions{}, model: o.Model}, images: o.Images}, nil
}

// withImages makes a call, and makes it again after sending the pictures that the server asks for.
func (c *Client) withImages(ctx context.Context, call func() error) error {
	// A server may evict a picture between two rounds.
	const rounds = 4
	for round := 1; ; round++ {
		err := call()
		if backend.CodeOf(err) != backend.CodeMissingImages || c.images == nil || round == rounds {
			return err
		}
		if err := c.sendImages(ctx, err); err != nil {
			return err
		}
	}
}

func (c *Client) sendImages(ctx context.Context, refusal error) error {
	missing, _ := errors.AsType[*backend.Error](refusal)
	for _, digest := range missing.Images {
		if !digest.Valid() {
			return backend.Errorf(backend.CodeInternal, "%s asks for the picture %q, which is no digest", c.server.name, digest)
		}
		picture, err := c.images(ctx, digest)
		if err != nil {
			return fmt.Errorf("fetch the picture %s: %w", digest, err)
		}
		if err := c.server.send(ctx, http.MethodPut, "/v1/images/"+string(digest), whole(picture), nil); err != nil {
			return err
		}
	}
	return nil
}

func call[Out any](ctx context.Context, c *Client, path string, in any) (out Out, err error) {
	err = c.withImages(ctx, func() error { return c.server.call(ctx, path, in, &out) })
	return out, err
}

// Info implements backend.Backend.
func (c *Client) Info(ctx context.Context) (backend.Info, error) {
	return call[backend.Info](ctx, c, "/v1/info", nil)
}

// Health implements backend.Backend.
func (c *Client) Health(ctx context.Context) error { return c.server.health(ctx) }

// Render implements backend.Renderer.
func (c *Client) Render(ctx context.Context, r backend.RenderRequest) (backend.Rendered, error) {
	out, err := call[rendered](ctx, c, "/v1/render", r)
	return out.Rendered, err
}

// Extend implements backend.Renderer.
func (c *Client) Extend(ctx context.Context, r backend.ExtendRequest) (backend.Rendered, error) {
	out, err := call[rendered](ctx, c, "/v1/render/extend", r)
	return out.Rendered, err
}

// rendered reads itself, since a reply is mostly ids and each turn of an episode waits for one.
type rendered struct{ backend.Rendered }

func (r *rendered) read(body []byte) error {
	c := rawjson.New(body)
	for key := range c.Fields() {
		switch key {
		case "ids":
			r.IDs = rawjson.List(c, (*rawjson.Cursor).ID)
		case "images":
			r.Images = rawjson.List(c, func(c *rawjson.Cursor) messages.Digest { return messages.Digest(c.Text()) })
		case "tail":
			r.Tail = c.Text()
		case "rewrites":
			r.Rewrites = string(c.Skip()) == "true"
		default:
			c.Skip()
		}
	}
	return c.End()
}

// Decode implements backend.Renderer.
func (c *Client) Decode(ctx context.Context, r backend.DecodeRequest) (backend.Decoded, error) {
	if len(r.IDs) == 0 {
		return backend.Decoded{}, nil
	}
	return call[backend.Decoded](ctx, c, "/v1/render/decode", r)
}

// Mark implements backend.Renderer.
func (c *Client) Mark(ctx context.Context, r backend.RenderRequest) (backend.Marked, error) {
	return call[backend.Marked](ctx, c, "/v1/render/mark", r)
}

// Sample implements backend.Sampler.
func (c *Client) Sample(ctx context.Context, r backend.SampleRequest) (out backend.Sample, err error) {
	err = c.withImages(ctx, func() error { return c.sampler.sample(ctx, &r, &out) })
	return out, err
}

// Restore implements backend.Trainer.
func (c *Client) Restore(ctx context.Context, r backend.RestoreRequest) (backend.Restored, error) {
	return call[backend.Restored](ctx, c, "/v1/train/restore", r)
}

// Step implements backend.Trainer.
func (c *Client) Step(ctx context.Context, r backend.StepRequest) (backend.Stepped, error) {
	body, err := newStepBody(r)
	if err != nil {
		return backend.Stepped{}, backend.Errorf(backend.CodeInvalid, "step %d: %v", r.Step, err)
	}
	return call[backend.Stepped](ctx, c, "/v1/train/step", body)
}

// Score implements backend.Trainer.
func (c *Client) Score(ctx context.Context, r backend.ScoreRequest) (backend.Scored, error) {
	return call[backend.Scored](ctx, c, "/v1/train/score", r)
}

// Publish implements backend.Trainer.
func (c *Client) Publish(ctx context.Context, r backend.VersionRequest) (messages.Policy, error) {
	return call[messages.Policy](ctx, c, "/v1/train/publish", r)
}

// Checkpoint implements backend.Trainer.
func (c *Client) Checkpoint(ctx context.Context, r backend.VersionRequest) (messages.Checkpoint, error) {
	return call[messages.Checkpoint](ctx, c, "/v1/train/checkpoint", r)
}

// Prune implements backend.Trainer.
func (c *Client) Prune(ctx context.Context, r backend.PruneRequest) error {
	if r.Keep == nil {
		r.Keep = []string{}
	}
	return c.server.call(ctx, "/v1/train/prune", r, nil)
}
