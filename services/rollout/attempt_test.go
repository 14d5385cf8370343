package rollout

import (
	"strings"
	"testing"

	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/play"
)

func TestATranscriptTooLargeLosesItsOldestSideConversationsOrEndsTheEpisode(t *testing.T) {
	said := func(letter string) []messages.Message {
		return []messages.Message{{Role: "user", Content: strings.Repeat(letter, 1<<20)}}
	}
	record := func() *play.Record {
		return &play.Record{
			Fact:       &messages.Episode{Cause: messages.CauseFinished, Reward: new(1.0)},
			Transcript: messages.Transcript{Messages: said("m"), Others: []messages.Conversation{{Messages: said("a")}, {Messages: said("b")}}},
		}
	}
	r := record()
	size := shed(r, 5<<19)
	encoded, _ := messages.Marshal(r.Transcript)
	if others := r.Transcript.Others; len(others) != 1 || others[0].Messages[0].Content[0] != 'b' || !r.Fact.Cause.Graded() || len(encoded) > size {
		t.Errorf("%d other conversations are left, in %d bytes counted as %d: %+v", len(others), len(encoded), size, r.Fact)
	}
	r = record()
	if shed(r, 1<<19); r.Fact.Cause != messages.CauseRejected || r.Fact.Reward != nil || r.Transcript.Messages != nil || !strings.Contains(r.Fact.Detail, "take 1 MiB") {
		t.Errorf("got %+v", r.Fact)
	}
}
