package critic_test

import (
	"encoding/json"
	"testing"

	"github.com/rollmill/rollmill/internal/testkit"
)

func TestBothTurnsTrainOnTheFinalReward(t *testing.T) {
	t.Parallel()
	sets := []string{"backend.kind=sim", "model.base_model=sim", `backend.sim.replies=["10", "11", "12"]`, "training.max_steps=4",
		"training.patience=1e9"} // A cut would change the count of tokens.
	both := testkit.Train(t, testkit.Example(t, "critic"), sets...)
	disagreed := false
	for _, e := range both.Episodes() {
		if e.Reward == nil {
			continue
		}
		var task struct{ Answer string }
		var result struct{ Proposed, Final string }
		if json.Unmarshal(e.Row, &task) != nil || json.Unmarshal([]byte(e.Result), &result) != nil || e.Turns != 2 || (*e.Reward == 1) != (result.Final == task.Answer) {
			t.Errorf("%s: %d turns and the result %s got %v", e.Task, e.Turns, e.Result, *e.Reward)
		}
		disagreed = disagreed || result.Proposed != result.Final
	}
	if !disagreed {
		t.Error("no critic differed from its proposer")
	}

	// Every reply has the same length, so each role has half of the tokens.
	critic := testkit.Train(t, testkit.Example(t, "critic"), append(sets, "rollout.roles.proposer.trainable=false")...)
	if two, one := testkit.Mean(t, both.Steps(), "train/tokens"), testkit.Mean(t, critic.Steps(), "train/tokens"); two != 2*one {
		t.Errorf("a step trained %v tokens with both roles, and %v with the critic alone", two, one)
	}
}
