package checker

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/rollmill/rollmill/pkg/messages"
)

// Rule is one thing that must hold of every run, whatever was killed.
type Rule string

// The rules.
const (
	Kept        Rule = "every recorded episode is kept"
	OneResult   Rule = "exactly one result of each attempt counts"
	TrainedOnce Rule = "each batch is in the final weights once"
	Accounted   Rule = "every drawn task ends trained or with a recorded reason"
	NoGap       Rule = "the steps have no gap"
	Fresh       Rule = "no token trains beyond the staleness limit"
	NotOurs     Rule = "a failure of ours is never graded"
	Fenced      Rule = "a decider's facts do not repeat"
)

// Violation is a broken rule.
type Violation struct {
	Rule   Rule
	Detail string
}

// Report is the checker's finding.
type Report struct {
	Violations []Violation
	// Episodes counts the attempts with a result, and Retries those that followed a failure of ours.
	Episodes, Retries int
	// Restarted counts the plays that began again because an earlier one had no result yet, and Duplicates the plays
	// that were sampled to their end though the attempt already had one.
	Restarted, Duplicates int
	Steps, Claims, MaxLag int
	// Outcomes counts the members of training groups by what became of them.
	Outcomes map[messages.Outcome]int
}

// String gives the figures.
func (r Report) String() string {
	return fmt.Sprintf("%d episodes, %d steps, lag up to %d, %d claims, %d retries, %d plays restarted, %d sampled twice (%.2f%%), members %v",
		r.Episodes, r.Steps, r.MaxLag, r.Claims, r.Retries, r.Restarted, r.Duplicates,
		100*float64(r.Duplicates)/float64(max(r.Episodes, 1)), r.Outcomes)
}

type group struct {
	messages.Admission
	members []member
	outcome messages.Outcome
	step    *int
}

type member struct {
	try   int
	plays map[messages.EpisodeID]bool
	// result is the first episode of the present try, unless a cancel came before it.
	result    *messages.Episode
	cancelled bool
	grades    map[string]messages.Score
	verdict   messages.MemberVerdict
	trained   bool
	rows      int
}

type checker struct {
	Evidence
	Report
	tasks   int
	groups  map[messages.GroupID]*group
	played  map[messages.EpisodeID]*messages.Episode
	results map[messages.AttemptID]bool
	batches []messages.Digest
	end     *messages.End
}

// Check holds the evidence against every rule.
func Check(e Evidence) Report {
	c := &checker{
		Evidence: e, Report: Report{Outcomes: map[messages.Outcome]int{}}, groups: map[messages.GroupID]*group{},
		played: map[messages.EpisodeID]*messages.Episode{}, results: map[messages.AttemptID]bool{},
	}
	for _, fact := range e.Facts {
		c.read(fact)
	}
	c.checkSteps()
	c.checkDraws()
	c.checkRows()
	return c.Report
}

func (c *checker) require(holds bool, rule Rule, format string, args ...any) bool {
	if !holds {
		c.Violations = append(c.Violations, Violation{rule, fmt.Sprintf(format, args...)})
	}
	return holds
}

// member returns the member whose present attempt is id, or nil.
func (c *checker) member(id messages.AttemptID) *member {
	if g := c.groups[id.Group]; g != nil && id.Member < len(g.members) && g.members[id.Member].try == id.Try {
		return &g.members[id.Member]
	}
	return nil
}

func (c *checker) read(fact messages.Fact) {
	switch f := fact.(type) {
	case *messages.Start:
		for _, source := range f.Sources {
			if source.Lane == messages.TrainLane {
				c.tasks = source.Tasks
			}
		}
	case *messages.Claim:
		c.Claims++
	case *messages.Admit:
		c.admit(f)
	case *messages.Started:
		if m := c.member(f.Attempt); m != nil && !m.plays[f.Episode] {
			if m.plays[f.Episode] = true; len(m.plays) > 1 {
				c.Restarted++
			}
		}
	case *messages.Episode:
		c.episode(f)
	case *messages.Cancel:
		for _, id := range f.Attempts {
			if m := c.member(id); m != nil && m.result == nil {
				m.cancelled = true
			}
		}
	case *messages.Grade:
		for _, grading := range f.Scores {
			c.grade(grading)
		}
	case *messages.Verdict:
		c.verdict(f)
	case *messages.Batch:
		c.batch(f)
	case *messages.Step:
		c.require(f.Step == c.Report.Steps && f.Step < len(c.batches) && f.Policy.Version == f.Step+1, NoGap,
			"step %d follows %d steps and %d batches", f.Step, c.Report.Steps, len(c.batches))
		c.Report.Steps++
	case *messages.End:
		c.end = f
	}
}

