package bus_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/pkg/messages"
)

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func attempts(n int) (facts []messages.Fact) {
	for i := range n {
		facts = append(facts, &messages.Attempt{ID: messages.AttemptID{Member: i}, Lane: "train"})
	}
	return facts
}

func scan(t *testing.T, log *bus.Log) (records []bus.Record) {
	t.Helper()
	ok(t, log.Scan(deadline(t), 0, nil, func(r bus.Record) error {
		records = append(records, r)
		return nil
	}))
	return records
}

func TestFactsShareAMessageUnlessWorkersSelectThem(t *testing.T) {
	log := bustest.Run(t, bustest.New(t), "r", "")
	ok(t, log.Append(deadline(t),
		&messages.Verdict{}, &messages.Verdict{}, &messages.Cancel{}, &messages.Verdict{}, &messages.Batch{}, &messages.Stop{}))
	var got []string
	for _, r := range scan(t, log) {
		facts, err := r.Facts()
		ok(t, err)
		got = append(got, fmt.Sprint(strings.TrimPrefix(r.Subject, "rollmill.r."), " ", len(facts)))
	}
	want := []string{"control.start 1", "batcher.verdict 2", "batcher.cancel 1", "batcher.batch 2", "control.stop 1"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAFactTooLargeIsRefusedAndManyAreSplit(t *testing.T) {
	log := bustest.Run(t, bustest.New(t), "r", "")
	is(t, log.Append(deadline(t), &messages.Stop{Reason: strings.Repeat("x", log.MaxFactBytes())}), bus.ErrTooLarge)
	half := &messages.Stop{Reason: strings.Repeat("x", log.MaxFactBytes()/2)}
	ok(t, log.Append(deadline(t), half, half, half))
	if n := len(scan(t, log)); n != 4 {
		t.Errorf("the log has %d records, want the start and three more", n)
	}
}

func TestAnUnknownRunIsNotFound(t *testing.T) {
	log := bustest.New(t).Log("absent")
	_, err := log.Start(deadline(t))
	is(t, err, bus.ErrNotFound)
	is(t, log.Append(deadline(t), &messages.Stop{}), bus.ErrNotFound)
	is(t, log.Follow(deadline(t), bus.Position{}, nil), bus.ErrNotFound)
	if _, err := log.Bus().CreateRun(deadline(t), &messages.Start{Run: "a.>"}); err == nil {
		t.Error("a wildcard passed for a run id")
	}
}

func TestFollowGivesEachRecordOnceAcrossARestart(t *testing.T) {
	ctx, broker := deadline(t), bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", "")
	ok(t, log.Append(ctx, attempts(2500)...))
	next := uint64(1)
	ok(t, log.Follow(ctx, bus.Position{}, func(r bus.Record) error {
		if r.Seq != next {
			t.Fatalf("got record %d, want %d", r.Seq, next)
		}
		if next++; r.Seq == 1200 {
			broker.Restart(nil)
			return log.Append(ctx, &messages.Stop{})
		} else if r.Seq == 2502 {
			return bus.Stop
		}
		return nil
	}))
}

func TestALostTailIsNoticedThoughItsSequencesAreReused(t *testing.T) {
	ctx, broker := deadline(t), bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", "")
	fence, err := log.Claim(ctx, messages.ByBatcher, "a")
	ok(t, err)
	restore := broker.BackUp()
	ok(t, log.Append(ctx, attempts(3)...))
	ref, err := log.PutBulk(ctx, []byte("lost"))
	ok(t, err)
	seen := scan(t, log)[4].Position

	broker.Restart(restore)
	is(t, log.Verify(ctx, seen), bus.ErrLostTail)
	ok(t, log.Append(ctx, attempts(5)...))
	_, err = log.PutBulk(ctx, []byte("other"))
	ok(t, err)

	is(t, log.Follow(ctx, seen, func(bus.Record) error { return bus.Stop }), bus.ErrLostTail)
	_, err = fence.Append(ctx, seen, &messages.Batch{})
	is(t, err, bus.ErrLostTail)
	_, err = log.Bulk(ctx, *ref)
	is(t, err, bus.ErrNotFound)
}

func TestAClaimFencesEverySubjectOfTheEarlierHolder(t *testing.T) {
	ctx := deadline(t)
	log := bustest.Run(t, bustest.New(t), "r", "")
	old, err := log.Claim(ctx, messages.ByBatcher, "old")
	ok(t, err)
	ok(t, log.Append(ctx, attempts(1)...))
	_, err = old.Append(ctx, bus.Position{}, &messages.Verdict{})
	ok(t, err)

	successor, err := log.Claim(ctx, messages.ByBatcher, "new")
	ok(t, err)
	is(t, old.Check(ctx), bus.ErrFenced)
	for _, fact := range []messages.Fact{&messages.Verdict{}, &messages.Batch{}} {
		_, err = old.Append(ctx, bus.Position{}, fact)
		is(t, err, bus.ErrFenced)
	}
	seq, err := successor.Append(ctx, bus.Position{}, &messages.Batch{})
	if err != nil || seq != successor.Claim().Seq+1 {
		t.Errorf("the successor appended at %d with error %v, want right after its claim", seq, err)
	}
}

func TestFencedAppendsAreStoredOnceAcrossRestarts(t *testing.T) {
	ctx, broker := deadline(t), bustest.Start(t)
	log := bustest.Run(t, broker.Connect(), "r", "")
	fence, err := log.Claim(ctx, messages.ByBridge, "a")
	ok(t, err)
	const steps = 600
	progress, failed := make(chan struct{}, steps), make(chan error, 1)
	go func() {
		defer close(progress)
		var err error
		for step := 0; step < steps && err == nil; step++ {
			if _, err = fence.Append(ctx, bus.Position{}, &messages.Step{Step: step}); step%200 == 0 {
				progress <- struct{}{}
			}
		}
		failed <- err
	}()
	for range progress {
		broker.Restart(nil)
	}
	ok(t, <-failed)
	for i, step := range bustest.Await[*messages.Step](t, log, steps) {
		if step.Step != i {
			t.Fatalf("record %d holds step %d", i, step.Step)
		}
	}
}

func TestTrimKeepsWhatSnapshotsAndFencesNeed(t *testing.T) {
	ctx := deadline(t)
	log := bustest.Run(t, bustest.New(t), "r", "")
	early, err := log.PutBulk(ctx, []byte("early"))
	ok(t, err)
	ok(t, log.Append(ctx, attempts(3)...))
	fence, err := log.Claim(ctx, messages.ByScheduler, "a") // Record 5.
	ok(t, err)
	ok(t, log.Append(ctx, attempts(5)...))
	late, err := log.PutBulk(ctx, []byte("late"))
	ok(t, err)
	records := scan(t, log)
	trimmedTo := func(want uint64) {
		t.Helper()
		ok(t, log.Trim(ctx, 100, 0))
		if first := scan(t, log)[0].Seq; first != want {
			t.Fatalf("the log starts at %d, want %d", first, want)
		}
	}
	ok(t, log.SaveSnapshot(ctx, records[6].Position, []byte("seven")))
	trimmedTo(1)
	ok(t, log.SaveSnapshot(ctx, records[8].Position, []byte("nine")))
	trimmedTo(5)
	_, err = fence.Append(ctx, bus.Position{}, &messages.Exhausted{})
	ok(t, err)
	trimmedTo(7)

	is(t, log.Follow(ctx, bus.Position{}, func(bus.Record) error { return nil }), bus.ErrTrimmed)
	ok(t, log.Follow(ctx, records[6].Position, func(bus.Record) error { return bus.Stop }))
	_, err = log.Bulk(ctx, *early)
	is(t, err, bus.ErrNotFound)
	_, err = log.Bulk(ctx, *late)
	ok(t, err)
	_, err = log.Start(ctx)
	ok(t, err)

	before, err := log.Snapshots(ctx)
	ok(t, err)
	for after := before; after[0].Seq != 10; time.Sleep(100 * time.Millisecond) {
		ok(t, log.SaveSnapshot(ctx, records[9].Position, []byte("ten")))
		after, err = log.Snapshots(ctx)
		ok(t, err)
	}
	trimmedTo(9)
	_, err = log.Bus().Object(ctx, before[1].Digest)
	is(t, err, bus.ErrNotFound)
}

func TestBulkAndObjectsHoldValuesLargerThanAMessage(t *testing.T) {
	ctx := deadline(t)
	log := bustest.Run(t, bustest.New(t), "r", "")
	for _, size := range []int{0, 1, 9 << 20} {
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		ref, err := log.PutBulk(ctx, data)
		ok(t, err)
		if got, err := log.Bulk(ctx, *ref); err != nil || !bytes.Equal(got, data) {
			t.Errorf("%d bytes of bulk came back as %d: %v", size, len(got), err)
		}
		digest, err := log.Bus().PutObject(ctx, data)
		ok(t, err)
		if got, err := log.Bus().Object(ctx, digest); err != nil || !bytes.Equal(got, data) || digest != ref.Digest {
			t.Errorf("an object of %d bytes came back as %d: %v", size, len(got), err)
		}
	}
}
