package monitor

import (
	"context"
	"reflect"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/spool"
	"github.com/rollmill/rollmill/pkg/messages"
)

func TestAnEpisodeThatTheCacheHasNoRoomForComesFromTheSpoolUnchanged(t *testing.T) {
	episode := func() *messages.Episode {
		return &messages.Episode{ID: "e", Cause: messages.CauseFinished, Transcript: &messages.Transcript{
			Messages: []messages.Message{{Weight: new(2.0), ToolCalls: []messages.ToolCall{{ID: "c"}}}},
			Others:   []messages.Conversation{{Messages: []messages.Message{{Parts: []messages.Part{{Type: messages.PartImage}}}}}},
		}}
	}
	s := runstate.New()
	s.Apply(1, time.Unix(1, 0), []messages.Fact{
		&messages.Start{Recipe: messages.RecipeRL, Config: settings(t), Sources: []messages.Source{{Lane: "train", Environment: "default", Tasks: 1}}},
		&messages.Admit{Groups: []messages.Admission{{Lane: "train", Environment: "default", Members: 1}}}, episode(),
	}, nil)
	data, err := messages.Encode(episode())
	check(t, err)
	c := newEpisodeCache()
	c.bytes, c.spool = cacheBytes, spool.New[uint64](len(data))
	c.offer(s, bus.Record{Position: bus.Position{Seq: 1}, Data: data}, episode())
	got, err := c.take(t.Context(), func(context.Context, uint64) (bus.Record, error) { return bus.Record{}, bus.ErrNotFound }, s.Groups[0].Seats[0])
	check(t, err)

	// Other services in the process read the same fact, so what is mended for the archive must be a copy.
	row := rundir.Episode{Transcript: rundir.Transcript{Transcript: *got.Transcript}}
	if row.Describe(); !reflect.DeepEqual(got, episode()) || row.Messages[0].Role != "unknown" {
		t.Errorf("the fact is now %+v, and its row has %+v", got.Transcript, row.Messages)
	}
}
