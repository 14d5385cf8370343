package remote_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/rollmill/rollmill/internal/backend"
	"github.com/rollmill/rollmill/internal/backend/remote"
	"github.com/rollmill/rollmill/internal/backend/sim"
	"github.com/rollmill/rollmill/pkg/messages"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func serve(t *testing.T, h http.Handler) string {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server.URL
}

func answering(t *testing.T, status int, body string) string {
	return serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}))
}

func fleet(kind string, urls ...string) *remote.Fleet {
	return must(remote.NewFleet(sim.New(sim.Options{}), remote.FleetOptions{Kind: kind, URLs: urls, Model: "sim", Rest: time.Hour}))
}

var request = backend.SampleRequest{Prompt: messages.IDs{1, 2}, MaxTokens: 4, Temperature: 0.6, Seed: 7}

func completion(logprobs string) string {
	return `{"choices": [{"text": "a\"b", "finish_reason": "length", "prompt_token_ids": [1, 2], "token_ids": [ 5 , 6 ], "logprobs": {"tokens": ["]", ","], "token_logprobs": ` + logprobs + `}}]}`
}

func TestBothDialectsAreReadExactly(t *testing.T) {
	want := backend.Sample{IDs: messages.IDs{5, 6}, Logprobs: messages.Floats{-0.10536052, -1.1920929e-07}, Text: `a"b`, Truncated: true}
	for kind, body := range map[string]string{
		"vllm":   completion("[-0.10536052286624908, -1.1920928955078125e-07]"),
		"sglang": `{"text": "a\"b", "meta_info": {"finish_reason": {"type": "length", "length": 2}, "output_token_logprobs": [[-0.10536052286624908, 5, null], [-1.1920928955078125e-07, 6, "x"]]}}`,
	} {
		if got, err := fleet(kind, answering(t, 200, body)).Sample(t.Context(), request); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", kind, got, err)
		}
	}
}

func TestABadLogprobIsNeverPatchedAndNamesTheSampler(t *testing.T) {
	for _, logprobs := range []string{"[-1, null]", "[NaN, -1]", "[-1, -9999.0]", "[-Infinity, -1]", "[-1]", "null", "[0.5, -1]", `["-1", -1]`} {
		url := answering(t, 200, completion(logprobs))
		_, err := must(remote.New(remote.Options{URL: url})).Sample(t.Context(), request)
		if backend.CodeOf(err) != backend.CodeBadLogprobs || !strings.Contains(err.Error(), url) {
			t.Errorf("%s: got %v", logprobs, err)
		}
	}
}

func TestOtherServersErrorsGetCodes(t *testing.T) {
	for _, test := range []struct {
		status int
		body   string
		want   backend.Code
	}{
		{400, `{"error": {"message": "This model's maximum context length is 8 tokens", "code": 400}}`, backend.CodeTooLong},
		{400, `{"detail": "top_p must be in (0, 1]"}`, backend.CodeInvalid},
		{404, `{"error": {"message": "The model x does not exist.", "code": 404}}`, backend.CodeUnknownAdapter},
		{401, `{"error": "Unauthorized"}`, backend.CodeUnauthorized},
		{502, `<html>Bad Gateway</html>`, backend.CodeUnavailable},
		{200, `{"choices": [{"finish_reason": "abort", "token_ids": [5]}]}`, backend.CodeUnavailable},
		{200, `{"choices": [{"finish_reason": "stop", "text": "no ids"}]}`, backend.CodeInternal},
		{200, `{"choices": [{"finish_reason": "stop", "token_ids": [5, 6`, backend.CodeInternal},
	} {
		if _, err := fleet("vllm", answering(t, test.status, test.body)).Sample(t.Context(), request); backend.CodeOf(err) != test.want {
			t.Errorf("%s: got %q (%v), want %q", test.body, backend.CodeOf(err), err, test.want)
		}
	}
}

