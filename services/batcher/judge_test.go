package batcher_test

import (
	"cmp"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/batcher"
)

// member is an episode, and what each grader says of it.
type member struct {
	episode messages.Episode
	scores  map[string]messages.Score
}

func score(reward float64) messages.Score {
	return messages.Score{Rewards: map[string]float64{"r": reward}}
}

func scored(s messages.Score) member { return member{scores: map[string]messages.Score{"a": s}} }

func earning(rewards ...float64) (members []member) {
	for _, reward := range rewards {
		members = append(members, scored(score(reward)))
	}
	return members
}

// judge plays one group through the fold, and returns its verdict and the members sent to be compared.
func judge(t *testing.T, config string, members []member) (*messages.Verdict, []messages.GroupMember) {
	t.Helper()
	s, now := runstate.New(), time.Unix(1e9, 0)
	apply := func(facts ...messages.Fact) { s.Apply(s.Seq+1, now, facts, nil) }
	if !strings.Contains(config, "graders") {
		config += "\ngraders = [{name = \"a\"}]"
	}
	config += fmt.Sprintf("\nmodel.base_model = \"sim\"\nruntime.files.tasks = \"t.jsonl\"\ntraining.group_size = %d", len(members))
	apply(&messages.Start{Recipe: messages.RecipeRL, Config: config, Sources: []messages.Source{{Lane: "train", Environment: "default", Tasks: 1}}},
		&messages.Ready{}, &messages.Admit{Groups: []messages.Admission{{Lane: "train", Environment: "default", Members: len(members)}}})
	if s.Unreadable != "" {
		t.Fatal(s.Unreadable)
	}
	grade := func(i int, compare bool) {
		m := s.Groups[0].Seats[i]
		for grader := range m.Graders(compare) {
			apply(&messages.Grade{Scores: []messages.Grading{{Attempt: m.Attempt, Episode: m.Episode.ID, Grader: grader.Name, Score: members[i].scores[grader.Name]}}})
		}
	}
	for i, m := range members {
		e := m.episode
		e.ID, e.Attempt.Member, e.Cause = messages.EpisodeID(fmt.Sprint(i)), i, cmp.Or(e.Cause, messages.CauseFinished)
		if e.Tokens = new(messages.Ref); e.SampledTokens == 0 {
			e.TrainableTokens = 3
		}
		apply(&e)
		grade(i, false)
	}
	var compared []messages.GroupMember
	for range 2 {
		facts, _ := batcher.Decide(s, now)
		if verdict, ok := facts[0].(*messages.Verdict); ok {
			return verdict, compared
		}
		compared = facts[0].(*messages.Group).Members
		apply(facts...)
		for _, m := range compared {
			grade(m.Attempt.Member, true)
		}
	}
	t.Fatal("the group got no verdict")
	return nil, nil
}

var huge = messages.Episode{PromptTokens: 16e6, SampledTokens: 15e6, TrainableTokens: 15e6}

// show gives a member's advantage, or else why it has none.
func show(v *messages.Verdict) string {
	out := string(v.Outcome) + ":"
	for _, m := range v.Members {
		switch {
		case m.Outcome != messages.Usable:
			out += " " + string(m.Outcome)
		case m.Advantage != nil:
			out += fmt.Sprintf(" %.4g", *m.Advantage)
		default:
			out += " -"
		}
	}
	return out
}

