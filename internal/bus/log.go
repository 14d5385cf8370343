package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollmill/rollmill/pkg/messages"
)

// ErrTooLarge means that a fact does not fit in one of the broker's messages.
var ErrTooLarge = errors.New("too large for the broker")

// Position names a record. The time tells it from a later record that reuses the sequence.
type Position struct {
	Seq  uint64
	Time time.Time
}

func (p Position) same(other Position) bool { return p.Seq == other.Seq && p.Time.Equal(other.Time) }

// Record is one message of a log.
type Record struct {
	Position
	Subject string
	Data    []byte
	// Pending is how many more records the broker had for this reader.
	Pending uint64

	shared *decoded
}

// Facts decodes the record. An error means a malformed message, which a reader skips. The facts of a record from
// Follow or a queue are shared with the connection's other readers, and must not be changed.
func (r Record) Facts() ([]messages.Fact, error) {
	const largest = 32 << 10
	d := r.shared
	if d == nil || len(r.Data) > largest {
		return messages.Decode(r.Subject, r.Data)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.at != r.Position || d.subject != r.Subject {
		d.at, d.subject = r.Position, r.Subject
		d.facts, d.err = messages.Decode(r.Subject, r.Data)
	}
	return d.facts, d.err
}

// decoded is a recent record. A local run has its folds and its workers in one process, and decodes once for them all.
type decoded struct {
	mu      sync.Mutex
	at      Position
	subject string
	facts   []messages.Fact
	err     error
}

func (b *Bus) share(r *Record) { r.shared = &b.recent[r.Seq%uint64(len(b.recent))] }

// Log is one run's log and bulk stream.
type Log struct {
	bus               *Bus
	run, stream, bulk string

	mu       sync.Mutex
	doorways map[route]*doorway
}

// Log returns a run's log, without asking the broker whether it exists.
func (b *Bus) Log(run string) *Log {
	return &Log{bus: b, run: run, stream: LogStream(run), bulk: BulkStream(run), doorways: map[route]*doorway{}}
}

// LogStream is the name of the stream that holds a run's log.
func LogStream(run string) string { return "rollmill-log-" + run }

// BulkStream is the name of the stream that holds a run's tokens and long transcripts.
func BulkStream(run string) string { return "rollmill-bulk-" + run }

// Run is the id of the log's run.
func (l *Log) Run() string { return l.run }

// Bus is the connection that the log uses.
func (l *Log) Bus() *Bus { return l.bus }

// Subjects returns the subjects of the given kinds of fact, such as &messages.Episode{}, for use as filters. An
// Attempt with no lane stands for every lane.
func (l *Log) Subjects(kinds ...messages.Fact) []string {
	subjects := make([]string, len(kinds))
	for i, kind := range kinds {
		subjects[i] = messages.Subject(l.run, kind)
		if a, ok := kind.(*messages.Attempt); ok && a.Lane == "" {
			subjects[i] += ">"
		}
	}
	return subjects
}

// Append adds facts in order and returns once they are stored. Facts that may share a message do; the messages are
// sent without waiting for one another. After a fault of the broker a fact may be stored twice, and a failed call may
// have stored some.
func (l *Log) Append(ctx context.Context, facts ...messages.Fact) error {
	_, err := l.Post(ctx, facts...)
	return err
}

// Post is Append that also returns the last fact's sequence.
func (l *Log) Post(ctx context.Context, facts ...messages.Fact) (uint64, error) {
	packed, err := l.pack(facts)
	if err != nil || len(packed) == 0 {
		return 0, l.wrap("append to", err)
	}
	seqs, err := l.bus.publishAll(ctx, packed)
	if err != nil {
		return 0, l.wrap("append to", err)
	}
	return slices.Max(seqs), nil
}

// pack turns facts into as few messages as their order, their kinds and the broker's limit allow.
func (l *Log) pack(facts []messages.Fact) ([]*nats.Msg, error) {
	var packed []*nats.Msg
	for len(facts) > 0 {
		writer, _ := facts[0].Route()
		n := slices.IndexFunc(facts, func(f messages.Fact) bool {
			w, _ := f.Route()
			return w != writer || messages.Alone(f)
		})
		if n < 0 {
			n = len(facts)
		}
		for n = max(n, 1); ; n /= 2 {
			data, err := messages.Encode(facts[:n]...)
			if err != nil {
				return nil, err
			}
			subject := messages.Subject(l.run, facts[n-1])
			// Facts that are each within the limit on values stay so together, since a value takes a byte at least.
			if len(data) <= l.MaxFactBytes() && (n == 1 || len(data) <= messages.MaxValues) {
				packed, facts = append(packed, &nats.Msg{Subject: subject, Data: data}), facts[n:]
				break
			} else if n == 1 {
				return nil, fmt.Errorf("%s takes %d bytes: %w, whose max_payload is %d", subject, len(data), ErrTooLarge, l.bus.nc.MaxPayload())
			}
		}
	}
	return packed, nil
}

// MaxFactBytes is the size of the largest fact that the broker takes.
func (l *Log) MaxFactBytes() int {
	const headers = 1024
	return int(l.bus.nc.MaxPayload()) - headers
}

// publishAll stores the messages and returns their sequences.
func (b *Bus) publishAll(ctx context.Context, all []*nats.Msg) ([]uint64, error) {
	seqs := make([]uint64, 0, len(all))
	for len(seqs) < len(all) {
		err := retry(ctx, func(ctx context.Context) error {
			stored, err := b.publish(ctx, window(all[len(seqs):]))
			seqs = append(seqs, stored...)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return seqs, nil
}

// window returns as many of the first messages as may be unconfirmed at once.
func window(all []*nats.Msg) []*nats.Msg {
	size := 0
	for i, m := range all {
		if size += len(m.Data) + 4096; size > 4<<20 {
			return all[:i+1]
		}
	}
	return all
}

// publish tries once, and returns the sequences of the messages before the first that failed.
func (b *Bus) publish(ctx context.Context, all []*nats.Msg) ([]uint64, error) {
	futures := make([]jetstream.PubAckFuture, len(all))
	for i, m := range all {
		var err error
		// A copy, because the client writes its reply subject into the message.
		if futures[i], err = b.js.PublishMsgAsync(&nats.Msg{Subject: m.Subject, Header: m.Header, Data: m.Data}); err != nil {
			return nil, err
		}
	}
	seqs := make([]uint64, 0, len(all))
	for _, future := range futures {
		select {
		case ack := <-future.Ok():
			seqs = append(seqs, ack.Sequence)
		case err := <-future.Err():
			return seqs, b.explain(ctx, all[0].Subject, err)
		case <-ctx.Done():
			return seqs, ctx.Err()
		}
	}
	return seqs, nil
}

// explain tells a stream that does not exist from one that has no leader yet: neither answers a write.
func (b *Bus) explain(ctx context.Context, subject string, err error) error {
	if !errors.Is(err, jetstream.ErrNoStreamResponse) {
		return err
	}
	if _, lookup := b.js.StreamNameBySubject(ctx, subject); errors.Is(lookup, jetstream.ErrStreamNotFound) && b.replicas == 1 {
		return lookup
	}
	return err
}

// Record returns the record at a sequence, or ErrNotFound.
func (l *Log) Record(ctx context.Context, seq uint64) (Record, error) {
	stored, err := fetch(ctx, func(ctx context.Context) (*storedMessage, error) {
		return l.bus.message(ctx, l.stream, messageQuery{Seq: seq})
	})
	if err != nil {
		return Record{}, l.wrap(fmt.Sprintf("read record %d of", seq), err)
	}
	return Record{Position: Position{stored.Seq, stored.Time.UTC()}, Subject: stored.Subject, Data: stored.Data}, nil
}

// Info describes a log.
type Info struct {
	// First and Last are the sequences of its oldest and newest records.
	First, Last uint64
	Bytes       uint64
	// Now is the time by the broker's clock.
	Now time.Time
}

// Info asks the broker about the log.
func (l *Log) Info(ctx context.Context) (Info, error) { return l.info(ctx, l.stream) }

// BulkInfo asks the broker about the bulk stream.
func (l *Log) BulkInfo(ctx context.Context) (Info, error) { return l.info(ctx, l.bulk) }

func (l *Log) info(ctx context.Context, name string) (Info, error) {
	stream, err := fetch(ctx, func(ctx context.Context) (jetstream.Stream, error) {
		stream, err := l.bus.js.Stream(ctx, name)
		if err == nil && l.bus.replicas > 1 {
			if c := stream.CachedInfo().Cluster; c != nil && c.Leader == "" {
				return nil, errTryAgain // A replica answered, and it may lag.
			}
		}
		return stream, err
	})
	if err != nil {
		return Info{}, l.wrap("read", err)
	}
	info := stream.CachedInfo()
	return Info{First: info.State.FirstSeq, Last: info.State.LastSeq, Bytes: info.State.Bytes, Now: info.TimeStamp}, nil
}

func (l *Log) wrap(verb string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		err = ErrNotFound
	}
	return fmt.Errorf("%s run %s: %w", verb, l.run, err)
}