func TestASamplerWithAnotherModelIsNamedAsSuch(t *testing.T) {
	url := serve(t, remote.Handler(sim.New(sim.Options{}), "secret"))
	_, err := must(remote.New(remote.Options{URL: url, Token: "secret", Model: "other"})).Sample(t.Context(), request)
	if err == nil || !strings.Contains(err.Error(), "does not serve model.base_model, other") {
		t.Errorf("got %v", err)
	}
}

func TestEverySamplingFieldIsSent(t *testing.T) {
	bodies := make(chan []byte, 1)
	url := serve(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { bodies <- must(io.ReadAll(r.Body)) }))
	_, _ = fleet("vllm", url+"/v1/").Sample(t.Context(), request)
	got := gjson.GetBytes(<-bodies, "[model,prompt,max_tokens,temperature,top_p,top_k,min_p,repetition_penalty,seed,logprobs,return_token_ids]").Raw
	if want := `["sim",[1,2],4,0.6,1,0,0,1,7,0,true]`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestTheServerNeedsItsToken(t *testing.T) {
	client := must(remote.New(remote.Options{URL: serve(t, remote.Handler(sim.New(sim.Options{}), "right")), Token: "wrong"}))
	if _, err := client.Info(t.Context()); backend.CodeOf(err) != backend.CodeUnauthorized || client.Health(t.Context()) != nil {
		t.Errorf("got %v", err)
	}
}

func TestMissingPicturesAreSent(t *testing.T) {
	digest := messages.DigestOf([]byte("picture"))
	var sent atomic.Value
	mux := http.NewServeMux()
	mux.HandleFunc("PUT /v1/images/"+string(digest), func(_ http.ResponseWriter, r *http.Request) { sent.Store(string(must(io.ReadAll(r.Body)))) })
	mux.HandleFunc("POST /v1/render", func(w http.ResponseWriter, _ *http.Request) {
		if sent.Load() == "picture" {
			fmt.Fprint(w, `{"ids": [3]}`)
			return
		}
		w.WriteHeader(http.StatusConflict)
		fmt.Fprintf(w, `{"error": {"code": "missing_images", "images": [%q]}}`, digest)
	})
	client := must(remote.New(remote.Options{URL: serve(t, mux), Images: func(context.Context, messages.Digest) ([]byte, error) { return []byte("picture"), nil }}))
	if got, err := client.Render(t.Context(), backend.RenderRequest{}); err != nil || !slices.Equal(got.IDs, messages.IDs{3}) {
		t.Errorf("got %+v, %v", got, err)
	}
	withPicture := request
	withPicture.Images = []messages.Digest{digest}
	if _, err := fleet("sglang", "http://127.0.0.1:1").Sample(t.Context(), withPicture); !backend.Permanent(err) {
		t.Errorf("a fleet took a picture: %v", err)
	}
}

// waiting is a sampler that holds each call until its context ends.
type waiting struct {
	backend.Backend
	began, ended chan struct{}
}

func (w waiting) Sample(ctx context.Context, _ backend.SampleRequest) (backend.Sample, error) {
	w.began <- struct{}{}
	<-ctx.Done()
	w.ended <- struct{}{}
	return backend.Sample{}, ctx.Err()
}

func newWaiting(calls int) waiting {
	return waiting{sim.New(sim.Options{}), make(chan struct{}, calls), make(chan struct{}, calls)}
}

func TestManyCallsShareFewConnectionsAndAreCancelled(t *testing.T) {
	const calls = 1000
	sampler := newWaiting(calls)
	server, listener := remote.NewServer(sampler, ""), must(net.Listen("tcp", "127.0.0.1:0"))
	var connections atomic.Int64
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	client := must(remote.New(remote.Options{URL: "h2c://" + listener.Addr().String()}))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for range calls {
		go func() { _, _ = client.Sample(ctx, request) }()
		<-sampler.began
	}
	cancel()
	for range calls {
		<-sampler.ended
	}
	if n := connections.Load(); n > 64 {
		t.Errorf("%d calls took %d connections", calls, n)
	}
}

