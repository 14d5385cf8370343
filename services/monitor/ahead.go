package monitor

import (
	"context"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
)

// aheadBytes bounds what is read ahead, beyond a single group.
const aheadBytes = 32 << 20

// ahead holds what the next groups to be archived need from the broker. A step closes a whole batch at once, and
// reading its episodes one by one would take longer than a large run takes to play them.
type ahead struct {
	records map[uint64]bus.Record
	values  map[messages.Digest][]byte
}

// readAhead reads for the first of the events, and returns how many that covers. What it fails to read is read again
// when it is needed, and the error is reported then.
func (r *recorder) readAhead(ctx context.Context, events []runstate.Event) (covered int) {
	var seqs []uint64
	var refs []messages.Ref
	trace, factBytes := r.run.Config.Output.Trace, int(r.held.meanFactBytes)
	for bytes := 0; covered < len(events) && bytes < aheadBytes; covered++ {
		closed, ok := events[covered].(runstate.GroupClosed)
		if !ok {
			continue
		}
		for _, m := range closed.Group.Seats {
			if m.Episode == nil {
				continue
			}
			if !r.held.has(m.EpisodeSeq) {
				seqs, bytes = append(seqs, m.EpisodeSeq), bytes+max(factBytes, leastFactBytes)
			}
			for _, ref := range archivedRefs(m.Episode, trace) {
				// One that is huge takes many round trips anyway, and is best held alone.
				if ref != nil && ref.Bytes < aheadBytes/len(closed.Group.Seats) {
					refs, bytes = append(refs, *ref), bytes+ref.Bytes
				}
			}
		}
	}
	if r.ahead = (ahead{}); len(seqs)+len(refs) == 0 {
		return covered
	}
	r.ahead = ahead{map[uint64]bus.Record{}, map[messages.Digest][]byte{}}
	records, _ := r.run.Log.Records(ctx, seqs, max(factBytes, unknownEpisodeBytes))
	for _, record := range records {
		r.ahead.records[record.Seq] = record
	}
	values, _ := r.run.Log.Bulks(ctx, refs)
	for i, value := range values {
		if value != nil {
			r.ahead.values[refs[i].Digest] = value
		}
	}
	return covered
}

// leastFactBytes stands for a fact's size after a restart, until one is seen.
const leastFactBytes = 4 << 10

func archivedRefs(e *messages.Episode, trace string) (refs [2]*messages.Ref) {
	if trace != "off" {
		refs[0] = e.TranscriptRef
	}
	if trace == "full" {
		refs[1] = e.Tokens
	}
	return refs
}

func (r *recorder) logRecord(ctx context.Context, seq uint64) (bus.Record, error) {
	if record, ok := r.ahead.records[seq]; ok {
		return record, nil
	}
	return r.run.Log.Record(ctx, seq)
}

// bulk takes a value that does not decode as lost, since reading it again would fail for ever.
func (r *recorder) bulk(ctx context.Context, ref messages.Ref, into any) (err error) {
	data, ok := r.ahead.values[ref.Digest]
	if !ok {
		data, err = r.run.Log.Bulk(ctx, ref)
	}
	if err == nil && messages.Unmarshal(data, into) != nil {
		return bus.ErrNotFound
	}
	return err
}
