package checker

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rollmill/rollmill/pkg/messages"
)

// sound is a run of two steps, each on one group of two. Member 0 of each group is played twice.
func sound() *Evidence {
	e := &Evidence{MaxLag: 1}
	add := func(facts ...messages.Fact) { e.Facts = append(e.Facts, facts...) }
	add(&messages.Start{Sources: []messages.Source{{Lane: messages.TrainLane, Tasks: 2}}})
	for step := range 2 {
		id := messages.GroupID(step)
		add(&messages.Admit{Groups: []messages.Admission{{Group: id, Lane: messages.TrainLane, Index: step, Members: 2}}})
		verdict, batch := &messages.Verdict{Group: id, Outcome: messages.Usable}, &messages.Batch{Step: step}
		for play, member := range []int{0, 1, 0} {
			attempt, name := messages.AttemptID{Group: id, Member: member}, messages.EpisodeID(fmt.Sprint("e", step, play))
			tokens, reward := messages.Ref{Digest: messages.Digest(name)}, float64(play)
			add(&messages.Started{Attempt: attempt, Episode: name},
				&messages.Episode{ID: name, Attempt: attempt, Cause: messages.CauseFinished, Generations: 1, Tokens: &tokens},
				&messages.Grade{Scores: []messages.Grading{{Attempt: attempt, Episode: name, Score: messages.Score{Rewards: map[string]float64{"r": reward}}}}})
			if play < 2 {
				verdict.Members = append(verdict.Members, messages.MemberVerdict{Member: member, Episode: name, Outcome: messages.Usable, Reward: &reward})
				batch.Episodes = append(batch.Episodes, messages.BatchEpisode{Attempt: attempt, Episode: name, Tokens: tokens})
				e.Rollouts = append(e.Rollouts, RolloutRow{Group: id, Member: member, Status: messages.Trained, Step: &step, Reward: &reward})
			}
		}
		add(verdict, batch, &messages.Step{Step: step, Policy: messages.Policy{Version: step + 1}})
		e.Applied, e.Steps = append(e.Applied, batch.Digest()), append(e.Steps, StepRow{step})
	}
	add(&messages.End{Status: messages.StatusDone, Reason: "exhausted"})
	return e
}

func nth[F messages.Fact](e *Evidence, n int) F {
	var all []F
	for _, fact := range e.Facts {
		if f, ok := fact.(F); ok {
			all = append(all, f)
		}
	}
	return all[n]
}

func (e *Evidence) after(at, fact messages.Fact) {
	e.Facts = slices.Insert(e.Facts, slices.Index(e.Facts, at)+1, fact)
}

func (e *Evidence) remove(facts ...messages.Fact) {
	e.Facts = slices.DeleteFunc(e.Facts, func(f messages.Fact) bool { return slices.Contains(facts, f) })
}

func TestASoundRunPassesAndItsDuplicatesAreCounted(t *testing.T) {
	r := Check(*sound())
	if len(r.Violations) > 0 || r.Episodes != 4 || r.Duplicates != 2 || r.Restarted != 2 || r.MaxLag != 1 {
		t.Errorf("%v: %v", r, r.Violations)
	}
}

func TestTheResultsOfLostAttemptsDoNotCount(t *testing.T) {
	e := sound()
	lost := messages.Episode{ID: "early", Attempt: messages.AttemptID{Group: 1}, Cause: messages.CauseFinished, Generations: 1}
	other := lost
	other.ID, other.Lane, other.Index = "another task", messages.TrainLane, new(0)
	e.after(nth[*messages.Step](e, 0), &lost)
	e.after(nth[*messages.Admit](e, 1), &other)
	if r := Check(*e); len(r.Violations) > 0 || r.Episodes != 4 {
		t.Errorf("%v: %v", r, r.Violations)
	}
}

func TestTheResultOfALostRetryDoesNotHideTheRealOne(t *testing.T) {
	first, retry := messages.AttemptID{}, messages.AttemptID{Try: 1}
	r := Check(Evidence{Facts: []messages.Fact{
		&messages.Admit{Groups: []messages.Admission{{Members: 1}}},
		&messages.Episode{ID: "failed", Attempt: first, Cause: messages.CauseSampler},
		&messages.Episode{ID: "lost", Attempt: retry, Cause: messages.CauseFinished, Generations: 1},
		&messages.Admit{Retries: []messages.AttemptID{retry}},
		&messages.Episode{ID: "real", Attempt: retry, Cause: messages.CauseFinished, Generations: 1},
		&messages.Verdict{Outcome: messages.GroupTooSmall, Members: []messages.MemberVerdict{{Episode: "real"}}},
	}})
	if slices.ContainsFunc(r.Violations, func(v Violation) bool { return v.Rule == OneResult }) {
		t.Error(r.Violations)
	}
}

