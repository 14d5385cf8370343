package runstate

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/klauspost/compress/s2"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/rollmill/rollmill/pkg/messages"
)

// A snapshot's first byte is its format. The rest is the State's exported fields by name, so renaming one of them needs
// a new format. The names repeat for each member, which is why they are written as an S2 stream.
const (
	plainSnapshot  = 1
	snapshotFormat = 2
	snapshotBlock  = 128 << 10
)

// Snapshot encodes the state. Restoring it and applying the later records gives the state that
// the whole log gives.
func (s *State) Snapshot() ([]byte, error) {
	out := bytes.NewBuffer([]byte{snapshotFormat})
	compressed := s2.NewWriter(out, s2.WriterConcurrency(1), s2.WriterBlockSize(snapshotBlock))
	buffered := bufio.NewWriter(compressed)
	e := msgpack.NewEncoder(buffered)
	e.UseCompactInts(true)
	e.SetOmitEmpty(true)
	if err := errors.Join(e.Encode(s), buffered.Flush(), compressed.Close()); err != nil {
		return nil, fmt.Errorf("encode a snapshot: %w", err)
	}
	return out.Bytes(), nil
}

// Restore is the inverse of Snapshot.
func Restore(snapshot []byte) (*State, error) {
	if len(snapshot) == 0 {
		return nil, errors.New("the snapshot is empty")
	}
	var fields io.Reader = bytes.NewReader(snapshot[1:])
	if snapshot[0] == snapshotFormat {
		fields = s2.NewReader(fields, s2.ReaderAllocBlock(snapshotBlock))
	} else if snapshot[0] != plainSnapshot {
		return nil, fmt.Errorf("the snapshot was %w", messages.ErrNewerFormat)
	}
	s := New()
	if err := msgpack.NewDecoder(fields).Decode(s); err != nil {
		return nil, fmt.Errorf("read the snapshot: %w", err)
	}
	if s.Start == nil {
		return s, nil
	}
	if err := s.configure(s.Config); err != nil {
		s.Unreadable = err.Error()
	}
	return s, s.reindex()
}

// reindex rebuilds everything that follows from the exported fields.
func (s *State) reindex() error {
	groups := slices.SortedFunc(maps.Values(s.Groups), func(a, b *Group) int { return cmp.Compare(a.Group, b.Group) })
	open := len(groups)
	for _, b := range s.Batches {
		groups = append(groups, b.Groups...)
	}
	var waiting []*Member
	for i, g := range groups {
		if !s.attach(g) {
			return fmt.Errorf("the snapshot's group %d has no source", g.Group)
		}
		for _, m := range g.Seats {
			if m.group = g; m.Phase != Done {
				waiting = append(waiting, m)
			}
			if m.Sampling() {
				g.source.sampling++
			}
		}
		if i >= open {
			continue
		}
		if g.training {
			s.open.add(g)
		}
		if g.Outcome != "" {
			s.complete.add(g)
		} else if g.Pending == 0 {
			s.closable.add(g)
		}
	}
	slices.SortFunc(waiting, func(a, b *Member) int { return cmp.Compare(a.Move, b.Move) })
	for _, m := range waiting {
		s.lineOf(m).push(m)
	}
	return nil
}