func TestThousandsOfCallsAreOpenAtOnceAndAllAnswered(t *testing.T) {
	const calls = 3000
	var open atomic.Int64
	all := make(chan struct{})
	server := remote.NewServer(sim.New(sim.Options{}), "")
	// So few that the calls need more connections than are dialled at once, as 16,000 do behind a proxy.
	server.HTTP2.MaxConcurrentStreams = 24
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); gjson.GetBytes(body, "prompt").Raw != "[1,2]" {
			t.Errorf("got %s", body)
		}
		if open.Add(1) == calls {
			close(all)
		}
		select {
		case <-all:
			fmt.Fprint(w, completion("[-1, -2]"))
		case <-r.Context().Done():
		}
	})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	client := must(remote.New(remote.Options{URL: "h2c://" + listener.Addr().String()}))
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	ended := make(chan error, calls)
	for range calls {
		go func() {
			_, err := client.Sample(ctx, request)
			ended <- err
		}()
	}
	for range calls {
		if err := <-ended; err != nil {
			t.Fatalf("with %d open: %v", open.Load(), err)
		}
	}
}

func TestAPromptOfAnyIDsIsSentWholeAlsoAfterItsAdapterIsLoaded(t *testing.T) {
	r := request
	r.Policy, r.Prompt = messages.Policy{Adapter: "a", Path: "/a"}, messages.IDs{math.MaxInt32}
	for id := int32(0); id < 2e6; id += 1 + id/1000 {
		r.Prompt = append(r.Prompt, id, 999_999-id%3, 99_999+id%2)
	}
	var prompts []messages.IDs
	url := serve(t, http.HandlerFunc(func(w http.ResponseWriter, in *http.Request) {
		var body struct{ Prompt messages.IDs }
		if err := json.NewDecoder(in.Body).Decode(&body); err != nil || in.URL.Path != "/v1/completions" {
			return
		}
		if prompts = append(prompts, body.Prompt); len(prompts) == 1 {
			http.Error(w, "The model a does not exist.", http.StatusNotFound)
			return
		}
		fmt.Fprint(w, completion("[-1, -2]"))
	}))
	if _, err := must(remote.New(remote.Options{URL: url})).Sample(t.Context(), r); err != nil || !reflect.DeepEqual(prompts, []messages.IDs{r.Prompt, r.Prompt}) {
		t.Errorf("%d prompts arrived whole or not: %v", len(prompts), err)
	}
}

func TestAStepArrivesAsItWasGiven(t *testing.T) {
	for _, lengths := range [][]int{{}, {1}, {2, 30_000, 3, 4}} {
		want := backend.StepRequest{Step: 3, Sequences: []backend.Sequence{}}
		for i, n := range lengths {
			s := backend.NewSequence(slices.Repeat(messages.IDs{int32(70_000 + i)}, n))
			if s.Train(n-1, messages.Floats{-0.25}, 0.5, backend.Fresh); i == 2 {
				s.Images = []messages.Digest{messages.DigestOf(nil)}
			}
			want.Sequences = append(want.Sequences, s)
		}
		url := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var got backend.StepRequest
			body, _ := io.ReadAll(r.Body)
			if err := json.Unmarshal(body, &got); err != nil || r.ContentLength != int64(len(body)) || !reflect.DeepEqual(got, want) {
				t.Errorf("sequences of %v came as %.300s: %v", lengths, body, err)
			}
			fmt.Fprint(w, "{}")
		}))
		if _, err := must(remote.New(remote.Options{URL: url})).Step(t.Context(), want); err != nil {
			t.Error(err)
		}
	}
}

func TestAPasswordInTheURLIsSentAndNeverShown(t *testing.T) {
	url := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "me" || password != "p@ss" {
			t.Errorf("got %q and %q", user, password)
		}
		w.WriteHeader(http.StatusBadGateway)
	}))
	err := must(remote.New(remote.Options{URL: strings.Replace(url, "//", "//me:p%40ss@", 1)})).Health(t.Context())
	if err == nil || strings.Contains(err.Error(), "40ss") || strings.Contains(err.Error(), "p@ss") {
		t.Errorf("got %v", err)
	}
}

