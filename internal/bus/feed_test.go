package bus_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/pkg/messages"
)

// followTo follows a log from its start up to a record, checks the order, and calls each with every sequence.
func followTo(ctx context.Context, t *testing.T, log *bus.Log, last uint64, each func(uint64)) {
	next := uint64(1)
	err := log.Follow(ctx, bus.Position{}, func(r bus.Record) error {
		if r.Seq != next {
			return fmt.Errorf("got record %d, want %d", r.Seq, next)
		}
		if each(r.Seq); next == last {
			return bus.Stop
		}
		next++
		return nil
	})
	if err != nil {
		t.Error(err)
	}
}

// readers counts the consumers through which the broker sends a log.
func readers(t *testing.T, log *bus.Log) int {
	js, err := jetstream.New(log.Bus().Conn())
	ok(t, err)
	stream, err := js.Stream(deadline(t), bus.LogStream(log.Run()))
	ok(t, err)
	return stream.CachedInfo().State.Consumers
}

func TestFollowersOnOneConnectionShareOneReader(t *testing.T) {
	ctx, log := deadline(t), bustest.Run(t, bustest.New(t), "r", "")
	var begun, ended sync.WaitGroup
	for range 4 {
		begun.Add(1)
		ended.Go(func() {
			followTo(ctx, t, log, 11, func(seq uint64) {
				if seq == 1 {
					begun.Done()
				}
			})
		})
	}
	begun.Wait()
	if n := readers(t, log); n != 1 {
		t.Errorf("four followers read through %d consumers", n)
	}
	ok(t, log.Append(ctx, attempts(10)...))
	ended.Wait()
}

func TestAFollowerThatStallsHoldsUpNoOtherAndMissesNothing(t *testing.T) {
	const ahead, last = 6001, 9001
	ctx, log := deadline(t), bustest.Run(t, bustest.New(t), "r", "")
	stalled, overtaken, caughtUp := make(chan struct{}), make(chan struct{}), make(chan struct{})
	var followers sync.WaitGroup
	followers.Go(func() {
		followTo(ctx, t, log, last, func(seq uint64) {
			switch seq {
			case 1:
				close(stalled)
				<-overtaken
			case ahead:
				close(caughtUp)
			}
		})
	})
	<-stalled
	followers.Go(func() {
		followTo(ctx, t, log, last, func(seq uint64) {
			if seq == ahead {
				close(overtaken)
			}
		})
	})
	ok(t, log.Append(ctx, attempts(ahead-1)...))
	select {
	case <-caughtUp:
	case <-ctx.Done():
		t.Fatal("the followers did not get there")
	}
	ok(t, log.Append(ctx, attempts(last-ahead)...))
	followers.Wait()
}

func TestEveryFollowerOfASharedReaderNoticesALostTail(t *testing.T) {
	ctx, broker := deadline(t), bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", "")
	restore := broker.BackUp()
	ok(t, log.Append(ctx, attempts(3)...))
	var read sync.WaitGroup
	ended := make(chan error)
	for range 3 {
		read.Add(1)
		go func() {
			ended <- log.Follow(ctx, bus.Position{}, func(r bus.Record) error {
				if r.Seq == 4 {
					read.Done()
				}
				return nil
			})
		}()
	}
	read.Wait()
	broker.Restart(restore)
	ok(t, log.Append(ctx, attempts(9)...))
	for range 3 {
		is(t, <-ended, bus.ErrLostTail)
	}
}

func TestJoinedFactsAreEachStoredAndOneFailureIsNoOthers(t *testing.T) {
	const n = 600
	ctx, log := deadline(t), bustest.Run(t, bustest.New(t), "r", "")
	gone, cancel := context.WithCancel(ctx)
	cancel()
	huge, start := strings.Repeat("x", log.MaxFactBytes()), make(chan struct{})
	var callers sync.WaitGroup
	for i := range n {
		callers.Go(func() {
			<-start
			fact := &messages.Started{Attempt: messages.AttemptID{Member: i}}
			switch i {
			case 100, 300:
				_ = log.Join(gone, &messages.Started{Attempt: messages.AttemptID{Member: -1}})
			case 200:
				if err := log.Join(ctx, &messages.Started{Worker: huge}); !errors.Is(err, bus.ErrTooLarge) {
					t.Errorf("a fact too large gave %v", err)
				}
			}
			if err := log.Join(ctx, fact); err != nil {
				t.Error(err)
			}
		})
	}
	close(start)
	callers.Wait()
	stored, records := map[int]int{}, scan(t, log)[1:]
	for _, r := range records {
		facts, err := r.Facts()
		ok(t, err)
		for _, fact := range facts {
			stored[fact.(*messages.Started).Attempt.Member]++
		}
	}
	for i := range n {
		if stored[i] == 0 {
			t.Fatalf("fact %d was confirmed and is not in the log", i)
		}
	}
}

func TestFactsThatComeDuringAnAppendShareTheNext(t *testing.T) {
	const n = 200
	ctx, broker := deadline(t), bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", "")
	var begun, ended sync.WaitGroup
	// The first append lasts until the broker is back.
	broker.Restart(func() {
		for i := range n {
			begun.Add(1)
			ended.Go(func() {
				begun.Done()
				if err := log.Join(ctx, &messages.Started{Attempt: messages.AttemptID{Member: i}}); err != nil {
					t.Error(err)
				}
			})
		}
		begun.Wait()
	})
	ended.Wait()
	if records := len(scan(t, log)); records > n/4 {
		t.Errorf("%d facts took %d messages", n, records)
	}
	bustest.Await[*messages.Started](t, log, n)
}
