package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/proc"
	"github.com/rollmill/rollmill/services/rollout/play"
)

const portMark = "{port}"

// Server is the server at runtime.config.url. With runtime.config.command the worker starts it, and starts it again
// when it has died.
type Server struct {
	// Client sends the configured bearer token.
	Client *http.Client
	// Turn is for a server that can play only one episode at a time. Whoever plays holds its one place.
	Turn chan struct{}

	env    play.Env
	key    string
	users  int
	ctx    context.Context
	cancel context.CancelFunc

	starting chan struct{}
	url      string
	process  atomic.Pointer[proc.Process]
	output   proc.Tail
}

// An eval set usually inherits the training environment's server, and two could not share its port.
var shared = struct {
	sync.Mutex
	servers map[string]*Server
}{servers: map[string]*Server{}}

// Open returns an environment's server, once it answers if the worker is the one to start it.
func Open(ctx context.Context, env play.Env) (*Server, error) {
	c := env.Runtime.Config
	client, err := Client(c.APIKeyEnv)
	if err != nil {
		return nil, err
	}
	key := fmt.Sprintf("%q %q %q %q", env.Folder.Dir, c.URL, c.APIKeyEnv, c.Command)
	shared.Lock()
	s := shared.servers[key]
	if s == nil {
		s = &Server{Client: client, Turn: make(chan struct{}, 1), env: env, key: key, url: overHTTP(c.URL), starting: make(chan struct{}, 1)}
		s.ctx, s.cancel = context.WithCancel(context.Background())
		shared.servers[key] = s
	}
	s.users++
	shared.Unlock()
	if _, err := s.URL(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func overHTTP(address string) string {
	if rest, ok := strings.CutPrefix(address, "ws"); ok {
		return "http" + rest
	}
	return address
}

// Close stops a server that the worker started, once no environment uses it.
func (s *Server) Close() error {
	shared.Lock()
	defer shared.Unlock()
	if s.users--; s.users == 0 {
		delete(shared.servers, s.key)
		if process := s.process.Load(); process != nil {
			process.Stop(5 * time.Second)
		}
		s.cancel()
	}
	return nil
}

// URL returns the server's address, after starting the server if need be.
func (s *Server) URL(ctx context.Context) (string, error) {
	if len(s.env.Runtime.Config.Command) == 0 {
		return s.url, nil
	}
	select {
	case s.starting <- struct{}{}:
		defer func() { <-s.starting }()
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
	if process := s.process.Load(); process != nil {
		select {
		case <-process.Done():
			s.env.Logger.Warn("the runtime's server has exited; starting it again", "error", s.withOutput(process.Wait()))
		default:
			return s.url, nil
		}
	}
	if err := s.start(ctx); err != nil {
		return "", s.withOutput(fmt.Errorf("start %s: %w", strings.Join(s.env.Runtime.Config.Command, " "), err))
	}
	return s.url, nil
}

// Explain adds the end of the server's output to a request's failure. A server that is dying gets a moment to finish,
// so that its last words are there and the next episode starts a new one.
func (s *Server) Explain(ctx context.Context, err error) error {
	if process := s.process.Load(); process != nil {
		select {
		case <-process.Done():
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	return s.withOutput(err)
}

func (s *Server) withOutput(err error) error {
	if output := s.output.String(); output != "" {
		return errors.Join(err, errors.New("the server's output ends with:\n"+proc.Redact(output, s.env.Config.Bundle.Secrets)))
	}
	return err
}

func (s *Server) start(ctx context.Context) (err error) {
	c := s.env.Runtime.Config
	s.process.Store(nil)
	s.url = cmp.Or(overHTTP(c.URL), "http://127.0.0.1:"+portMark)
	if strings.Contains(s.url, portMark) {
		ports, err := proc.FreePorts(1)
		if err != nil {
			return err
		}
		s.url = strings.ReplaceAll(s.url, portMark, ports[0])
	}
	address, err := url.Parse(s.url)
	if err != nil {
		return err
	}
	health := address.Scheme + "://" + address.Host + "/health"
	if s.answers(ctx, health) {
		return fmt.Errorf("another server already answers at %s; write %s for the port in url, or leave out command to use that server", address.Host, portMark)
	}
	args := slices.Clone(c.Command)
	for i := range args {
		args[i] = strings.ReplaceAll(args[i], portMark, address.Port())
	}
	process, err := proc.Start(s.ctx, proc.Command{
		Args: args, Dir: s.env.Folder.Dir, Env: slices.Concat(s.env.Environ, []string{"HOST=" + address.Hostname(), "PORT=" + address.Port()}),
		Stdout: &s.output, Stderr: &s.output,
	})
	if err != nil {
		return err
	}
	limit := s.env.Config.Rollout.SetupTimeout.Duration()
	ctx, cancel := context.WithTimeoutCause(ctx, limit,
		fmt.Errorf("nothing answered at %s within %s; the server must listen on the port in $PORT, or in an argument written %s", health, limit, portMark))
	defer cancel()
	for !s.answers(ctx, health) {
		select {
		case <-process.Done():
			return cmp.Or(process.Wait(), errors.New("it exited before it answered"))
		default:
		}
		if bus.Sleep(ctx, 100*time.Millisecond) != nil {
			process.Stop(0)
			return context.Cause(ctx)
		}
	}
	s.process.Store(process)
	return nil
}

// answers reports whether a server is up. One that has no such route, or no GET at all, is.
func (s *Server) answers(ctx context.Context, health string) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	response, _, err := s.Do(ctx, http.MethodGet, health, nil)
	return err == nil && (response.StatusCode < http.StatusInternalServerError || response.StatusCode == http.StatusNotImplemented)
}
