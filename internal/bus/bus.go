// Package bus is all of Rollmill's use of NATS JetStream: each run's log and bulk stream, work queues, the object
// store, the run registry, leases, worker presence and the embedded broker.
//
// Calls that reach the broker outlast its restarts: they try again until their context ends or Patience has passed.
package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Options says how to reach a broker.
type Options struct {
	// URL is one address, or several with commas between them.
	URL string
	// Token, or User and Password, or CredsFile (a NATS credentials file) identifies the client.
	Token, User, Password, CredsFile string
	// CAFile verifies the broker; CertFile and KeyFile are the client's own certificate. Any of them turns TLS on.
	CAFile, CertFile, KeyFile string
	// Name labels the connection in the broker's monitoring.
	Name string
	// Replicas is the number of copies of what this client creates. The default is 3 on a cluster and otherwise 1.
	Replicas int
	// Logger gets changes in the connection. The default discards them.
	Logger *slog.Logger
}

// WithEnv fills the fields that are empty from NATS_URL, NATS_TOKEN, NATS_USER, NATS_PASSWORD, NATS_CREDS, NATS_CA,
// NATS_CERT and NATS_KEY, the variables that the nats command reads.
func (o Options) WithEnv(getenv func(string) string) Options {
	for name, field := range map[string]*string{
		"NATS_URL": &o.URL, "NATS_TOKEN": &o.Token, "NATS_USER": &o.User, "NATS_PASSWORD": &o.Password,
		"NATS_CREDS": &o.CredsFile, "NATS_CA": &o.CAFile, "NATS_CERT": &o.CertFile, "NATS_KEY": &o.KeyFile,
	} {
		if *field == "" {
			*field = getenv(name)
		}
	}
	return o
}

// Bus is a connection to a broker. It reconnects for ever, and is safe for concurrent use.
type Bus struct {
	nc       *nats.Conn
	js       jetstream.JetStream
	replicas int
	logger   *slog.Logger
	recent   [2 * followBatch]decoded

	mu          sync.Mutex
	reconnected chan struct{}
	feeds       map[string]*feed
	buckets     map[string]jetstream.KeyValue
	objects     jetstream.ObjectStore
}

// Connect dials the broker. It fails at once if the broker is absent or refuses the credentials.
func Connect(o Options) (*Bus, error) {
	b := &Bus{
		replicas: o.Replicas, logger: orDiscard(o.Logger),
		reconnected: make(chan struct{}), feeds: map[string]*feed{}, buckets: map[string]jetstream.KeyValue{},
	}
	var err error
	if b.nc, err = nats.Connect(o.URL, b.dialOptions(o)...); err != nil {
		hint := "check the address, or start a broker with `rollmill serve broker`"
		if errors.Is(err, nats.ErrAuthorization) {
			hint = "set NATS_TOKEN, NATS_USER and NATS_PASSWORD, or NATS_CREDS"
		}
		return nil, fmt.Errorf("connect to NATS at %s: %w; %s", Redact(o.URL), err, hint)
	}
	if b.js, err = jetstream.New(b.nc, jetstream.WithPublishAsyncTimeout(5*tryTimeout), jetstream.WithPublishAsyncMaxPending(1<<20)); err != nil {
		b.nc.Close()
		return nil, err
	}
	if b.replicas == 0 {
		if b.replicas = 1; b.nc.ConnectedClusterName() != "" {
			b.replicas = 3
		}
	}
	return b, nil
}

func (b *Bus) dialOptions(o Options) []nats.Option {
	opts := []nats.Option{
		nats.Name(o.Name), nats.Timeout(10 * time.Second),
		// Not the usual prefix, so that permissions can keep external graders from reading the services' replies.
		nats.CustomInboxPrefix("rollmill-inbox"),
		nats.MaxReconnects(-1), nats.ReconnectWait(250 * time.Millisecond), nats.IgnoreAuthErrorAbort(),
		// A write that was buffered for a broker that comes back with a shorter log would skip the fence's check.
		nats.ReconnectBufSize(-1),
		// A broker node that vanishes without closing its sockets is noticed in seconds, not minutes.
		nats.PingInterval(3 * time.Second), nats.MaxPingsOutstanding(3), nats.FlusherTimeout(10 * time.Second),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				b.logger.Warn("lost the broker; reconnecting", "error", err)
			}
		}),
		nats.ReconnectHandler(func(*nats.Conn) {
			b.logger.Info("reconnected to the broker")
			b.mu.Lock()
			defer b.mu.Unlock()
			close(b.reconnected)
			b.reconnected = make(chan struct{})
		}),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { b.logger.Warn("broker error", "error", err) }),
	}
	if o.Token != "" {
		opts = append(opts, nats.Token(o.Token))
	}
	if o.User != "" {
		opts = append(opts, nats.UserInfo(o.User, o.Password))
	}
	if o.CredsFile != "" {
		opts = append(opts, nats.UserCredentials(o.CredsFile))
	}
	if o.CAFile != "" {
		opts = append(opts, nats.RootCAs(o.CAFile))
	}
	if o.CertFile != "" || o.KeyFile != "" {
		opts = append(opts, nats.ClientCert(o.CertFile, o.KeyFile))
	}
	return opts
}

// Redact removes any token or password from a list of broker addresses.
func Redact(urls string) string {
	parts := strings.Split(urls, ",")
	for i, part := range parts {
		if at := strings.LastIndex(part, "@"); at >= 0 {
			parts[i] = part[at+1:]
			if u, err := url.Parse(strings.TrimSpace(part)); err == nil && u.Host != "" {
				parts[i] = u.Scheme + "://" + u.Host
			}
		}
	}
	return strings.Join(parts, ",")
}

// Close sends what is buffered and closes the connection.
func (b *Bus) Close() { b.nc.Close() }

// Conn is the underlying connection, for tests that put raw messages on the bus.
func (b *Bus) Conn() *nats.Conn { return b.nc }

// Ready returns an error while the broker is out of reach.
func (b *Bus) Ready() error {
	if !b.nc.IsConnected() {
		return errors.New("not connected to the broker")
	}
	return nil
}

// nextReconnect returns a channel that closes at the next reconnection, when whatever was pending is lost.
func (b *Bus) nextReconnect() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.reconnected
}

// bucket opens a KV bucket, and creates it on first use.
func (b *Bus) bucket(ctx context.Context, cfg jetstream.KeyValueConfig) (jetstream.KeyValue, error) {
	b.mu.Lock()
	kv := b.buckets[cfg.Bucket]
	b.mu.Unlock()
	if kv != nil {
		return kv, nil
	}
	kv, err := b.js.KeyValue(ctx, cfg.Bucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		cfg.Replicas = b.replicas
		kv, err = b.js.CreateKeyValue(ctx, cfg)
	}
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.buckets[cfg.Bucket] = kv
	return kv, nil
}

func orDiscard(l *slog.Logger) *slog.Logger {
	if l == nil {
		return slog.New(slog.DiscardHandler)
	}
	return l
}
