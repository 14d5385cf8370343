package gateway

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/rollmill/rollmill/services/rollout/ledger"
)

// MaxRequestBytes bounds the body of a model call.
const MaxRequestBytes = 64 << 20

const maxRoleBytes = 128

// A dialect is one API's spelling of requests, replies and errors.
type dialect interface {
	read(s *Session, p *params) (*request, error)
	// whole returns the body of a reply that is not streamed.
	whole(a answer) object
	stream(out *stream, a answer)
	refuse(w http.ResponseWriter, r *Refusal)
	// interrupt reports an error on a stream that has begun.
	interrupt(out *stream, r *Refusal)
}

type request struct {
	ledger.Request
	model         string
	stream, usage bool
	// echo holds the parameters that the Responses API repeats in its reply.
	echo object
	// remember, if set, is given the answer before it is sent.
	remember func(a answer)
}

type answer struct {
	*ledger.Reply
	id      string
	request *request
}

// notes adds what no dialect has a field for.
func (a answer) notes(body object) object {
	if len(a.Malformed) > 0 {
		body["rollmill"] = object{"malformed_tool_calls": a.Malformed}
	}
	return body
}

// Refusal is an error that the agent's own request caused, and that it should not try again.
type Refusal struct {
	// Status defaults to 400.
	Status    int
	Code      string
	Parameter string
	Message   string
}

func (r *Refusal) Error() string { return r.Message }

func (r *Refusal) status() int { return cmp.Or(r.Status, http.StatusBadRequest) }

func refusalOf(err error) *Refusal {
	if r, ok := errors.AsType[*Refusal](err); ok {
		return r
	}
	switch {
	case errors.Is(err, ledger.ErrTokenLimit):
		return &Refusal{Code: "context_length_exceeded", Message: err.Error()}
	case errors.Is(err, ledger.ErrTurnLimit):
		return &Refusal{Code: "turn_limit_exceeded", Message: err.Error()}
	}
	return &Refusal{Status: http.StatusServiceUnavailable, Code: "episode_ended", Message: "the episode has ended: " + err.Error()}
}

func (s *Session) generate(w http.ResponseWriter, r *http.Request, d dialect) {
	body, err := readBody(w, r)
	if err != nil {
		s.refuse(w, d, &Refusal{Status: http.StatusRequestEntityTooLarge, Code: "request_too_large",
			Message: fmt.Sprintf("the request was cut short or is over the limit of %d MiB", MaxRequestBytes>>20)})
		return
	}
	request, err := s.parse(body, d)
	if err != nil {
		s.refuse(w, d, refusalOf(err))
		return
	}
	out := &stream{w: w}
	if request.stream {
		out.keepAlive()
	}
	retries, _ := strconv.Atoi(r.Header.Get("X-Stainless-Retry-Count"))
	c, err := s.call(r.Context(), body, retries > 0, request)
	begun := out.settle()
	switch {
	case err != nil && begun:
		d.interrupt(out, refusalOf(err))
		return
	case err != nil:
		d.refuse(w, refusalOf(err))
		return
	}
	a := answer{Reply: c.reply, id: c.id, request: request}
	if request.remember != nil {
		request.remember(a)
	}
	if err = r.Context().Err(); err == nil && request.stream {
		d.stream(out, a)
		err = out.flush()
	} else if err == nil {
		err = writeJSON(w, http.StatusOK, a.notes(d.whole(a)))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c.sent = c.sent || err == nil
	c.reply.SetDelivered(c.sent)
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	// The declared length is only the client's word, so it earns little room ahead.
	body := bytes.NewBuffer(make([]byte, 0, min(max(r.ContentLength, 0), 1<<20)+bytes.MinRead))
	_, err := body.ReadFrom(http.MaxBytesReader(w, r.Body, MaxRequestBytes))
	return body.Bytes(), err
}

func (s *Session) parse(body []byte, d dialect) (*request, error) {
	p, err := newParams(body)
	if err != nil {
		return nil, err
	}
	r, err := d.read(s, p)
	if err != nil {
		return nil, err
	}
	p.take("model", &r.model)
	p.take("stream", &r.stream)
	r.Role = r.model
	if len(r.Role) > maxRoleBytes {
		p.refuse("model", fmt.Sprintf("is longer than %d bytes", maxRoleBytes))
	}
	if err := p.finish(); err != nil {
		return nil, err
	}
	if len(p.overridden) > 0 && s.episode.Overridden != nil {
		s.episode.Overridden(p.overridden)
	}
	return r, nil
}

// A call is the latest answer to one request body.
type call struct {
	id    string
	done  chan struct{}
	reply *ledger.Reply
	sent  bool
}

// call samples a reply. The clients of OpenAI and Anthropic mark a retry, and a retry gets the reply that the first
// try may have lost on the way: sampling another would leave one in the record that the agent never saw.
func (s *Session) call(ctx context.Context, body []byte, retry bool, r *request) (*call, error) {
	key := sha256.Sum256(body)
	s.mu.Lock()
	earlier := s.calls[key]
	s.mu.Unlock()
	if retry && earlier != nil {
		select {
		case <-earlier.done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if earlier.reply != nil {
			earlier.reply.SetDelivered(true)
			return earlier, nil
		}
	}
	c := &call{id: rand.Text(), done: make(chan struct{})}
	defer close(c.done)
	s.mu.Lock()
	if s.calls == nil {
		s.calls = map[[sha256.Size]byte]*call{}
	}
	s.calls[key] = c
	s.mu.Unlock()

	var err error
	if c.reply, err = s.episode.Generate(ctx, r.Request); err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.calls[key] == c {
			delete(s.calls, key)
		}
	}
	return c, err
}