// replica is a sampler that can fail, and restart with no adapter loaded.
type replica struct {
	url     string
	mu      sync.Mutex
	handler http.Handler
	paths   []string
}

func newReplica(t *testing.T) *replica {
	r := new(replica)
	r.restart()
	r.url = serve(t, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r.mu.Lock()
		handler := r.handler
		r.paths = append(r.paths, request.URL.Path)
		r.mu.Unlock()
		handler.ServeHTTP(w, request)
	}))
	return r
}

func (r *replica) become(h http.Handler) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.handler = h
}

func (r *replica) restart() { r.become(remote.Handler(sim.New(sim.Options{}), "")) }

func (r *replica) count(path string) (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.paths {
		if p == path {
			n++
		}
	}
	return n
}

func TestAGroupStaysOnOneReplicaAndNewOnesGoToTheLeastLoaded(t *testing.T) {
	samplers := []waiting{newWaiting(32), newWaiting(32)}
	f := fleet("vllm", serve(t, remote.Handler(samplers[0], "")), serve(t, remote.Handler(samplers[1], "")))
	begin := func(affinity string) int {
		r := request
		r.Affinity = affinity
		go func() { _, _ = f.Sample(t.Context(), r) }()
		select {
		case <-samplers[0].began:
			return 0
		case <-samplers[1].began:
			return 1
		}
	}
	home := begin("group")
	for member := 1; member < 8; member++ {
		if begin("group") != home {
			t.Fatalf("member %d left its group's replica", member)
		}
	}
	for i := range 6 {
		if begin(fmt.Sprint("other", i)) == home {
			t.Fatalf("a new group went to the replica with 8 calls, not to the one with %d", i)
		}
	}
}

func TestAFailingReplicaIsPassedOverAndThenRested(t *testing.T) {
	good, bad := newReplica(t), newReplica(t)
	down := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
	bad.become(down)
	f := fleet("vllm", good.url, bad.url)
	for i := range 200 {
		r := request
		r.Affinity = fmt.Sprint(i)
		if _, err := f.Sample(t.Context(), r); err != nil {
			t.Fatal(err)
		}
	}
	if n := bad.count("/v1/completions"); n != 3 || f.Health(t.Context()) != nil {
		t.Errorf("the failing replica got %d calls, want 3; health: %v", n, f.Health(t.Context()))
	}
	good.become(down)
	if _, err := f.Sample(t.Context(), request); backend.CodeOf(err) != backend.CodeUnavailable || f.Health(t.Context()) == nil {
		t.Errorf("with no replica up: %v", err)
	}
}

func TestAdaptersAreLoadedAgainAfterARestartAndUnloadedWhenNotHeld(t *testing.T) {
	r := newReplica(t)
	f, ctx, fence := fleet("vllm", r.url), t.Context(), backend.Fence{Run: "r"}
	must(f.Restore(ctx, backend.RestoreRequest{Fence: fence, Dir: t.TempDir()}))
	adapted := request
	adapted.Policy = must(f.Publish(ctx, backend.VersionRequest{Fence: fence}))
	for loads := 1; loads <= 2; loads++ {
		r.restart()
		must(f.Sample(ctx, adapted))
		must(f.Sample(ctx, adapted))
		if n := r.count("/v1/load_lora_adapter"); n != loads {
			t.Fatalf("%d loads, want %d", n, loads)
		}
	}
	for unloads, keep := range [][]string{{adapted.Policy.Adapter}, nil} {
		if err := f.Prune(ctx, backend.PruneRequest{Fence: fence, Keep: keep}); err != nil || r.count("/v1/unload_lora_adapter") != unloads {
			t.Errorf("keeping %v: %d unloads, %v", keep, r.count("/v1/unload_lora_adapter"), err)
		}
	}
	if _, err := f.Sample(ctx, adapted); err == nil || !strings.Contains(err.Error(), "checkpoint_dir") {
		t.Errorf("an adapter that the sampler cannot see: %v", err)
	}
}
