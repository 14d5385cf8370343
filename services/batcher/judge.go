package batcher

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
)

// judge closes a group with no pending member: it returns its verdict, or first the request to
// the graders that compare members.
func judge(settings *runstate.Settings, g *runstate.Group) messages.Fact {
	verdict := &messages.Verdict{Group: g.Group, Outcome: messages.Usable, Members: make([]messages.MemberVerdict, len(g.Seats))}
	var kept []*runstate.Member
	for i, m := range g.Seats {
		if verdict.Members[i] = judgeMember(m); verdict.Members[i].Outcome == messages.Usable {
			kept = append(kept, m)
		}
	}
	if g.Training() && (len(g.Seats)-len(kept) > settings.MaxLosses || len(kept) == 0) {
		verdict.Outcome = messages.GroupTooSmall
		return verdict
	}
	if request := comparison(g, kept); request != nil {
		return request
	}
	if !g.Training() {
		return verdict
	}
	rewards := make([]float64, len(kept))
	for i, m := range kept {
		rewards[i] = *verdict.Members[m.Attempt.Member].Reward
	}
	switch {
	case len(kept) < 2:
		verdict.Outcome = messages.GroupTooSmall
	case runstate.Equal(slices.Min(rewards), slices.Max(rewards)):
		verdict.Outcome = messages.NoVariance
	case !slices.ContainsFunc(kept, trainable):
		verdict.Outcome = messages.NothingToTrain
	case tokens(kept) > maxBatchTokens:
		verdict.Outcome = messages.TooManyTokens
	default:
		for i, advantage := range advantages(settings.Advantage, rewards) {
			v := &verdict.Members[kept[i].Attempt.Member]
			if v.Advantage = &advantage; !trainable(kept[i]) {
				v.Outcome = messages.NothingToTrain
			}
		}
	}
	return verdict
}

// drop gives up a group, judged or not. A member that was graded keeps its reward for the record.
func drop(g *runstate.Group, reason messages.Outcome) *messages.Verdict {
	verdict := &messages.Verdict{Group: g.Group, Outcome: reason}
	for _, m := range g.Seats {
		if g.Outcome == "" && m.Phase == runstate.Done {
			verdict.Members = append(verdict.Members, judgeMember(m))
		}
	}
	return verdict
}

func trainable(m *runstate.Member) bool {
	return m.Episode.TrainableTokens > 0 && m.Episode.Tokens != nil
}

// tokens counts what the members would add to a step.
func tokens(members []*runstate.Member) (n int) {
	for _, m := range members {
		if (m.Verdict.Outcome == "" || m.Verdict.Outcome == messages.Usable) && m.Episode != nil && trainable(m) {
			n += m.Episode.PromptTokens + m.Episode.SampledTokens
		}
	}
	return n
}

// comparison returns the request to the graders that compare members, if they are still to be asked.
func comparison(g *runstate.Group, kept []*runstate.Member) *messages.Group {
	if g.Compared || !slices.ContainsFunc(kept, func(m *runstate.Member) bool { return m.Awaited(true) != "" }) {
		return nil
	}
	request := &messages.Group{Group: g.Group, Lane: g.Lane, Environment: g.Environment}
	for _, m := range kept {
		if m.Episode.NeedsGrades() {
			request.Members = append(request.Members, messages.GroupMember{Attempt: m.Attempt, Episode: m.Episode.ID, Seq: m.EpisodeSeq})
		}
	}
	return request
}

// judgeMember says whether a member stays in its group. Its reward is nil until every grader has answered.
func judgeMember(m *runstate.Member) messages.MemberVerdict {
	v := messages.MemberVerdict{Member: m.Attempt.Member, Outcome: m.Lost, Detail: m.Detail}
	if m.Episode != nil {
		v.Episode = m.Episode.ID
	}
	if m.Lost != "" {
		return v
	}
	t := tally(m)
	switch g := m.Group(); {
	case t.failure != "":
		v.Outcome, v.Detail = messages.GraderError, runstate.Brief(t.failure)
	case t.unscored != "":
		v.Outcome, v.Detail = messages.Unscored, t.unscored+" gave no score"
	case t.awaited && (g.Compared || m.Awaited(false) != ""):
		v.Outcome, v.Detail = messages.Unscored, "a resume added a grader after the episode was graded"
	case t.awaited:
		v.Outcome = messages.Usable
	case !t.scored:
		v.Outcome, v.Detail = messages.Unscored, "neither a grader nor the environment gave a reward"
	case g.Training() && trainable(m) && m.Episode.VersionMin < g.Policy.Version:
		// The group's seat is kept for its own version, so an older token could train past the limit.
		v.Outcome, v.Reward = messages.Stale, &t.reward
		v.Detail = fmt.Sprintf("sampled at version %d, though its group was opened at %d", m.Episode.VersionMin, g.Policy.Version)
	default:
		v.Outcome, v.Reward = messages.Usable, &t.reward
	}
	return v
}

// maxReward keeps every advantage finite as a float32, which is what a trainer gets.
const maxReward = 1e30

// total is the sum of a member's scores.
type total struct {
	reward          float64
	scored, awaited bool
	// failure is the first error, and unscored the first scorer that had to give a score and did not.
	failure, unscored string
}

func tally(m *runstate.Member) (t total) {
	e := m.Episode
	if e.Reward != nil {
		t.reward, t.scored = *e.Reward, true
	} else if e.Own != nil {
		// An environment that reports metrics alone leaves the reward to others.
		t.add("the environment", *e.Own, 1, len(e.Own.Metrics) > 0)
	}
	for _, compare := range []bool{false, true} {
		for grader := range m.Graders(compare) {
			if score := m.Grade(grader.Name); score != nil {
				t.add("grader "+grader.Name, *score, grader.Weight, grader.Optional)
			} else {
				t.awaited = true
			}
		}
	}
	if t.failure == "" && (math.IsNaN(t.reward) || math.Abs(t.reward) > maxReward) {
		t.failure = fmt.Sprintf("the reward is %g; keep rewards within ±%g", t.reward, maxReward)
	}
	return t
}

func (t *total) add(who string, score messages.Score, weight float64, optional bool) {
	switch failure := score.Failure(); {
	case failure != "":
		if t.failure == "" {
			t.failure = who + ": " + failure
		}
	case len(score.Rewards) > 0:
		t.reward, t.scored = t.reward+weight*sum(score.Rewards), true
	case !optional && t.unscored == "":
		t.unscored = who
	}
}

// sum adds in the order of the names, so that equal rewards give equal sums.
func sum(rewards map[string]float64) (total float64) {
	if len(rewards) <= 2 {
		for _, reward := range rewards {
			total += reward
		}
		return total
	}
	for _, name := range slices.Sorted(maps.Keys(rewards)) {
		total += rewards[name]
	}
	return total
}
