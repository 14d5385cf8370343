package bus

import (
	"context"
	"errors"

	"github.com/rollmill/rollmill/pkg/messages"
)

// maxJoined bounds the facts that share one append.
const maxJoined = 256

// A party is facts of one kind that are appended together, by the caller who came first.
type party struct {
	facts []messages.Fact
	done  chan struct{}
	// stored is set before done closes.
	stored bool
}

// A doorway lets the parties of one subject through, one at a time.
type doorway struct {
	busy chan struct{}
	// gathering is the party that still takes facts. The log's lock guards it.
	gathering *party
}

// Join is Append for a small fact of which a worker writes many, such as a start or a grade. Those that come while an
// earlier append is under way share the next message. No timer is involved, so a lone fact is not delayed.
func (l *Log) Join(ctx context.Context, fact messages.Fact) error {
	d, p, first := l.gather(fact)
	if !first {
		select {
		case <-p.done:
		case <-ctx.Done():
			return ctx.Err()
		}
		if p.stored {
			return nil
		}
		// The failure may be another's: its context, or its fact's size.
		return l.Append(ctx, fact)
	}
	select {
	case d.busy <- struct{}{}:
		defer func() { <-d.busy }()
	case <-ctx.Done():
	}
	l.mu.Lock()
	if d.gathering == p {
		d.gathering = nil
	}
	l.mu.Unlock()
	err := ctx.Err()
	if err == nil {
		err = l.Append(ctx, p.facts...)
	}
	p.stored = err == nil
	if close(p.done); errors.Is(err, ErrTooLarge) && len(p.facts) > 1 {
		return l.Append(ctx, fact)
	}
	return err
}

func (l *Log) gather(fact messages.Fact) (_ *doorway, _ *party, first bool) {
	var key route
	key.writer, key.kind = fact.Route()
	l.mu.Lock()
	defer l.mu.Unlock()
	d := l.doorways[key]
	if d == nil {
		d = &doorway{busy: make(chan struct{}, 1)}
		l.doorways[key] = d
	}
	if first = d.gathering == nil || len(d.gathering.facts) == maxJoined; first {
		d.gathering = &party{done: make(chan struct{})}
	}
	d.gathering.facts = append(d.gathering.facts, fact)
	return d, d.gathering, first
}

type route struct {
	writer messages.Writer
	kind   string
}
