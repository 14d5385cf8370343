// Package bustest gives a test a real broker of its own.
package bustest

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/pkg/messages"
)

// Broker is an embedded broker that can be restarted at the same address. It stops when the test ends.
type Broker struct {
	*bus.Broker
	// Dir holds the broker's files.
	Dir string
	t   testing.TB
}

// New starts a broker and returns a connection to it.
func New(t testing.TB) *bus.Bus {
	t.Helper()
	return Start(t).Connect()
}

// Start starts a broker on a free loopback port.
func Start(t testing.TB) *Broker {
	t.Helper()
	b := &Broker{Dir: t.TempDir(), t: t}
	b.start("")
	t.Cleanup(func() { b.Close() })
	return b
}

func (b *Broker) start(listen string) {
	b.t.Helper()
	started, err := bus.StartBroker(bus.BrokerOptions{Dir: b.Dir, Listen: listen})
	if err != nil {
		b.t.Fatal(err)
	}
	b.Broker = started
}

// Connect opens another connection, as another process would have. It closes when the test ends.
func (b *Broker) Connect() *bus.Bus {
	b.t.Helper()
	conn, err := bus.Connect(b.Options())
	if err != nil {
		b.t.Fatal(err)
	}
	b.t.Cleanup(conn.Close)
	return conn
}

// Restart stops the broker, calls meanwhile unless it is nil, and starts it again on the same files and port.
func (b *Broker) Restart(meanwhile func()) {
	b.t.Helper()
	listen := strings.TrimPrefix(b.URL(), "nats://")
	b.Close()
	if meanwhile != nil {
		meanwhile()
	}
	b.start(listen)
}

// BackUp restarts the broker to copy its files. Given to Restart, restore puts them back, as a power cut would.
func (b *Broker) BackUp() (restore func()) {
	saved := b.t.TempDir()
	replace := func(dir, with string) {
		if err := errors.Join(os.RemoveAll(dir), os.CopyFS(dir, os.DirFS(with))); err != nil {
			b.t.Fatal(err)
		}
	}
	b.Restart(func() { replace(saved, b.Dir) })
	return func() { replace(b.Dir, saved) }
}

// Run creates a run with a config, given as TOML, and returns its log.
func Run(t testing.TB, b *bus.Bus, id, config string) *bus.Log {
	t.Helper()
	log, err := b.CreateRun(t.Context(), &messages.Start{Run: id, Recipe: messages.RecipeRL, Config: config})
	if err != nil {
		t.Fatal(err)
	}
	return log
}

// Await returns the first n facts of type F in the log, and fails the test if they do not come within a minute.
func Await[F messages.Fact](t testing.TB, log *bus.Log, n int) []F {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var found []F
	err := log.Watch(ctx, 0, nil, func(r bus.Record) error {
		facts, _ := r.Facts()
		for _, fact := range facts {
			if f, ok := fact.(F); ok {
				if found = append(found, f); len(found) == n {
					return bus.Stop
				}
			}
		}
		return nil
	})
	if err != nil {
		t.Fatalf("the log has %d of %d awaited facts of type %T: %v", len(found), n, *new(F), err)
	}
	return found
}
