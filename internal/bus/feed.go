package bus

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
)

// How much a feed keeps of the records that it has read.
const (
	feedRecords = 2 * followBatch
	feedBytes   = 8 << 20
)

// errAlone sends a follower to read the log by itself.
var errAlone = errors.New("the feed does not hold the next record")

// A feed reads a log once for all the followers on one connection. A local run has several in one process, and the
// broker would otherwise send every record to each.
//
// It goes at the pace of its fastest follower. One that falls behind what the feed keeps reads by itself until it has
// caught up, so a slow follower holds up no other. A feed ends with its connection, after which the log may have lost
// its tail.
type feed struct {
	stop        context.CancelFunc
	reconnected <-chan struct{}
	// followers is guarded by the bus's lock.
	followers int

	mu sync.Mutex
	// records are those after base.
	base    Position
	records []Record
	bytes   int
	// taken is the highest sequence that any follower has been given.
	taken uint64
	// err is why the feed has ended.
	err error
	// grown and drained close when there are more records and when more were taken. Each is nil while nobody waits.
	grown, drained chan struct{}
}

// joinFeed returns the log's feed if it continues a position, and starts one there if there is none.
func (l *Log) joinFeed(at Position) *feed {
	b := l.bus
	b.mu.Lock()
	defer b.mu.Unlock()
	f := b.feeds[l.run]
	if f == nil || f.over() {
		ctx, stop := context.WithCancel(context.Background())
		f = &feed{stop: stop, reconnected: b.reconnected, base: at, taken: at.Seq}
		b.feeds[l.run] = f
		go func() {
			f.end((&reader{log: l, at: at, fn: func(r Record) error { return f.add(ctx, r) }}).run(ctx))
		}()
	} else if !f.continues(at) {
		return nil
	}
	f.followers++
	return f
}

func (l *Log) leaveFeed(f *feed) {
	b := l.bus
	b.mu.Lock()
	defer b.mu.Unlock()
	if f.followers--; f.followers > 0 {
		return
	}
	if f.stop(); b.feeds[l.run] == f {
		delete(b.feeds, l.run)
	}
}

// follow calls fn for the records after a position, and moves the position on.
func (f *feed) follow(ctx context.Context, at *Position, fn func(Record) error) error {
	for {
		record, grown, err := f.next(*at)
		if err = cmp.Or(ctx.Err(), err); err != nil {
			return err
		}
		if grown != nil {
			select {
			case <-grown:
			case <-f.reconnected:
			case <-ctx.Done():
			}
			continue
		}
		*at = record.Position
		if err := fn(record); err != nil {
			return err
		}
	}
}

// next returns the record after a position, or a channel that closes when there may be one.
func (f *feed) next(at Position) (Record, <-chan struct{}, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	i, held := f.after(at)
	switch {
	case !held || f.stale() || f.err != nil && i < len(f.records):
		return Record{}, nil, errAlone
	case f.err != nil:
		return Record{}, nil, f.err // The follower's own reader would have met it too.
	case i == len(f.records):
		return Record{}, await(&f.grown), nil
	}
	record := f.records[i]
	record.Pending = max(record.Pending, uint64(len(f.records)-i-1))
	if record.Seq > f.taken {
		f.taken = record.Seq
		signal(&f.drained)
	}
	return record, nil, nil
}

// after returns the index of the record that follows a position, and whether the feed has passed through that position.
func (f *feed) after(at Position) (int, bool) {
	if f.base.same(at) {
		return 0, true
	}
	i, found := slices.BinarySearchFunc(f.records, at.Seq, func(r Record, seq uint64) int { return cmp.Compare(r.Seq, seq) })
	return i + 1, found && f.records[i].same(at)
}

func (f *feed) add(ctx context.Context, record Record) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for len(f.records) >= feedRecords || f.bytes >= feedBytes {
		if oldest := f.records[0]; oldest.Seq <= f.taken {
			f.records[0] = Record{}
			f.base, f.records, f.bytes = oldest.Position, f.records[1:], f.bytes-len(oldest.Data)
			continue
		}
		drained := await(&f.drained)
		f.mu.Unlock()
		select {
		case <-drained:
		case <-ctx.Done():
		}
		if f.mu.Lock(); ctx.Err() != nil {
			return ctx.Err()
		}
	}
	f.records, f.bytes = append(f.records, record), f.bytes+len(record.Data)
	signal(&f.grown)
	return nil
}

func (f *feed) end(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.err = err
	signal(&f.grown)
}

func (f *feed) continues(at Position) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	_, held := f.after(at)
	return held
}

func (f *feed) over() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.err != nil || f.stale()
}

func (f *feed) stale() bool {
	select {
	case <-f.reconnected:
		return true
	default:
		return false
	}
}

func await(event *chan struct{}) <-chan struct{} {
	if *event == nil {
		*event = make(chan struct{})
	}
	return *event
}

func signal(event *chan struct{}) {
	if *event != nil {
		close(*event)
		*event = nil
	}
}
