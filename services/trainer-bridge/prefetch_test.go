package bridge

import (
	"slices"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/spool"
	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
)

func TestOnlySyncedTokensArePrefetchedARoundAtATimeAndKeptUntilTheirStep(t *testing.T) {
	f := newFixture(t, "training.groups_per_step=2")
	start, err := f.log.Start(t.Context())
	f.must(err)
	s, now := runstate.New(), time.Unix(1000, 0)
	apply := func(facts ...messages.Fact) { s.Apply(s.Seq+1, now, facts, nil) }
	apply(start, &messages.Ready{})
	for group := range messages.GroupID(4) {
		id := messages.AttemptID{Group: group}
		apply(&messages.Admit{Groups: []messages.Admission{{Group: group, Lane: "train", Environment: "default", Members: 1}}})
		if group > 0 {
			apply(&messages.Episode{ID: "e", Attempt: id, Cause: messages.CauseFinished, Tokens: &messages.Ref{Seqs: []uint64{uint64(group)}, Bytes: prefetchBytes / 2}})
			apply(&messages.Verdict{Group: group, Outcome: messages.Usable, Members: []messages.MemberVerdict{{Outcome: messages.Usable}}})
		}
	}
	nothing := func(place) bool { return false }
	if _, refs := unread(candidates(s), nothing); len(refs) != 0 {
		t.Errorf("%v may not be on disk yet", refs)
	}
	now = now.Add(settleTime)
	apply()
	places, refs := unread(candidates(s), nothing)
	if len(refs) != 2 || refs[0].Seqs[0] != 1 || refs[1].Seqs[0] != 2 {
		t.Fatalf("got %v, want the tokens of groups 1 and 2", refs)
	}
	if placeOf(1, refs[0]) == placeOf(1, refs[1]) {
		t.Error("equal tokens of two episodes stand in for each other")
	}
	if _, refs := unread(candidates(s), func(at place) bool { return slices.Contains(places, at) }); len(refs) != 1 || refs[0].Seqs[0] != 3 {
		t.Errorf("the next round got %v, want the tokens of group 3", refs)
	}
	// The broker has none of these tokens, so only the spool can supply them.
	d := &driver{run: &worker.Run{Log: f.log}, ahead: spool.New[place](prefetchMemory)}
	d.ahead.Put(places[0], []byte("held"))
	stored, err := d.tokens(t.Context(), []messages.BatchEpisode{{Attempt: messages.AttemptID{Group: 2}, Tokens: refs[1]}, {Attempt: messages.AttemptID{Group: 1}, Tokens: refs[0]}})
	if err != nil || stored[0] != nil || string(stored[1]) != "held" {
		t.Errorf("got %q, %v", stored, err)
	}
	apply(&messages.Batch{Episodes: []messages.BatchEpisode{{Attempt: messages.AttemptID{Group: 1}, Episode: "e"}}})
	if keep := wanted(s); s.PendingBatch() == nil || !keep(places[0]) || !keep(places[1]) {
		t.Error("the tokens of a batch or of an open group would go")
	}
	apply(&messages.Step{Policy: messages.Policy{Version: 1}})
	if keep := wanted(s); keep(places[0]) || !keep(places[1]) {
		t.Error("a step must release its own tokens, and no others")
	}
}
