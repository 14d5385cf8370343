package bus

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
)

// LeasesBucket holds a key for each decider of each run.
const LeasesBucket = "rollmill-leases"

// ErrLeaseLost means that another process now holds the lease.
var ErrLeaseLost = errors.New("another process took the lease")

// leaseLooks is how many times in a row a standby must see a lease unrenewed. Counting looks, not time, needs no
// shared clock, and a paused broker or standby counts as one look.
const leaseLooks = 10

// Lease chooses which process tries to be a run's decider. Only the fence keeps a former holder from writing.
type Lease struct {
	kv          jetstream.KeyValue
	key, holder string
	term        time.Duration
	revision    uint64
}

func (b *Bus) leases(ctx context.Context) (jetstream.KeyValue, error) {
	return b.bucket(ctx, jetstream.KeyValueConfig{Bucket: LeasesBucket})
}

// Lease waits until the named lease is free or has gone unrenewed for a term, and takes it.
func (l *Log) Lease(ctx context.Context, name, holder string, term time.Duration) (*Lease, error) {
	kv, err := fetch(ctx, l.bus.leases)
	if err != nil {
		return nil, err
	}
	lease := &Lease{kv: kv, key: l.run + "." + name, holder: holder + " " + nuid.Next(), term: term}
	for looks := 0; ; looks++ {
		holder, revision, err := lease.read(ctx)
		if err != nil {
			return nil, err
		}
		if revision != lease.revision {
			lease.revision, looks = revision, 0
		}
		if holder == "" || holder == lease.holder || looks >= leaseLooks {
			if err := retry(ctx, lease.write); err == nil {
				return lease, nil
			} else if !wrongSequence(err) {
				return nil, err
			}
		}
		if err := Sleep(ctx, term/leaseLooks); err != nil {
			return nil, err
		}
	}
}

func (l *Lease) read(ctx context.Context) (holder string, revision uint64, err error) {
	entry, err := fetch(ctx, func(ctx context.Context) (jetstream.KeyValueEntry, error) { return l.kv.Get(ctx, l.key) })
	if errors.Is(err, jetstream.ErrKeyNotFound) {
		return "", 0, nil
	} else if err != nil {
		return "", 0, err
	}
	return string(entry.Value()), entry.Revision(), nil
}

func (l *Lease) write(ctx context.Context) (err error) {
	var revision uint64
	if l.revision == 0 {
		revision, err = l.kv.Create(ctx, l.key, []byte(l.holder))
	} else {
		revision, err = l.kv.Update(ctx, l.key, []byte(l.holder), l.revision)
	}
	if err == nil {
		l.revision = revision
	}
	return err
}

// Keep renews the lease until the context ends, and then frees it. It returns ErrLeaseLost if another takes it first.
func (l *Lease) Keep(ctx context.Context) error {
	for Sleep(ctx, l.term/5) == nil {
		if !wrongSequence(retry(ctx, l.write)) {
			continue
		}
		holder, revision, err := l.read(ctx)
		if err != nil {
			continue
		}
		if holder != "" && holder != l.holder {
			return ErrLeaseLost
		}
		l.revision = revision
	}
	release, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	// A renewal that the context cut short may have been stored, or be stored only after the read, which can overtake it.
	for {
		entry, err := l.kv.Get(release, l.key)
		if err != nil || string(entry.Value()) != l.holder {
			return ctx.Err()
		}
		if _, err := l.kv.Update(release, l.key, nil, entry.Revision()); !wrongSequence(err) {
			return ctx.Err()
		}
	}
}
