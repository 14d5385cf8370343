package runstate_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
)

const config = `
model.base_model = "sim"
runtime.files.tasks = "tasks.jsonl"
graders = [{name = "a"}]
training = {group_size = 2, groups_per_step = 1}
eval.sets.val.runtime.files.tasks = "val.jsonl"
`

type log struct {
	*runstate.State
	now time.Time
}

func (l *log) add(facts ...messages.Fact) []runstate.Event {
	l.now = l.now.Add(time.Second)
	return l.Apply(l.Seq+1, l.now, facts, nil)
}

func newLog() *log {
	l := &log{runstate.New(), time.Unix(1e9, 0)}
	l.add(&messages.Start{Recipe: messages.RecipeRL, Config: config, Sources: []messages.Source{
		{Lane: "train", Environment: "default", Tasks: 5}, {Lane: "val", Environment: "val", Tasks: 2},
	}})
	l.add(&messages.Ready{})
	return l
}

func admit(group messages.GroupID, version int) *messages.Admit {
	return &messages.Admit{Groups: []messages.Admission{{Group: group, Lane: "train", Environment: "default", Members: 2, Policy: messages.Policy{Version: version}}}}
}

func episode(a messages.AttemptID, id messages.EpisodeID) *messages.Episode {
	return &messages.Episode{ID: id, Attempt: a, Cause: messages.CauseFinished, Task: messages.Task{ID: "t", Row: "{}"}, Transcript: &messages.Transcript{Completion: "hi"}}
}

func grade(a messages.AttemptID, id messages.EpisodeID, reward float64) *messages.Grade {
	return &messages.Grade{Scores: []messages.Grading{{Attempt: a, Episode: id, Grader: "a", Score: messages.Score{Rewards: map[string]float64{"a": reward}}}}}
}

// step lists the facts of a step that trains one group, whose id is the step's.
func step(n int, checkpoint *messages.Checkpoint) []messages.Fact {
	id := messages.GroupID(n)
	a, b := messages.AttemptID{Group: id}, messages.AttemptID{Group: id, Member: 1}
	return []messages.Fact{
		admit(id, n), &messages.Attempt{ID: a}, &messages.Attempt{ID: b}, &messages.Started{Attempt: a, Episode: "a"},
		episode(a, "a"), episode(b, "b"), grade(a, "a", 0), grade(b, "b", 1),
		&messages.Verdict{Group: id, Outcome: messages.Usable},
		&messages.Batch{Step: n, Episodes: []messages.BatchEpisode{{Attempt: a, Episode: "a"}, {Attempt: b, Episode: "b"}}},
		&messages.Step{Step: n, Policy: messages.Policy{Version: n + 1}, Checkpoint: checkpoint},
	}
}

func TestTheFirstResultCounts(t *testing.T) {
	l, a, b := newLog(), messages.AttemptID{}, messages.AttemptID{Member: 1}
	first := episode(a, "first")
	l.add(admit(0, 0), &messages.Started{Attempt: a, Episode: "first"}, &messages.Started{Attempt: a, Episode: "first"})
	l.add(first, episode(a, "twin"), grade(a, "twin", 9), grade(a, "first", 1), grade(a, "first", 2))
	l.add(&messages.Cancel{Attempts: []messages.AttemptID{a, b}, Reason: messages.Cut}, episode(b, "late"))
	m, cut := l.Groups[0].Seats[0], l.Groups[0].Seats[1]
	if m.Episode.ID != "first" || m.Grade("a").Rewards["a"] != 1 || m.Lost != "" || len(m.Plays) != 1 {
		t.Errorf("the first member: %+v", m)
	}
	if cut.Episode != nil || cut.Lost != messages.Cut || len(l.Closable()) != 1 || l.Counts.Malformed != 0 || l.Counts.Ignored != 5 {
		t.Errorf("the cut member: %+v, with %+v", cut, l.Counts)
	}
	if m.Episode.Transcript != nil || m.Episode.Task.Row != "" || first.Transcript == nil {
		t.Error("the fold must leave text in the log, and the fact as it was")
	}
}

