package bus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
)

var (
	// ErrTrimmed means that the next record a reader needs is no longer in the log. It must load a snapshot.
	ErrTrimmed = errors.New("the start of the log was trimmed")
	// ErrLostTail means that a record which was read is no longer in the log, as after a power cut. Whatever was
	// built from it must be built again.
	ErrLostTail = errors.New("the log lost its latest records")
	// Stop, returned by a reader's function, ends the reading without an error.
	Stop = errors.New("stop reading") //nolint:staticcheck // A signal, like fs.SkipAll.
)

const (
	followBatch   = 1024
	followExpires = 2 * time.Second
)

// Follow calls fn for every record after a position, in order and once each, across restarts of the broker. The zero
// position is the start of the log. It ends with ErrTrimmed, ErrLostTail, fn's error or the context's.
func (l *Log) Follow(ctx context.Context, after Position, fn func(Record) error) error {
	f := l.joinFeed(after)
	for {
		if f != nil {
			err := f.follow(ctx, &after, fn)
			if l.leaveFeed(f); errors.Is(err, Stop) {
				return nil
			} else if !errors.Is(err, errAlone) {
				return err
			}
		}
		f = nil
		err := (&reader{log: l, at: after, fn: func(r Record) error {
			if err := fn(r); err != nil {
				return err
			}
			if after, f = r.Position, l.joinFeed(r.Position); f != nil {
				return Stop
			}
			return nil
		}}).run(ctx)
		if f == nil {
			return err
		}
	}
}

// Watch is Follow for a reader that keeps no fold. It reads the records after a sequence that are still in the log
// and match one of the subjects (all, if there are none), and starts again from the first if the log loses its tail.
func (l *Log) Watch(ctx context.Context, after uint64, subjects []string, fn func(Record) error) error {
	r := &reader{log: l, at: Position{Seq: after}, subjects: subjects, lenient: true, fn: fn}
	for {
		if err := r.run(ctx); !errors.Is(err, ErrLostTail) {
			return err
		}
		r.at = Position{}
	}
}

// Scan is Watch that returns at the present end of the log.
func (l *Log) Scan(ctx context.Context, after uint64, subjects []string, fn func(Record) error) error {
	return (&reader{log: l, at: Position{Seq: after}, subjects: subjects, lenient: true, finite: true, fn: fn}).run(ctx)
}

// Verify returns ErrLostTail unless the record at a position is still the one that was read there, or was trimmed.
func (l *Log) Verify(ctx context.Context, at Position) error {
	if at.Time.IsZero() {
		return nil
	}
	stored, err := fetch(ctx, func(ctx context.Context) (*storedMessage, error) {
		return l.bus.message(ctx, l.stream, messageQuery{Seq: at.Seq})
	})
	if errors.Is(err, ErrNotFound) {
		info, err := l.Info(ctx)
		if err != nil || (at.Seq < info.First && at.Seq <= info.Last) {
			return err
		}
	} else if err != nil || stored.Time.Equal(at.Time) {
		return err
	}
	return fmt.Errorf("run %s, record %d: %w", l.run, at.Seq, ErrLostTail)
}

// reader reads through short-lived consumers. The client's own ordered consumer would resume by sequence alone, and so
// miss both a trimmed start and reused sequences.
type reader struct {
	log             *Log
	at              Position
	subjects        []string
	lenient, finite bool
	fn              func(Record) error
}

func (r *reader) run(ctx context.Context) error {
	for {
		switch err := r.session(ctx); {
		case errors.Is(err, Stop):
			return nil
		case !errors.Is(err, errTryAgain):
			return err
		}
		if err := Sleep(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
}

func (r *reader) session(ctx context.Context) error {
	b := r.log.bus
	consumer, err := fetch(ctx, func(ctx context.Context) (jetstream.Consumer, error) {
		return b.js.CreateConsumer(ctx, r.log.stream, jetstream.ConsumerConfig{
			Name: readerPrefix + nuid.Next(), FilterSubjects: r.subjects, AckPolicy: jetstream.AckNonePolicy,
			DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: r.at.Seq + 1,
			MemoryStorage: true, Replicas: 1, InactiveThreshold: 30 * time.Second,
		})
	})
	if err != nil {
		return r.log.wrap("read", err)
	}
	info := consumer.CachedInfo()
	defer func() { _ = b.nc.Publish("$JS.API.CONSUMER.DELETE."+r.log.stream+"."+info.Name, nil) }()
	// Verify after the consumer exists: it lives in memory, so it does not outlast a later loss.
	reconnected := b.nextReconnect()
	if err := r.log.Verify(ctx, r.at); err != nil {
		return err
	}
	if r.finite && info.NumPending == 0 {
		return Stop
	}
	return r.read(ctx, info.Name, reconnected)
}

func (r *reader) read(ctx context.Context, consumer string, reconnected <-chan struct{}) error {
	b := r.log.bus
	inbox, messages := b.nc.NewInbox()+".", make(chan *nats.Msg, followBatch+8)
	sub, err := b.nc.ChanSubscribe(inbox+"*", messages)
	if err != nil {
		return err
	}
	defer func() { _ = sub.Unsubscribe() }()
	watchdog := time.NewTicker(followExpires + tryTimeout)
	defer watchdog.Stop()
	var (
		ordinal     uint64
		pulls, owed int
		reply       string
		heard       bool
	)
	for {
		if owed == 0 {
			pulls, owed = pulls+1, followBatch
			reply = inbox + strconv.Itoa(pulls)
			if b.pull(r.log.stream, consumer, reply, followBatch, followExpires) != nil {
				return errTryAgain
			}
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-reconnected:
			return errTryAgain
		case <-watchdog.C:
			if !heard && len(messages) == 0 {
				return errTryAgain
			}
			heard = false
		case m := <-messages:
			heard = true
			record, d, ok := readDelivery(m)
			if !ok {
				if _, broken := pullStatus(m); broken || (r.finite && m.Header.Get("Status") == "408") {
					return errTryAgain
				}
				if m.Subject == reply {
					owed = 0
				}
				continue
			}
			if ordinal, owed = ordinal+1, owed-1; d.ordinal != ordinal {
				return errTryAgain
			}
			if err := r.deliver(ctx, record); err != nil {
				return err
			}
		}
	}
}

func (r *reader) deliver(ctx context.Context, record Record) error {
	if record.Seq <= r.at.Seq {
		return nil
	}
	if !r.lenient && record.Seq != r.at.Seq+1 {
		info, err := r.log.Info(ctx)
		if err != nil {
			return err
		}
		if info.First > r.at.Seq+1 {
			return fmt.Errorf("run %s, record %d: %w", r.log.run, r.at.Seq+1, ErrTrimmed)
		}
	}
	if r.at = record.Position; !r.lenient {
		r.log.bus.share(&record)
	}
	if err := r.fn(record); err != nil || !r.finite || record.Pending > 0 {
		return err
	}
	return Stop
}
