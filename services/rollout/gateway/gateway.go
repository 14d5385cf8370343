// Package gateway serves the policy to agents in the dialects of OpenAI and Anthropic. Each episode has a key of
// its own, which says whose ledger a call belongs to.
package gateway

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/rollmill/rollmill/services/rollout/ledger"
)

// Options says where a gateway listens.
type Options struct {
	// Listen is a host and port. The default is a free port on loopback.
	Listen string
	// URL is the address that agents reach it by, without /v1. The default is the one it listens on.
	URL string
}

// Gateway is a worker's server. It listens from the first time that an episode needs it.
type Gateway struct {
	options Options

	mu       sync.RWMutex
	url      string
	server   *http.Server
	closed   bool
	sessions map[[sha256.Size]byte]*Session
}

// New returns a gateway that does not listen yet.
func New(o Options) *Gateway {
	return &Gateway{options: o, sessions: map[[sha256.Size]byte]*Session{}}
}

// Episode is what a session serves.
type Episode struct {
	// Generate's error is shown to the agent. A *Refusal or one of the ledger's limits tells it not to try again.
	Generate func(ctx context.Context, r ledger.Request) (*ledger.Reply, error)
	// Model is the name that /v1/models lists.
	Model string
	// Overridden hears of the sampling settings that a call gave and the run's replaced.
	Overridden func(parameters []string)
}

// Session is one episode's access to the gateway.
type Session struct {
	// Root is the base URL for Anthropic's clients. OpenAI's take URL.
	Root string
	// Key is dead once the session is closed.
	Key string

	gateway *Gateway
	episode Episode
	ctx     context.Context
	cancel  context.CancelFunc
	serving sync.WaitGroup

	mu        sync.Mutex
	routes    *http.ServeMux
	calls     map[[sha256.Size]byte]*call
	responses map[string]*stored
	memos     map[string]any
	refused   *Refusal
}

// Open gives an episode a key.
func (g *Gateway) Open(e Episode) (*Session, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.listen(); err != nil {
		return nil, err
	}
	s := &Session{Root: g.url, Key: "rm-" + rand.Text(), gateway: g, episode: e}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	g.sessions[sha256.Sum256([]byte(s.Key))] = s
	return s, nil
}

func (g *Gateway) listen() error {
	if g.closed {
		return errors.New("the gateway is closed")
	} else if g.server != nil {
		return nil
	}
	listener, err := net.Listen("tcp", cmp.Or(g.options.Listen, "127.0.0.1:0"))
	if err != nil {
		return fmt.Errorf("start the gateway: %w", err)
	}
	address := *listener.Addr().(*net.TCPAddr)
	if address.IP.IsUnspecified() {
		address.IP = net.IPv4(127, 0, 0, 1)
	}
	g.url = cmp.Or(strings.TrimSuffix(g.options.URL, "/"), "http://"+address.String())
	g.server = NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { g.serve(w, r, nil) }))
	go func() { _ = g.server.Serve(listener) }()
	return nil
}

// NewServer returns a server with the gateway's limits, for a session's handler on another listener.
func NewServer(h http.Handler) *http.Server {
	// Clients keep idle connections for seconds, so they close first and never send on one that we are closing.
	server := &http.Server{Handler: h, ReadHeaderTimeout: time.Minute, IdleTimeout: 15 * time.Minute, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	return server
}

// Close stops listening and drops every connection.
func (g *Gateway) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed = true; g.server != nil {
		_ = g.server.Close()
	}
}

// serve answers a request for the session whose key it holds. If only is set, no other session's key is accepted.
func (g *Gateway) serve(w http.ResponseWriter, r *http.Request, only *Session) {
	s := g.enter(r, only)
	if s == nil {
		dialectOf(r).refuse(w, &Refusal{Status: http.StatusUnauthorized, Code: "invalid_api_key",
			Message: "the key is not that of a running episode; use the one that this episode was given"})
		return
	}
	defer s.serving.Done()
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	// A client that stalls in the middle of a request or a reply must not hold up the episode's end.
	interrupted := make(chan struct{})
	stop := context.AfterFunc(s.ctx, func() {
		defer close(interrupted)
		cancel()
		control, deadline := http.NewResponseController(w), time.Now().Add(5*time.Second)
		_ = control.SetReadDeadline(deadline)
		_ = control.SetWriteDeadline(deadline)
	})
	defer func() {
		if !stop() {
			<-interrupted
		}
	}()
	s.route(w, r.WithContext(ctx))
}

