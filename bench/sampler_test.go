//go:build bench

package bench

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/remote"
	"github.com/rollmill/rollmill/internal/backend/sim"
	"github.com/rollmill/rollmill/internal/bus"
)

// cannedReply is a completion in vLLM's JSON, with ids and log-probabilities as long as a real model's.
func cannedReply(tokens int, word string) []byte {
	random := rand.New(rand.NewPCG(uint64(tokens), uint64(len(word))))
	var (
		ids, offsets []int
		logprobs     []float64
		pieces       []string
	)
	for i := range tokens {
		ids, offsets = append(ids, 300+random.IntN(48000)), append(offsets, 4*i)
		logprobs, pieces = append(logprobs, float64(float32(-random.ExpFloat64()))), append(pieces, fmt.Sprintf(" %03d", random.IntN(1000)))
	}
	pieces[tokens-1] = word
	body, _ := json.Marshal(map[string]any{
		"id": "cmpl-0", "object": "text_completion", "created": 0, "model": "sim",
		"usage": map[string]int{"prompt_tokens": promptTokens, "completion_tokens": tokens, "total_tokens": promptTokens + tokens},
		"choices": []any{map[string]any{
			"index": 0, "text": strings.Join(pieces, ""), "finish_reason": "stop", "token_ids": ids, "prompt_token_ids": slices.Repeat(ids, 1+promptTokens/tokens)[:promptTokens],
			"logprobs": map[string]any{"token_logprobs": logprobs, "tokens": pieces, "text_offset": offsets, "top_logprobs": nil},
		}},
	})
	return body
}

// cannedGroup is eight completions in the JSON of the vLLM server that comes with Atropos.
func cannedGroup(tokens int) []byte {
	random := rand.New(rand.NewPCG(1, 1))
	group := make([][][]map[int]float64, 8)
	for member := range group {
		for range tokens {
			group[member] = append(group[member], []map[int]float64{{300 + random.IntN(48000): float64(float32(-random.ExpFloat64()))}})
		}
	}
	return must(json.Marshal(object{"logprobs": group, "finish_reasons": slices.Repeat([]string{"stop"}, len(group))}))
}

// serveModel is a sampler that answers from a can after a delay, and a trainer that reads a step and learns nothing.
// GET /count gives the samples answered and the samples in flight.
func serveModel(w workload) error {
	debug.SetGCPercent(400) // It shares its cores with what is measured.
	model, replies := sim.New(sim.Options{}), [][]byte{cannedReply(w.Tokens, " yes"), cannedReply(w.Tokens, " no")}
	server, mux := remote.NewServer(model, ""), http.NewServeMux()
	var answered, flying atomic.Int64
	mux.Handle("/", server.Handler)
	mux.HandleFunc("GET /count", func(out http.ResponseWriter, _ *http.Request) { fmt.Fprint(out, answered.Load(), flying.Load()) })
	mux.HandleFunc("POST /v1/completions", func(out http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		flying.Add(1)
		defer flying.Add(-1)
		// A spread of a half either way, or all that began together would end together for ever.
		if w.Delay > 0 && bus.Sleep(r.Context(), w.Delay/2+rand.N(w.Delay)) != nil {
			return
		}
		out.Header().Set("Content-Type", "application/json")
		_, _ = out.Write(replies[rand.N(2)])
		answered.Add(1)
	})
	group := sync.OnceValue(func() []byte { return cannedGroup(w.Tokens) })
	mux.HandleFunc("POST /generate", func(out http.ResponseWriter, _ *http.Request) {
		out.Header().Set("Content-Type", "application/json")
		_, _ = out.Write(group())
		answered.Add(8)
	})
	mux.HandleFunc("POST /v1/train/step", func(out http.ResponseWriter, r *http.Request) {
		step, err := stepSettings(r.Body)
		began := time.Now() // Until it has the whole batch, the trainer is idle.
		stepped, stepErr := model.Step(r.Context(), step)
		if err != nil || stepErr != nil {
			http.Error(out, fmt.Sprint(err, stepErr), http.StatusInternalServerError)
			return
		}
		time.Sleep(time.Until(began.Add(w.Step)))
		_ = json.NewEncoder(out).Encode(stepped)
	})
	server.Handler = mux
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(listener.Addr())
	return server.Serve(listener)
}

// stepSettings reads a step and decodes all but its sequences, which come last. A real trainer would not decode them on
// the cores that are being measured.
func stepSettings(body io.Reader) (step backend.StepRequest, err error) {
	start, err := io.ReadAll(io.LimitReader(body, 4096))
	settings, _, _ := bytes.Cut(start, []byte(`,"sequences":`))
	_, rest := io.Copy(io.Discard, body)
	return step, errors.Join(err, rest, json.Unmarshal(append(settings, '}'), &step))
}
