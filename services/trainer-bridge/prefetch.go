package bridge

import (
	"context"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
)

const (
	// prefetchMemory is how much of what is read ahead stays in memory, and prefetchBytes how much one round reads.
	prefetchMemory = 16 << 20
	prefetchBytes  = 32 << 20
	prefetchEvery  = 250 * time.Millisecond
	// prefetchShare keeps the search of the open groups, which holds up the fold, under 1% of the time.
	prefetchShare = 100
	// prefetchRest is the pause once the spool is full.
	prefetchRest = 10 * time.Second
)

// place has the position as well as the digest: equal tokens from elsewhere would hide a loss that a replay then finds.
type place struct {
	group  messages.GroupID
	first  uint64
	digest messages.Digest
}

func placeOf(group messages.GroupID, ref messages.Ref) place {
	if len(ref.Seqs) == 0 {
		return place{group: group, digest: ref.Digest}
	}
	return place{group, ref.Seqs[0], ref.Digest}
}

// A candidate is the tokens of an episode that may yet train.
type candidate struct {
	group messages.GroupID
	ref   *messages.Ref
}

// candidates lists them, oldest group first. It names only tokens that the broker has had time to sync, so that no step
// trains on what a power cut has since taken from the log.
func candidates(s *runstate.State) (list []candidate) {
	for _, g := range s.Open() {
		for _, m := range g.Seats {
			if m.Episode != nil && m.Episode.Tokens != nil && m.Lost == "" && s.Now.Sub(m.Since) >= settleTime {
				list = append(list, candidate{g.Group, m.Episode.Tokens})
			}
		}
	}
	return list
}

// unread picks a round's worth of the candidates that are not held.
func unread(list []candidate, held func(place) bool) (places []place, refs []messages.Ref) {
	bytes := 0
	for _, c := range list {
		if at := placeOf(c.group, *c.ref); c.ref.Bytes <= prefetchBytes && !held(at) {
			if bytes += c.ref.Bytes; bytes > prefetchBytes {
				break
			}
			places, refs = append(places, at), append(refs, *c.ref)
		}
	}
	return places, refs
}

// wanted reports whether a group was open, or in the batch that waits for its step. It keeps no hold on the state.
func wanted(s *runstate.State) func(place) bool {
	groups := make(map[messages.GroupID]bool, len(s.Groups))
	for id := range s.Groups {
		groups[id] = true
	}
	if b := s.PendingBatch(); b != nil {
		for _, g := range b.Groups {
			groups[g.Group] = true
		}
	}
	return func(at place) bool { return groups[at.group] }
}

// prefetch reads tokens soon after they are written, until the context ends. The broker still has them at hand then,
// and the trainer need not wait for them later.
func (d *driver) prefetch(ctx context.Context) {
	defer d.ahead.Clear()
	for pause := prefetchEvery; bus.Sleep(ctx, pause) == nil; {
		var (
			list []candidate
			keep func(place) bool
		)
		d.term.View(func(s *runstate.State) {
			began := time.Now()
			list, keep = candidates(s), wanted(s)
			pause = min(max(prefetchEvery, prefetchShare*time.Since(began)), settleTime)
		})
		// The spool may wait for its disk, so it is used only outside the view.
		d.ahead.Keep(keep)
		places, refs := unread(list, d.ahead.Has)
		// The step that needs any that are missing reads them itself, and reports what is wrong.
		values, _ := d.run.Log.Bulks(ctx, refs)
		for i, data := range values {
			if data != nil && !d.ahead.Put(places[i], data) {
				pause = prefetchRest
			}
		}
	}
}

// tokens returns each episode's tokens, or nil where they are lost.
func (d *driver) tokens(ctx context.Context, episodes []messages.BatchEpisode) ([][]byte, error) {
	stored := make([][]byte, len(episodes))
	var missing []int
	var refs []messages.Ref
	for i, e := range episodes {
		if stored[i] = d.ahead.Take(placeOf(e.Attempt.Group, e.Tokens)); stored[i] == nil {
			missing, refs = append(missing, i), append(refs, e.Tokens)
		}
	}
	values, err := d.run.Log.Bulks(ctx, refs)
	for n, i := range missing {
		stored[i] = values[n]
	}
	return stored, err
}