func (g *Gateway) enter(r *http.Request, only *Session) *Session {
	bearer, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	g.mu.RLock()
	defer g.mu.RUnlock()
	for _, key := range []string{bearer, r.Header.Get("X-Api-Key")} {
		if s := g.sessions[sha256.Sum256([]byte(key))]; s != nil && (only == nil || s == only) {
			s.serving.Add(1)
			return s
		}
	}
	return nil
}

// endpoint returns a path without its /v1, which clients leave out or double when given each other's base URL.
func endpoint(r *http.Request) string {
	return strings.TrimPrefix(strings.TrimPrefix(r.URL.Path, "/v1"), "/v1")
}

func dialectOf(r *http.Request) dialect {
	switch path := endpoint(r); {
	case strings.HasPrefix(path, "/messages"):
		return anthropic{}
	case strings.HasPrefix(path, "/responses"):
		return responses{}
	}
	return chat{}
}

func (s *Session) route(w http.ResponseWriter, r *http.Request) {
	path := endpoint(r)
	if r.Method == http.MethodPost && (path == "/chat/completions" || path == "/responses" || path == "/messages") {
		s.generate(w, r, dialectOf(r))
		return
	}
	if r.Method == http.MethodGet && (path == "/models" || strings.HasPrefix(path, "/models/")) {
		s.models(w, strings.TrimPrefix(path[len("/models"):], "/"))
		return
	}
	s.mu.Lock()
	routes := s.routes
	s.mu.Unlock()
	if routes != nil {
		if _, pattern := routes.Handler(r); pattern != "" {
			routes.ServeHTTP(w, r)
			return
		}
	}
	s.refuse(w, dialectOf(r), &Refusal{Status: http.StatusNotFound, Code: "not_found", Message: fmt.Sprintf(
		"%s %.200s is not served; the gateway has POST /v1/chat/completions, /v1/responses and /v1/messages, and GET /v1/models", r.Method, r.URL.Path)})
}

// refuse answers a request that never reached the model, and remembers why.
func (s *Session) refuse(w http.ResponseWriter, d dialect, r *Refusal) {
	s.mu.Lock()
	s.refused = r
	s.mu.Unlock()
	d.refuse(w, r)
}

// Refused returns why the latest request that could not be read was refused, or nil. Agents often swallow that.
func (s *Session) Refused() *Refusal {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refused
}

// models answers with the fields of both dialects. Any name is a model.
func (s *Session) models(w http.ResponseWriter, name string) {
	id := cmp.Or(name, s.episode.Model)
	model := object{
		"id": id, "object": "model", "created": 0, "owned_by": "rollmill",
		"type": "model", "display_name": id, "created_at": "1970-01-01T00:00:00Z",
	}
	if name == "" {
		model = object{"object": "list", "data": []object{model}, "has_more": false, "first_id": id, "last_id": id}
	}
	_ = writeJSON(w, http.StatusOK, model)
}

// URL is the base URL for OpenAI's clients.
func (s *Session) URL() string { return s.Root + "/v1" }

// Environ returns the variables that point the usual clients at the session, for a gateway that they reach at root.
func (s *Session) Environ(root string) []string {
	return []string{
		"OPENAI_BASE_URL=" + root + "/v1", "OPENAI_API_BASE=" + root + "/v1", "OPENAI_API_KEY=" + s.Key,
		"ANTHROPIC_BASE_URL=" + root, "ANTHROPIC_API_BASE=" + root, "ANTHROPIC_API_KEY=" + s.Key,
	}
}

// Handle adds a route under the session's key. The pattern is an http.ServeMux's. A request's context ends when the
// session is closed.
func (s *Session) Handle(pattern string, h http.Handler) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.routes == nil {
		s.routes = http.NewServeMux()
	}
	s.routes.Handle(pattern, h)
}

// ServeHTTP serves this session alone, for example on a socket inside a sandbox.
func (s *Session) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.gateway.serve(w, r, s) }

// Close kills the key, cancels the calls in flight and waits for them.
func (s *Session) Close() {
	s.gateway.mu.Lock()
	delete(s.gateway.sessions, sha256.Sum256([]byte(s.Key)))
	s.gateway.mu.Unlock()
	s.cancel()
	s.serving.Wait()
}