func TestGroupRules(t *testing.T) {
	const two = `graders = [{name = "a", weight = 2.0}, {name = "b", weight = -1.0, optional = true}]`
	both := func(a, b messages.Score) member { return member{scores: map[string]messages.Score{"a": a, "b": b}} }
	with := func(e messages.Episode, reward float64) member { return member{e, scored(score(reward)).scores} }
	untrainable, fixed := messages.Episode{SampledTokens: 3}, -1.0
	for name, c := range map[string]struct {
		config  string
		members []member
		want    string
	}{
		"grpo":     {"", earning(1, 0, 0, 3), "usable: 0 -1 -1 2"},
		"grpo_std": {`training.advantage = "grpo_std"`, earning(1, 0, 0, 3), "usable: 0 -0.7071 -0.7071 1.414"},
		"rloo":     {`training.advantage = "rloo"`, earning(1, 0, 0, 3), "usable: 0 -1.333 -1.333 2.667"},
		"rounding is no variance": {
			`training.advantage = "grpo_std"`,
			[]member{scored(score(0.3)), scored(messages.Score{Rewards: map[string]float64{"x": 0.1, "y": 0.2}})}, "no_variance: - -",
		},
		"a tiny deviation does not explode": {`training.advantage = "grpo_std"`, earning(0, 2e-8), "usable: -9.999e-05 9.999e-05"},
		"no score leaves the baseline":      {"", append(earning(1, 3), scored(messages.Score{})), "usable: -1 1 unscored"},
		"errors leave the baseline": {
			"", append(earning(1, 3, math.NaN(), math.Inf(1), 1e300), scored(messages.Score{Error: "boom", Rewards: score(9).Rewards})),
			"usable: -1 1 grader_error grader_error grader_error grader_error",
		},
		"metrics are not summed": {
			"", []member{scored(score(1)), scored(messages.Score{Rewards: score(1).Rewards, Metrics: map[string]float64{"m": 5}})}, "no_variance: - -",
		},
		"weights, and an optional grader": {
			two, []member{both(score(1), score(4)), both(score(1), messages.Score{}), both(messages.Score{}, score(1)), both(score(1), messages.Score{Error: "down"})},
			"usable: -2 2 unscored grader_error",
		},
		"the environment's own score": {
			"", []member{with(messages.Episode{Own: new(score(2))}, 1), scored(score(1)), with(messages.Episode{Own: &messages.Score{}}, 1)}, "usable: 1 -1 unscored",
		},
		"a fixed reward for truncation": {"", []member{with(messages.Episode{Cause: messages.CauseTokenLimit, Reward: &fixed}, 9), scored(score(1))}, "usable: -1 1"},
		"a forked episode counts once":  {"", append(earning(0, 0), with(messages.Episode{Forks: 5}, 3)), "usable: -1 -1 2"},
		"one member left":               {"", append(earning(1), with(messages.Episode{Cause: messages.CauseUnversioned}, 0)), "group_too_small: - unversioned"},
		"too many losses":               {"training.max_group_losses = 0", append(earning(1, 3), scored(messages.Score{})), "group_too_small: - - unscored"},
		"tokens older than the group":   {"", append(earning(1, 3), with(messages.Episode{VersionMin: -1}, 9)), "usable: -1 1 stale"},
		"no trainable token":            {"", []member{with(untrainable, 0), with(untrainable, 1)}, "nothing_to_train: - -"},
		"more than a step carries":      {"", []member{with(huge, 0), with(huge, 1)}, "too_many_tokens: - -"},
		"one member without tokens":     {"", []member{with(untrainable, 0), scored(score(1))}, "usable: nothing_to_train 0.5"},
	} {
		t.Run(name, func(t *testing.T) {
			if verdict, _ := judge(t, c.config, c.members); show(verdict) != c.want {
				t.Errorf("got %q, want %q", show(verdict), c.want)
			}
		})
	}
}

func TestGradersThatCompareSeeOnlyTheMembersThatStay(t *testing.T) {
	const config = `graders = [{name = "a"}, {name = "rank", kind = "external", scope = "group", weight = 10.0}]`
	ranked := func(a, rank messages.Score) member {
		return member{messages.Episode{GradeGroup: true}, map[string]messages.Score{"a": a, "rank": rank, messages.GroupGrader: rank}}
	}
	members := []member{ranked(score(1), score(0)), ranked(score(1), score(2)), ranked(messages.Score{}, score(5)), ranked(score(1), messages.Score{})}
	verdict, compared := judge(t, config, members)
	if got := show(verdict); got != "usable: -11 11 unscored unscored" || len(compared) != 3 || compared[2].Attempt.Member != 3 {
		t.Errorf("%s, after comparing %v", got, compared)
	}
	if verdict, compared = judge(t, config, members[1:3]); verdict.Outcome != messages.GroupTooSmall || compared != nil {
		t.Errorf("%s, after comparing %v", show(verdict), compared)
	}
}
