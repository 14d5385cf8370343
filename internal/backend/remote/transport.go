// Package remote carries the backend contracts over HTTP: a client for our model server and for a
// user's own, a fleet of vLLM or SGLang samplers, and a handler that serves a Go backend.
package remote

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"github.com/rollmill/rollmill/internal/backend"
)

// maxBody bounds a request or a reply. A step of 60 million tokens fits.
const maxBody = 1 << 30

const writeBuffer = 16 << 10

// endpoint is one server.
type endpoint struct {
	url string
	// name is the URL without its password, for messages.
	name      string
	transport *http.Transport
	// All requests share these, and the transport only reads them.
	header, postHeader http.Header
}

var (
	http1Transport = sync.OnceValue(func() *http.Transport { return newTransport(false) })
	h2cTransport   = sync.OnceValue(func() *http.Transport { return newTransport(true) })
)

// keepAlive notices in half a minute that a sampler's machine is gone, while a sample may rightly take much longer.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 5 * time.Second, Count: 3}

func newTransport(h2c bool) *http.Transport {
	t := &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: 10 * time.Second, KeepAliveConfig: keepAlive}).DialContext,
		TLSHandshakeTimeout: 10 * time.Second,
		ForceAttemptHTTP2:   true,
		DisableCompression:  true,
		MaxIdleConnsPerHost: 4096,
		// Below the five seconds after which vLLM's server closes an idle connection.
		IdleConnTimeout: 4 * time.Second,
		ReadBufferSize:  16 << 10,
		WriteBufferSize: writeBuffer,
	}
	if h2c {
		t.Protocols = new(http.Protocols)
		t.Protocols.SetUnencryptedHTTP2(true)
		// A burst of first requests would otherwise dial one connection each.
		t.MaxConnsPerHost = 64
	}
	return t
}

// newEndpoint takes an http, https or h2c URL. h2c is HTTP/2 without TLS, which keeps many
// thousands of calls in flight on a few connections.
func newEndpoint(address, token string) (*endpoint, error) {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || (u.Scheme != "http" && u.Scheme != "https" && u.Scheme != "h2c") {
		return nil, fmt.Errorf("%q is not a server's URL; write it as http://host:port", address)
	}
	u.Path = strings.TrimSuffix(strings.TrimSuffix(u.Path, "/"), "/v1")
	e := &endpoint{name: u.Redacted(), transport: http1Transport(), header: http.Header{}}
	if u.Scheme == "h2c" {
		u.Scheme, e.transport = "http", h2cTransport()
	}
	if token != "" {
		e.header.Set("Authorization", "Bearer "+token)
	} else if u.User != nil {
		password, _ := u.User.Password()
		(&http.Request{Header: e.header}).SetBasicAuth(u.User.Username(), password)
	}
	e.postHeader = e.header.Clone()
	e.postHeader.Set("Content-Type", "application/json")
	u.User = nil
	e.url = u.String()
	return e, nil
}

// send makes one request and gives a successful reply's body to read, which must not keep it. It follows no redirect.
func (e *endpoint) send(ctx context.Context, method, path string, body payload, read func([]byte) error) error {
	request, err := e.request(ctx, method, path, body)
	if err != nil {
		return err
	}
	response, err := e.transport.RoundTrip(request)
	if err != nil {
		return e.unreachable(ctx, err)
	}
	return e.receive(ctx, path, response, read)
}

func (e *endpoint) request(ctx context.Context, method, path string, body payload) (*http.Request, error) {
	request, err := http.NewRequestWithContext(ctx, method, e.url+path, nil)
	if err != nil {
		return nil, err
	}
	if body != nil {
		request.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(body.open()), nil }
		request.Body, request.ContentLength = io.NopCloser(body.open()), body.size()
	}
	if request.Header = e.header; method == http.MethodPost {
		request.Header = e.postHeader
	}
	return request, nil
}

var replyBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (e *endpoint) receive(ctx context.Context, path string, response *http.Response, read func([]byte) error) error {
	defer response.Body.Close()
	reply := replyBuffers.Get().(*bytes.Buffer)
	defer replyBuffers.Put(reply)
	reply.Reset()
	if _, err := reply.ReadFrom(io.LimitReader(response.Body, maxBody)); err != nil {
		return e.unreachable(ctx, err)
	}
	if response.StatusCode/100 != 2 {
		return e.refusal(path, response.StatusCode, reply.Bytes())
	}
	if read == nil {
		return nil
	}
	if err := read(reply.Bytes()); err != nil {
		return backend.Errorf(cmp.Or(backend.CodeOf(err), backend.CodeInternal), "%s%s: %v", e.name, path, err)
	}
	return nil
}

// call posts in as JSON, or makes a GET if in is nil, and decodes the reply into out, if any.
func (e *endpoint) call(ctx context.Context, path string, in, out any) error {
	method := http.MethodPost
	body, encoded := in.(payload)
	if in == nil {
		method = http.MethodGet
	} else if !encoded {
		data, err := json.Marshal(in)
		if err != nil {
			return backend.Errorf(backend.CodeInvalid, "%s: %v", path, err)
		}
		body = whole(data)
	}
	switch out := out.(type) {
	case nil:
		return e.send(ctx, method, path, body, nil)
	case interface{ read([]byte) error }:
		return e.send(ctx, method, path, body, out.read)
	}
	return e.send(ctx, method, path, body, func(reply []byte) error { return json.Unmarshal(reply, out) })
}

func (e *endpoint) health(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	err := e.call(limited, "/health", nil, nil)
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		return backend.Errorf(backend.CodeUnavailable, "%s does not answer its health check", e.name)
	}
	return err
}

func (e *endpoint) unreachable(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return fmt.Errorf("waiting for %s: %w", e.name, ctx.Err())
	}
	return backend.Errorf(backend.CodeUnavailable, "%s cannot be reached: %v", e.name, err)
}

// statuses gives the HTTP status of each code.
var statuses = map[backend.Code]int{
	backend.CodeInvalid:        http.StatusBadRequest,
	backend.CodeTooLong:        http.StatusBadRequest,
	backend.CodeUnauthorized:   http.StatusUnauthorized,
	backend.CodeUnknownAdapter: http.StatusNotFound,
	backend.CodeMissingImages:  http.StatusConflict,
	backend.CodeFenced:         http.StatusConflict,
	backend.CodeNotRestored:    http.StatusConflict,
	backend.CodeWrongVersion:   http.StatusConflict,
	backend.CodeNonFinite:      http.StatusUnprocessableEntity,
	backend.CodeInternal:       http.StatusInternalServerError,
	backend.CodeUnavailable:    http.StatusServiceUnavailable,
}

// refusal reads our own errors, and gives a code to those of vLLM, SGLang and proxies.
func (e *endpoint) refusal(path string, status int, body []byte) error {
	var ours struct{ Error *backend.Error }
	if json.Unmarshal(body, &ours) == nil && ours.Error != nil && statuses[ours.Error.Code] != 0 {
		if ours.Error.Code == backend.CodeUnauthorized {
			ours.Error.Message = fmt.Sprintf("%s: %s", e.name, ours.Error.Message)
		}
		return ours.Error
	}
	text := string(body)
	for _, key := range []string{"detail", "error_message", "message", "error.message"} {
		text = cmp.Or(gjson.GetBytes(body, key).String(), text)
	}
	lower := strings.ToLower(text)
	code := backend.CodeInternal
	switch {
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		code = backend.CodeUnauthorized
	case status == http.StatusTooManyRequests, status == http.StatusRequestTimeout, status > http.StatusNotImplemented:
		code = backend.CodeUnavailable
	case status == http.StatusNotFound && strings.Contains(lower, "does not exist"),
		strings.Contains(lower, "never been loaded"), strings.Contains(lower, "not loaded"):
		code = backend.CodeUnknownAdapter
	case strings.Contains(lower, "context length"), strings.Contains(lower, "maximum model length"):
		code = backend.CodeTooLong
	case status == http.StatusBadRequest, status == http.StatusUnprocessableEntity, status == http.StatusRequestEntityTooLarge:
		code = backend.CodeInvalid
	}
	return backend.Errorf(code, "%s%s answered %d: %.500s", e.name, path, status, strings.TrimSpace(text))
}