// A worker outlives a power cut of the broker, and finishes an attempt whose group's id has gone to another task.
func TestAnEpisodeOfAnotherTaskDoesNotCount(t *testing.T) {
	l := newLog()
	l.add(admit(0, 0))
	play := func(id messages.EpisodeID, lane, environment string, index int) {
		e := episode(messages.AttemptID{}, id)
		e.Lane, e.Environment, e.Index = lane, environment, &index
		l.add(e)
	}
	play("held out", "val", "default", 0)
	play("another environment", "train", "other", 0)
	play("another task", "train", "default", 1)
	play("its own", "train", "default", 0)
	if got := l.Groups[0].Seats[0].Episode.ID; got != "its own" || l.Counts.Ignored != 3 {
		t.Errorf("the episode %q counts, with %+v", got, l.Counts)
	}
}

// The bridge refuses a batch with tokens from a later version, and would do so again after each resume.
func TestAnEpisodeOfAVersionThatTheLogLostIsPlayedAgain(t *testing.T) {
	l := newLog()
	e := episode(messages.AttemptID{}, "early")
	e.VersionMax = 1
	l.add(admit(0, 0), e)
	if m := l.Groups[0].Seats[0]; m.Phase != runstate.Retrying || e.Cause != messages.CauseFinished {
		t.Errorf("the member is %+v, and the fact %+v", m, e)
	}
}

func TestFactsThatFitNothingAreCountedAndSkipped(t *testing.T) {
	l := newLog()
	l.add(admit(0, 0), episode(messages.AttemptID{}, "a"))
	unknown := grade(messages.AttemptID{}, "a", 1)
	unknown.Scores[0].Grader = "typo"
	facts := []messages.Fact{
		&messages.Admit{Groups: []messages.Admission{{Group: 1, Lane: "nowhere", Members: 2}}},
		&messages.Admit{Groups: []messages.Admission{{Group: 1, Lane: "train", Environment: "default", Members: 1 << 40}}},
		episode(messages.AttemptID{Group: 7}, "x"), episode(messages.AttemptID{Member: -1}, "x"),
		&messages.Episode{Attempt: messages.AttemptID{Member: 1}, Cause: "bored"},
		&messages.Batch{Step: 3}, &messages.Batch{Episodes: []messages.BatchEpisode{{}}}, &messages.Rows{}, &messages.Step{},
		&messages.Saved{Checkpoint: messages.Checkpoint{Version: 4}}, &messages.Resume{Config: "not = toml ="}, unknown,
	}
	for i, fact := range facts {
		if l.add(fact); l.Counts.Malformed != i+1 {
			t.Fatalf("%#v was taken", fact)
		}
	}
	l.Apply(l.Seq+1, l.now, nil, errors.New("truncated"))
	if warnings := l.Summary(l.now).Warnings; len(warnings) != 1 || !strings.Contains(warnings[0], "13 malformed messages") {
		t.Errorf("warnings: %q", warnings)
	}
	if len(l.Groups) != 1 || l.Groups[0].Pending != 2 || l.NextBatch != 0 || l.Config != config {
		t.Error("a skipped fact changed the run")
	}
}

func TestFactsInAnyOrderKeepTheStateWhole(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	pool := slices.Concat(step(0, nil), step(1, &messages.Checkpoint{Version: 2}), []messages.Fact{
		&messages.Admit{Groups: []messages.Admission{{Group: 2, Lane: "val", Environment: "val", Members: 1}}, Retries: []messages.AttemptID{{Try: 1}}},
		&messages.Verdict{Group: 2, Outcome: messages.Usable}, &messages.Verdict{Outcome: messages.Stale},
		&messages.Cancel{Attempts: []messages.AttemptID{{}}, Reason: messages.TimedOut},
		&messages.Cancel{Attempts: []messages.AttemptID{{Member: 1}}, Reason: messages.GraderError},
		&messages.Group{Members: []messages.GroupMember{{}}}, &messages.Exhausted{}, &messages.Resume{}, &messages.Claim{},
	})
	for range 40 {
		l := newLog()
		for range 120 {
			l.add(pool[random.IntN(len(pool))])
			sampling := 0
			for _, g := range l.Groups {
				for _, m := range g.Seats {
					if m.Sampling() {
						sampling++
					}
				}
			}
			if s := l.Summary(l.now); s.Queued+s.Sampling != sampling || s.ReadyGroups > s.OpenGroups {
				t.Fatalf("%d members are sampling, and the summary is %+v", sampling, s)
			}
		}
	}
}

