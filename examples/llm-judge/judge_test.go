package judge_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/rollmill/rollmill/internal/testkit"
)

// likesWater stands in for a judge model.
func likesWater(w http.ResponseWriter, r *http.Request) {
	var request struct{ Messages []struct{ Content string } }
	var material struct {
		Transcript json.RawMessage
		Candidates []json.RawMessage
	}
	if json.NewDecoder(r.Body).Decode(&request) != nil || json.Unmarshal([]byte(request.Messages[1].Content), &material) != nil {
		http.Error(w, "not a judge's prompt", http.StatusBadRequest)
		return
	}
	verdict := `{"score": 1}`
	switch {
	case len(material.Candidates) > 0 && strings.Contains(string(material.Candidates[0]), "Water"):
		verdict = `{"ranking": [1, 2]}`
	case len(material.Candidates) > 0:
		verdict = `{"ranking": [2, 1]}`
	case strings.Contains(string(material.Transcript), "Water"):
		verdict = `{"score": 9}`
	}
	fmt.Fprintf(w, `{"choices": [{"message": {"content": %q}}]}`, verdict)
}

func TestTheJudgesFavouriteGetsTheAdvantage(t *testing.T) {
	judge := httptest.NewServer(http.HandlerFunc(likesWater))
	defer judge.Close()
	for scope, best := range map[string]float64{"episode": 0.9, "group": 1} {
		run := testkit.Train(t, testkit.Example(t, "llm-judge"), "backend.kind=sim", "model.base_model=sim", "training.max_steps=2",
			`backend.sim.replies=["Water falls.", "It precipitates."]`, "graders.0.url="+judge.URL+"/v1", "graders.0.scope="+scope, "graders.0.requests_per_minute=0",
			"training.patience=1e9") // A cut would change the count of episodes.
		trained := 0
		for _, e := range run.Episodes() {
			if e.Status != "trained" {
				continue
			}
			trained++
			if liked := e.Messages[1].Content == "Water falls."; liked != (*e.Reward == best) || liked != (*e.Advantage > 0) {
				t.Errorf("%s: %q got %v, with the advantage %v", scope, e.Messages[1].Content, *e.Reward, *e.Advantage)
			}
		}
		if trained != 16 {
			t.Errorf("%s: %d episodes trained", scope, trained)
		}
	}
}
