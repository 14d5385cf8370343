package remote

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Handler serves a Go backend's contracts. With a token, every route but /health needs it.
func Handler(b backend.Backend, token string) http.Handler {
	s := &sampling{backend: b, adapters: map[string]messages.Policy{}}
	routes := map[string]http.HandlerFunc{
		"GET /v1/info":                 route(func(ctx context.Context, _ struct{}) (backend.Info, error) { return b.Info(ctx) }),
		"POST /v1/render":              route(b.Render),
		"POST /v1/render/extend":       route(b.Extend),
		"POST /v1/render/decode":       route(b.Decode),
		"POST /v1/render/mark":         route(b.Mark),
		"POST /v1/completions":         route(s.complete),
		"GET /v1/models":               route(s.list),
		"POST /v1/load_lora_adapter":   route(s.load),
		"POST /v1/unload_lora_adapter": route(s.unload),
		"POST /v1/train/restore":       route(b.Restore),
		"POST /v1/train/step":          route(b.Step),
		"POST /v1/train/score":         route(b.Score),
		"POST /v1/train/publish":       route(b.Publish),
		"POST /v1/train/checkpoint":    route(b.Checkpoint),
		"POST /v1/train/prune":         route(s.prune),
	}
	mux := http.NewServeMux()
	mux.Handle("GET /health", route(func(ctx context.Context, none struct{}) (struct{}, error) { return none, b.Health(ctx) }))
	for pattern, serve := range routes {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if token != "" && subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+token)) != 1 {
				refuse(w, backend.Errorf(backend.CodeUnauthorized, "the token is wrong; set ROLLMILL_MODEL_TOKEN to the model server's"))
				return
			}
			serve(w, r)
		})
	}
	return mux
}

// NewServer returns a server of Handler that speaks HTTP/1 and HTTP/2 without TLS.
func NewServer(b backend.Backend, token string) *http.Server {
	protocols := new(http.Protocols)
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler: Handler(b, token), Protocols: protocols, ReadHeaderTimeout: 30 * time.Second,
		// Go's server looks through a connection's streams for each frame that it writes, so more connections cost less.
		HTTP2: &http.HTTP2Config{MaxConcurrentStreams: 512},
	}
}

func route[In, Out any](serve func(context.Context, In) (Out, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in In
		if r.Method == http.MethodPost {
			if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBody)).Decode(&in); err != nil {
				refuse(w, backend.Errorf(backend.CodeInvalid, "%s: %v", r.URL.Path, err))
				return
			}
		}
		out, err := serve(r.Context(), in)
		var body []byte
		if err == nil {
			body, err = json.Marshal(out)
		}
		if err != nil {
			refuse(w, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(body)
	}
}

func refuse(w http.ResponseWriter, err error) {
	refusal, ok := errors.AsType[*backend.Error](err)
	if !ok || statuses[refusal.Code] == 0 {
		refusal = &backend.Error{Code: backend.CodeInternal, Message: err.Error()}
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(statuses[refusal.Code])
	_ = json.NewEncoder(w).Encode(map[string]any{"error": refusal})
}

// sampling keeps, as vLLM does, the adapters that clients have loaded.
type sampling struct {
	backend  backend.Backend
	mu       sync.RWMutex
	adapters map[string]messages.Policy
}

type adapterRequest struct {
	Name string `json:"lora_name"`
	Path string `json:"lora_path"`
}

func (s *sampling) load(_ context.Context, r adapterRequest) (none struct{}, _ error) {
	if _, err := os.Stat(r.Path); err != nil {
		return none, backend.Errorf(backend.CodeUnknownAdapter, "%v", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.adapters[r.Name] = messages.Policy{Adapter: r.Name, Path: r.Path}
	return none, nil
}

func (s *sampling) unload(_ context.Context, r adapterRequest) (none struct{}, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.adapters, r.Name)
	return none, nil
}

func (s *sampling) prune(ctx context.Context, r backend.PruneRequest) (none struct{}, _ error) {
	if err := s.backend.Prune(ctx, r); err != nil {
		return none, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for name := range s.adapters {
		if r.Drops(name) {
			delete(s.adapters, name)
		}
	}
	return none, nil
}

func (s *sampling) list(context.Context, struct{}) (any, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	models := []map[string]string{}
	for name := range s.adapters {
		models = append(models, map[string]string{"id": name, "object": "model"})
	}
	return map[string]any{"object": "list", "data": models}, nil
}

type completionRequest struct {
	completionSettings
	Prompt messages.IDs `json:"prompt"`
}

func (s *sampling) complete(ctx context.Context, r completionRequest) (any, error) {
	s.mu.RLock()
	policy, loaded := s.adapters[r.Model]
	s.mu.RUnlock()
	if !loaded {
		info, err := s.backend.Info(ctx)
		if err != nil {
			return nil, err
		}
		if r.Model != "" && r.Model != info.Model {
			policy.Adapter = r.Model
		}
	}
	sample, err := s.backend.Sample(ctx, backend.SampleRequest{
		Policy: policy, Prompt: r.Prompt, Images: r.Images, MaxTokens: r.MaxTokens,
		Temperature: r.Temperature, TopP: r.TopP, TopK: r.TopK, Seed: r.Seed, Stop: r.Stop,
	})
	finish := "stop"
	if sample.Truncated {
		finish = "length"
	}
	return map[string]any{"choices": []map[string]any{{
		"index": 0, "text": sample.Text, "token_ids": sample.IDs, "finish_reason": finish,
		"logprobs": map[string]any{"token_logprobs": sample.Logprobs},
	}}}, err
}