func TestWhatRecoveryNeedsIsKept(t *testing.T) {
	l := newLog()
	var admitted []uint64
	for n, checkpoint := range []*messages.Checkpoint{{Version: 1, Path: "one"}, nil, nil} {
		admitted = append(admitted, l.Seq+1)
		for _, fact := range step(n, checkpoint) {
			l.add(fact)
		}
	}
	if l.KeepFrom() != admitted[1] || len(l.Batches) != 2 || l.PendingBatch() != nil {
		t.Errorf("keeps from %d, with %d batches; groups were admitted at %v", l.KeepFrom(), len(l.Batches), admitted)
	}
	l.add(&messages.Resource{Provider: "docker", Name: "box"})
	sandbox := l.Seq
	l.add(&messages.Saved{Checkpoint: messages.Checkpoint{Version: 3, Path: "three"}})
	if l.KeepFrom() != sandbox || len(l.Batches) != 0 || !slices.Equal(l.Superseded, []string{"one"}) {
		t.Errorf("keeps from %d, with %d batches, and drops %v", l.KeepFrom(), len(l.Batches), l.Superseded)
	}
	if l.add(&messages.Resource{Provider: "docker", Name: "box", Released: true}); l.KeepFrom() != l.Seq {
		t.Errorf("keeps from %d of %d", l.KeepFrom(), l.Seq)
	}
}

func TestAStepReportsItsGroupsAfterARestore(t *testing.T) {
	l, facts := newLog(), step(0, nil)
	l.add(facts[:len(facts)-1]...)
	l.Extra = []byte("the monitor's")
	snapshot, err := l.Snapshot()
	if err != nil {
		t.Fatal(err)
	}
	if l.State, err = runstate.Restore(snapshot); err != nil {
		t.Fatal(err)
	}
	events := l.add(facts[len(facts)-1])
	g := events[0].(runstate.GroupClosed).Group
	if m := g.Seats[1]; *g.Step != 0 || m.Verdict.Outcome != messages.Trained || m.Grade("a").Rewards["a"] != 1 || m.Group() != g {
		t.Errorf("the trained member: %+v", m)
	}
	if len(events[1].(runstate.StepTaken).Groups) != 1 || string(l.Extra) != "the monitor's" {
		t.Errorf("events %v, extra %q", events, l.Extra)
	}
	if _, err := runstate.Restore(snapshot[:len(snapshot)/2]); err == nil {
		t.Error("half a snapshot was restored")
	}
	if _, err := runstate.Restore([]byte{200}); !errors.Is(err, messages.ErrNewerFormat) {
		t.Errorf("a later format gives %v", err)
	}
}

func TestTimeThatARunWasDownDoesNotCount(t *testing.T) {
	l := newLog()
	l.add(admit(0, 0), &messages.Started{Episode: "a"})
	l.add(&messages.Attempt{ID: messages.AttemptID{Member: 1}})
	l.now = l.now.Add(12 * time.Hour)
	l.add(&messages.Resume{})
	if l.add(episode(messages.AttemptID{}, "a")); l.Groups[0].Seats[0].Seconds != 2 {
		t.Errorf("the episode ran for %v s", l.Groups[0].Seats[0].Seconds)
	}
}

func TestAGradeForAnotherEnvironmentsEpisodeIsNoFault(t *testing.T) {
	l := &log{runstate.New(), time.Unix(1e9, 0)}
	l.add(&messages.Start{Recipe: messages.RecipeRL, Config: config + `eval.sets.val.graders = [{name = "outside", kind = "external"}]`, Sources: []messages.Source{
		{Lane: "train", Environment: "default", Tasks: 5}, {Lane: "val", Environment: "val", Tasks: 2},
	}})
	stray := grade(messages.AttemptID{}, "a", 1)
	stray.Scores[0].Grader = "outside"
	l.add(&messages.Ready{}, admit(0, 0), episode(messages.AttemptID{}, "a"), stray)
	if l.Counts.Malformed != 0 || l.Counts.Ignored != 1 || len(l.Groups[0].Seats[0].Grades) != 0 {
		t.Errorf("the counts are %+v", l.Counts)
	}
}