func TestEachRuleFailsWhenItIsBroken(t *testing.T) {
	for _, c := range []struct {
		name   string
		rule   Rule
		damage func(*Evidence)
	}{
		{"a verdict forgets an episode", Kept, func(e *Evidence) { nth[*messages.Verdict](e, 0).Members[1] = messages.MemberVerdict{Member: 1} }},
		{"a recorded episode is played again", Kept, func(e *Evidence) {
			e.after(nth[*messages.Episode](e, 1), &messages.Admit{Retries: []messages.AttemptID{{Member: 1, Try: 1}}})
		}},
		{"a batch leaves out a usable member", Kept, func(e *Evidence) { b := nth[*messages.Batch](e, 0); b.Episodes = b.Episodes[:1] }},
		{"a row loses its reward", Kept, func(e *Evidence) { e.Rollouts[0].Reward = nil }},
		{"the second play is judged", OneResult, func(e *Evidence) { nth[*messages.Verdict](e, 0).Members[0].Episode = "e0 2" }},
		{"the second play's tokens train", OneResult, func(e *Evidence) { nth[*messages.Batch](e, 0).Episodes[0].Tokens.Digest = "e0 2" }},
		{"another task's episode trains", OneResult, func(e *Evidence) {
			played := nth[*messages.Episode](e, 1)
			played.Lane, played.Index = messages.TrainLane, new(1)
		}},
		{"an episode of a lost version trains", OneResult, func(e *Evidence) {
			played := nth[*messages.Episode](e, 1)
			played.Lane, played.VersionMax = messages.TrainLane, 1
		}},
		{"a second grade counts", OneResult, func(e *Evidence) { nth[*messages.Verdict](e, 0).Members[0].Reward = new(2.0) }},
		{"an episode trains twice", OneResult, func(e *Evidence) {
			b := nth[*messages.Batch](e, 1)
			b.Episodes = append(b.Episodes, nth[*messages.Batch](e, 0).Episodes[0])
		}},
		{"a batch is applied twice", TrainedOnce, func(e *Evidence) { e.Applied = append(e.Applied, e.Applied[1]) }},
		{"a batch is not replayed", TrainedOnce, func(e *Evidence) { e.Applied = e.Applied[1:] }},
		{"batches are replayed out of order", TrainedOnce, func(e *Evidence) { slices.Reverse(e.Applied) }},
		{"a group is never closed", Accounted, func(e *Evidence) { e.remove(nth[*messages.Verdict](e, 1), nth[*messages.Batch](e, 1)) }},
		{"a task is drawn twice in an epoch", Accounted, func(e *Evidence) { nth[*messages.Admit](e, 1).Groups[0].Index = 0 }},
		{"a task is skipped", Accounted, func(e *Evidence) { nth[*messages.Start](e, 0).Sources[0].Tasks = 3 }},
		{"a row is repeated", Accounted, func(e *Evidence) { e.Rollouts = append(e.Rollouts, e.Rollouts[0]) }},
		{"a row is missing", Accounted, func(e *Evidence) { e.Rollouts = e.Rollouts[1:] }},
		{"the run fails", Accounted, func(e *Evidence) { nth[*messages.End](e, 0).Status = messages.StatusFailed }},
		{"the log skips a step", NoGap, func(e *Evidence) { e.remove(nth[*messages.Step](e, 0)) }},
		{"steps.jsonl repeats a step", NoGap, func(e *Evidence) { e.Steps[1].Step = 0 }},
		{"a stale episode trains", Fresh, func(e *Evidence) { e.MaxLag = 0 }},
		{"a sampler's failure is graded", NotOurs, func(e *Evidence) { nth[*messages.Episode](e, 0).Cause = messages.CauseSampler }},
		{"a pause is blamed on the policy", NotOurs, func(e *Evidence) { nth[*messages.Episode](e, 0).Cause = messages.CauseTimeLimit }},
		{"a twin scheduler admits", Fenced, func(e *Evidence) { a := nth[*messages.Admit](e, 0); e.after(a, a) }},
		{"a twin batcher judges", Fenced, func(e *Evidence) { v := nth[*messages.Verdict](e, 0); e.after(v, v) }},
	} {
		e := sound()
		c.damage(e)
		if found := Check(*e).Violations; !slices.ContainsFunc(found, func(v Violation) bool { return v.Rule == c.rule }) {
			t.Errorf("%s: want %q broken, got %v", c.name, c.rule, found)
		}
	}
}

func TestATornLineIsAnError(t *testing.T) {
	path := filepath.Join(t.TempDir(), "steps.jsonl")
	for text, torn := range map[string]bool{"{\"step\":0}\n": false, "{\"step\":0}": true, "{\"st{\"step\":1}\n": true} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if err := readRows(path, new([]StepRow)); (err != nil) != torn {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