func (c *checker) admit(f *messages.Admit) {
	for _, a := range f.Groups {
		if !c.require(c.groups[a.Group] == nil, Fenced, "group %d is admitted twice", a.Group) {
			continue
		}
		g := &group{Admission: a, members: make([]member, a.Members)}
		for i := range g.members {
			g.members[i] = newMember(0)
		}
		c.groups[a.Group] = g
	}
	for _, id := range f.Retries {
		before := id
		before.Try--
		if m := c.member(before); c.require(m != nil, Fenced, "attempt %s does not follow the try before it", id) {
			c.require(m.result == nil || !m.result.Cause.Graded(), Kept, "attempt %s replaces a recorded episode", id)
			*m = newMember(id.Try)
			c.Retries++
		}
	}
}

func newMember(try int) member {
	return member{try: try, plays: map[messages.EpisodeID]bool{}, grades: map[string]messages.Score{}}
}

func (c *checker) episode(f *messages.Episode) {
	if c.played[f.ID] != nil {
		return // The same play, appended again after a lost reply.
	}
	c.played[f.ID] = f
	// The sim backend answers every prompt in full and in time, so any other graded ending was caused by a fault.
	c.require(!f.Cause.Graded() || (f.Cause == messages.CauseFinished && f.Generations > 0), NotOurs,
		"attempt %s ended as %s after %d generations: %s", f.Attempt, f.Cause, f.Generations, f.Detail)
	// A worker may finish an attempt that the log lost with its tail: before its group's id is used again, or after.
	g := c.groups[f.Attempt.Group]
	if g == nil || (f.Index != nil && (*f.Index != g.Index || f.Lane != g.Lane)) {
		return
	}
	// The same goes for a retry.
	if f.Attempt.Member < len(g.members) && f.Attempt.Try > g.members[f.Attempt.Member].try {
		return
	}
	if c.results[f.Attempt] {
		if f.Cause.Graded() {
			c.Duplicates++
		}
		return
	}
	c.results[f.Attempt] = true
	c.Episodes++
	if m := c.member(f.Attempt); m != nil && !m.cancelled && g.outcome == "" {
		m.result = f
		if f.Lane == messages.TrainLane && f.VersionMax > c.Report.Steps {
			// The log has lost that version's step, so the attempt must be played again.
			m.result = &messages.Episode{ID: f.ID, Attempt: f.Attempt, Cause: messages.CauseWorkerLost}
		}
	}
}

func (c *checker) grade(f messages.Grading) {
	if e := c.played[f.Episode]; e != nil {
		c.require(e.Cause.Graded(), NotOurs, "attempt %s ended as %s and was graded", f.Attempt, e.Cause)
	}
	if m := c.member(f.Attempt); m != nil && m.result != nil && m.result.ID == f.Episode {
		if _, graded := m.grades[f.Grader]; !graded {
			m.grades[f.Grader] = f.Score
		}
	}
}

func (c *checker) verdict(f *messages.Verdict) {
	g := c.groups[f.Group]
	open := g != nil && g.step == nil && (g.outcome == "" || (g.outcome == messages.Usable && f.Outcome != messages.Usable))
	if !c.require(open, Fenced, "group %d gets a verdict of %s while it is not open", f.Group, f.Outcome) {
		return
	}
	c.require(f.Outcome != "", Accounted, "group %d is closed with no reason", f.Group)
	// A group that is dropped whole may cross with its members' results on the way to the log.
	dropped := f.Outcome == messages.Stale || f.Outcome == messages.RunEnded
	g.outcome = f.Outcome
	for _, v := range f.Members {
		g.members[v.Member].verdict = v
	}
	for i := range g.members {
		m, v := &g.members[i], g.members[i].verdict
		if !dropped && m.result != nil && m.result.Cause.Graded() {
			c.require(v.Episode != "", Kept, "the verdict on attempt %s leaves out its recorded episode", m.result.Attempt)
		}
		if v.Episode != "" {
			c.require(m.result != nil && v.Episode == m.result.ID, OneResult,
				"member %d of group %d is judged by episode %s, which is not its first result", i, f.Group, v.Episode)
		}
		if v.Reward != nil && m.result != nil {
			c.require(m.result.Cause.Graded(), NotOurs, "attempt %s ended as %s and has a reward", m.result.Attempt, m.result.Cause)
			c.require(len(m.grades) > 0 && math.Abs(*v.Reward-m.reward()) < 1e-9, OneResult,
				"attempt %s has reward %g, and its first grades give %g", m.result.Attempt, *v.Reward, m.reward())
		}
	}
}

