// Package batcher judges groups, ends the waits that run out, and forms batches. docs/scheduling.md has the rules.
package batcher

import (
	"slices"
	"time"

	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/pkg/messages"
)

const (
	// maxMembers bounds the members that one decision judges or cancels, and so its size. What is
	// left over goes in the next.
	maxMembers = 1024
	// maxBatchTokens keeps a step's request under the 1 GiB that trainers take, and so bounds the bridge's memory.
	maxBatchTokens = 60_000_000
	// minPatience keeps a busy machine's pauses from cutting episodes that take milliseconds.
	minPatience = time.Second
	// maxPatience only keeps a huge patience from overflowing a duration.
	maxPatience = 365 * 24 * time.Hour
)

// Decide returns the facts that the batcher owes the log, and when to ask again if no fact comes
// before then. A zero time means that only a fact can change the answer.
func Decide(s *runstate.State, now time.Time) ([]messages.Fact, time.Time) {
	if !s.Running() || s.Unreadable != "" {
		return nil, time.Time{}
	}
	d := decision{state: s, alarm: runstate.Alarm{Now: now}}
	// Drops go alone, so that the other rules never see a group that is about to go.
	if d.dropLate(); len(d.facts) == 0 {
		d.formBatch()
		d.endWaits()
		d.closeGroups()
	}
	// Cancels go first: a crash after them repeats the verdict, but one after the verdict would leave workers sampling.
	var facts []messages.Fact
	for _, cancel := range d.cancels {
		facts = append(facts, cancel)
	}
	return append(facts, d.facts...), d.alarm.Next
}

type decision struct {
	state   *runstate.State
	alarm   runstate.Alarm
	cancels []*messages.Cancel
	facts   []messages.Fact
	members int
}

func (d *decision) full() bool { return d.members >= maxMembers }

func (d *decision) cancel(m *runstate.Member, reason messages.Outcome) {
	i := slices.IndexFunc(d.cancels, func(c *messages.Cancel) bool { return c.Reason == reason })
	if i < 0 {
		i, d.cancels = len(d.cancels), append(d.cancels, &messages.Cancel{Reason: reason})
	}
	d.cancels[i].Attempts = append(d.cancels[i].Attempts, m.Attempt)
	d.members++
}

// dropLate drops the groups that no batch can take any more.
func (d *decision) dropLate() {
	s, reason := d.state, messages.Stale
	if s.StepsSpent() {
		reason = messages.RunEnded
	}
	for _, g := range s.Open() {
		if d.full() || (reason == messages.Stale && s.Due(g) >= s.NextBatch) {
			return
		}
		for _, m := range g.Seats {
			if m.Sampling() {
				d.cancel(m, reason)
			}
		}
		d.facts, d.members = append(d.facts, drop(g, reason)), d.members+len(g.Seats)
	}
}

func (d *decision) closeGroups() {
	for _, g := range d.state.Closable() {
		if d.full() {
			return
		}
		d.facts, d.members = append(d.facts, judge(&d.state.Settings, g)), d.members+len(g.Seats)
	}
}

func (d *decision) formBatch() {
	s := d.state
	groups, size := s.Complete(), s.Settings.BatchGroups
	last := s.Exhausted && len(groups) == len(s.Open()) && len(groups) <= size
	if !s.Idle() || len(groups) == 0 || (len(groups) < size && !last) {
		return
	}
	if groups = groups[:min(size, len(groups))]; !leavesSeats(s, groups) {
		return
	}
	if n := fitting(groups); n < len(groups) {
		groups, last = groups[:n], false
	}
	batch := &messages.Batch{Step: s.NextBatch, Last: last || s.NextBatch+1 == s.Settings.MaxSteps}
	for _, g := range groups {
		for _, m := range g.Seats {
			if m.Verdict.Outcome == messages.Usable {
				batch.Episodes = append(batch.Episodes, messages.BatchEpisode{
					Attempt: m.Attempt, Episode: m.Episode.ID, Tokens: *m.Episode.Tokens, Advantage: *m.Verdict.Advantage,
				})
			}
		}
	}
	d.facts = append(d.facts, batch)
}

// fitting returns how many of the first groups one step can carry, and at least one.
func fitting(groups []*runstate.Group) int {
	total := 0
	for i, g := range groups {
		if total += tokens(g.Seats); total > maxBatchTokens {
			return max(i, 1)
		}
	}
	return len(groups)
}

// leavesSeats reports whether the groups that a batch leaves open, taken oldest first, all still
// train by their due batch. A batch of the oldest groups passes: no other would do better.
func leavesSeats(s *runstate.State, batch []*runstate.Group) bool {
	newest := batch[len(batch)-1]
	if s.Open()[len(batch)-1] == newest {
		return true
	}
	var complete, pending int
	share, size := s.Share(), s.Settings.BatchGroups
	for _, g := range s.Open() {
		if g.Outcome == messages.Usable && g.Group <= newest.Group {
			continue
		}
		if ahead := complete + int(share*float64(pending)); s.NextBatch+1+ahead/size > s.Due(g) {
			return false
		}
		if g.Outcome == messages.Usable {
			complete++
		} else {
			pending++
		}
	}
	return true
}

// endWaits cancels stragglers, and the members that are past a deadline or out of tries.
func (d *decision) endWaits() {
	s := d.state
	if d.cutStragglers(); d.members > 0 {
		return
	}
	d.expire(s.Abandoned(), 0, messages.Outcome(messages.CauseWorkerLost))
	for _, source := range s.Sources {
		d.expire(source.Queues[runstate.StagePlay].Taken(), s.Settings.RolloutTimeout, messages.TimedOut)
		d.expire(source.Queues[runstate.StageGrade].Taken(), source.GradeTimeout, messages.GraderError)
		d.expire(source.Queues[runstate.StageCompare].Taken(), source.GradeTimeout, messages.GraderError)
	}
}

func (d *decision) expire(line *runstate.Line, limit time.Duration, reason messages.Outcome) {
	for m := range line.All() {
		if d.full() || !d.alarm.Passed(m.Since, limit) {
			return
		}
		d.cancel(m, reason)
	}
}

func (d *decision) cutStragglers() {
	s := d.state
	if !s.Idle() || s.Settings.Staleness == 0 || len(s.Open()) == 0 || s.Due(s.Open()[0]) > s.NextBatch {
		return
	}
	for _, source := range s.Sources {
		// Typical is 0 before the first step, and wherever no training episode has finished.
		if source.Typical == 0 {
			continue
		}
		patience := max(minPatience, time.Duration(min(s.Settings.Patience*source.Typical, maxPatience.Seconds())*float64(time.Second)))
		for m := range source.Queues[runstate.StagePlay].Taken().All() {
			if d.full() || !d.alarm.Passed(m.Since, patience) {
				break
			}
			if m.Phase == runstate.Playing && s.Due(m.Group()) <= s.NextBatch {
				d.cancel(m, messages.Cut)
			}
		}
	}
}
