package batcher_test

import (
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/batcher"
)

func TestGroupsThatOneStepCannotCarryTrainInTheNext(t *testing.T) {
	s, now := runstate.New(), time.Unix(1e9, 0)
	apply := func(facts ...messages.Fact) { s.Apply(s.Seq+1, now, facts, nil) }
	apply(&messages.Start{
		Recipe: messages.RecipeRL, Sources: []messages.Source{{Lane: "train", Environment: "default", Tasks: 3}},
		Config: `model.base_model = "sim"
runtime.files.tasks = "t.jsonl"
graders = [{name = "a"}]
training = {group_size = 2, groups_per_step = 3}`,
	}, &messages.Ready{})
	for group := range messages.GroupID(3) {
		apply(&messages.Admit{Groups: []messages.Admission{{Group: group, Lane: "train", Environment: "default", Members: 2}}})
		for member := range 2 {
			apply(&messages.Episode{
				ID: "e", Attempt: messages.AttemptID{Group: group, Member: member}, Cause: messages.CauseFinished, Reward: new(float64(member)),
				Tokens: new(messages.Ref), PromptTokens: 7_000_000, SampledTokens: 7_000_000, TrainableTokens: 1,
			})
		}
	}
	apply(&messages.Exhausted{})
	verdicts, _ := batcher.Decide(s, now)
	apply(verdicts...)
	for step, episodes := range []int{4, 2} {
		facts, _ := batcher.Decide(s, now)
		if batch := facts[0].(*messages.Batch); len(batch.Episodes) != episodes || batch.Last != (step == 1) {
			t.Fatalf("batch %d has %d episodes, and is the last: %v", step, len(batch.Episodes), batch.Last)
		}
		apply(append(facts, &messages.Step{Step: step, Policy: messages.Policy{Version: step + 1}})...)
	}
}