func (m *member) reward() (sum float64) {
	for _, score := range m.grades {
		for _, reward := range score.Rewards {
			sum += reward
		}
	}
	return sum
}

func (c *checker) batch(f *messages.Batch) {
	c.require(f.Step == len(c.batches), NoGap, "batch %d follows %d batches", f.Step, len(c.batches))
	c.batches = append(c.batches, f.Digest())
	for _, e := range f.Episodes {
		m, g := c.member(e.Attempt), c.groups[e.Attempt.Group]
		first := m != nil && m.result != nil && m.result.ID == e.Episode && m.result.Tokens != nil && m.result.Tokens.Digest == e.Tokens.Digest
		if !c.require(first, OneResult, "batch %d holds episode %s, which is not the first result of %s", f.Step, e.Episode, e.Attempt) {
			continue
		}
		c.require(!m.trained && g.outcome == messages.Usable && (g.step == nil || *g.step == f.Step), OneResult,
			"batch %d holds attempt %s, whose group was already trained or dropped", f.Step, e.Attempt)
		m.trained, g.step = true, &f.Step
		lag := f.Step - m.result.VersionMin
		c.require(lag <= c.Evidence.MaxLag, Fresh, "batch %d trains attempt %s at a lag of %d", f.Step, e.Attempt, lag)
		c.Report.MaxLag = max(c.Report.MaxLag, lag)
	}
}

func (c *checker) checkSteps() {
	c.require(c.Report.Steps == len(c.batches), NoGap, "%d batches have %d steps", len(c.batches), c.Report.Steps)
	c.require(slices.Equal(c.Applied, c.batches), TrainedOnce, "the weights hold %d batches, which are not the log's %d", len(c.Applied), len(c.batches))
	c.require(len(c.Evidence.Steps) == c.Report.Steps, NoGap, "steps.jsonl has %d rows for %d steps", len(c.Evidence.Steps), c.Report.Steps)
	for i, row := range c.Evidence.Steps {
		if !c.require(row.Step == i, NoGap, "row %d of steps.jsonl is step %d", i, row.Step) {
			return
		}
	}
}

// checkDraws follows each epoch through: no task twice, and none left out before the next epoch begins.
func (c *checker) checkDraws() {
	c.require(c.end != nil && c.end.Status == messages.StatusDone, Accounted, "the run did not end as done: %+v", c.end)
	epoch, drawn := 0, map[int]bool{}
	for _, id := range slices.Sorted(maps.Keys(c.groups)) {
		g := c.groups[id]
		if g.Lane != messages.TrainLane {
			continue
		}
		if len(drawn) == c.tasks {
			epoch, drawn = epoch+1, map[int]bool{}
		}
		c.require(g.Epoch == epoch && !drawn[g.Index], Accounted, "group %d draws task %d of epoch %d out of turn", id, g.Index, g.Epoch)
		drawn[g.Index] = true
		c.require(g.step != nil || (g.outcome != "" && g.outcome != messages.Usable), Accounted, "group %d is neither trained nor dropped", id)
		for i, m := range g.members {
			c.require(g.step == nil || m.trained || (m.verdict.Outcome != "" && m.verdict.Outcome != messages.Usable), Kept,
				"member %d of group %d was left out of its batch for no reason", i, id)
		}
	}
	if c.end != nil && c.end.Reason == "exhausted" {
		c.require(len(drawn) == c.tasks, Accounted, "the tasks ran out with %d of %d drawn", len(drawn), c.tasks)
	}
}

func (c *checker) checkRows() {
	for _, row := range c.Rollouts {
		g := c.groups[row.Group]
		if !c.require(g != nil && row.Member < len(g.members), Accounted, "rollouts.jsonl has a row of group %d, which the log lacks", row.Group) {
			continue
		}
		m := &g.members[row.Member]
		m.rows++
		c.Outcomes[row.Status]++
		c.require(row.Status != "" && (row.Status == messages.Trained) == m.trained && (!m.trained || (row.Step != nil && *row.Step == *g.step)),
			Accounted, "rollouts.jsonl and the log disagree on member %d of group %d", row.Member, row.Group)
		if want := m.verdict.Reward; want != nil {
			c.require(row.Reward != nil && *row.Reward == *want, Kept, "rollouts.jsonl lacks the reward of member %d of group %d", row.Member, row.Group)
		}
	}
	for id, g := range c.groups {
		for i, m := range g.members {
			c.require(m.rows == 1 || g.Lane != messages.TrainLane, Accounted, "rollouts.jsonl has %d rows for member %d of group %d", m.rows, i, id)
		}
	}
}
