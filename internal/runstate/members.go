package runstate

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/rollmill/rollmill/pkg/messages"
)

const (
	// maxMembers refuses a group size that only a damaged fact would hold.
	maxMembers = 1 << 16
	replyBytes = 80
)

func (s *State) admit(f *messages.Admit) error {
	groups, retries := each(s, f.Groups, s.openGroup), each(s, f.Retries, s.retry)
	if groups == nil {
		return nil
	}
	return retries
}

func (s *State) openGroup(a messages.Admission) error {
	if a.Group < s.NextGroup {
		return errIgnored
	}
	g := &Group{Admission: a, Seq: s.Seq, At: s.Now, Pending: a.Members}
	if !s.attach(g) || a.Members < 1 || a.Members > maxMembers || a.Index < 0 || a.Index >= g.source.Tasks {
		return fmt.Errorf("group %d names no task of the run", a.Group)
	}
	if g.training {
		g.source.Drawn++
		g.source.Charged++
		s.open.add(g)
	} else if round := s.round(a.Lane, a.Policy.Version); round != nil && round.Admitted < round.Total {
		round.Admitted++
	} else {
		return fmt.Errorf("group %d belongs to no eval of lane %q", a.Group, a.Lane)
	}
	s.NextGroup, s.Groups[a.Group] = a.Group+1, g
	members := make([]Member, a.Members)
	g.Seats = make([]*Member, a.Members)
	for i := range members {
		m := &members[i]
		m.Attempt, m.group, g.Seats[i] = messages.AttemptID{Group: a.Group, Member: i}, g, m
		g.source.sampling++
		s.move(m, Admitted)
	}
	return nil
}

func (s *State) attach(g *Group) bool {
	g.source = s.Source(g.Lane, g.Environment)
	g.training = g.Lane == messages.TrainLane && s.Start.Recipe == messages.RecipeRL
	return g.source != nil
}

// seat returns the member that an attempt is for, whatever its try.
func (s *State) seat(id messages.AttemptID) (*Member, error) {
	g := s.Groups[id.Group]
	if g == nil && id.Group >= 0 && id.Group < s.NextGroup {
		return nil, errIgnored
	}
	if g == nil || id.Member < 0 || id.Member >= len(g.Seats) {
		return nil, fmt.Errorf("attempt %s was never admitted", id)
	}
	return g.Seats[id.Member], nil
}

// member returns the member whose present attempt is id, if it is in one of the phases from first to last.
func (s *State) member(id messages.AttemptID, first, last Phase) (*Member, error) {
	m, err := s.seat(id)
	if err == nil && (m.Attempt != id || m.Phase < first || m.Phase > last) {
		return nil, errIgnored
	}
	return m, err
}

// move is the only place where a member changes phase, so lines and counts follow from it.
func (s *State) move(m *Member, to Phase) {
	g := m.group
	if m.Sampling() && to >= Grading {
		g.source.sampling--
	}
	if m.Phase != Done && to == Done {
		if g.Pending--; g.Pending == 0 {
			s.closable.add(g)
		}
	} else if m.Phase == Done && to != Done {
		g.Pending++
		s.closable.remove(g)
	}
	m.Phase, m.Passed = to, false
	s.enqueue(m)
}

func (s *State) enqueue(m *Member) {
	if m.line != nil {
		m.line.remove(m)
	}
	s.Moves++
	m.Since, m.Move = s.Now, s.Moves
	if line := s.lineOf(m); line != nil {
		line.push(m)
	}
}

func (s *State) lineOf(m *Member) *Line {
	switch {
	case m.Phase == Done:
		return nil
	case m.Phase == Admitted:
		return &s.admitted
	case m.Phase == Retrying:
		return &s.retrying
	case m.Phase == Playing && m.Lost != "":
		return &s.abandoned
	case m.Phase == Playing || m.Passed:
		return &m.queue().taken
	}
	return &m.queue().waiting
}

func (m *Member) stage() Stage {
	switch m.Phase {
	case Grading:
		return StageGrade
	case Comparing:
		return StageCompare
	}
	return StagePlay
}

func (m *Member) queue() *Queue { return &m.group.source.Queues[m.stage()] }

// answered notes that m's stage has a taker, which must have been given the members ahead of m too.
func (s *State) answered(m *Member) {
	queue := m.queue()
	queue.Answered = s.Now
	for m.line == &queue.waiting && queue.waiting.first != m {
		ahead := queue.waiting.first
		ahead.Passed = true
		s.enqueue(ahead)
	}
}

func (s *State) retry(id messages.AttemptID) error {
	m, err := s.seat(id)
	if err != nil {
		return err
	}
	if m.Phase != Retrying || id.Try != m.Attempt.Try+1 {
		return errIgnored
	}
	m.Attempt, m.Detail = id, ""
	s.Counts.Retries++
	s.move(m, Admitted)
	return nil
}

func (s *State) attempt(f *messages.Attempt) error {
	m, err := s.member(f.ID, Admitted, Admitted)
	if err != nil {
		return err
	}
	m.group.Task = f.Task.ID
	s.move(m, Queued)
	return nil
}

func (s *State) started(f *messages.Started) error {
	m, err := s.member(f.Attempt, Admitted, Playing)
	if err != nil {
		return err
	}
	if m.Lost != "" || slices.Contains(m.Plays, f.Episode) {
		return errIgnored
	}
	s.answered(m)
	s.Counts.Starts++
	if len(m.Plays) >= s.Settings.Tries {
		m.Lost = messages.Outcome(messages.CauseWorkerLost)
		m.Detail = fmt.Sprintf("started %d times with no result, last on worker %s", len(m.Plays), m.Worker)
	}
	m.Plays, m.Worker = append(m.Plays, f.Episode), f.Worker
	s.move(m, Playing)
	return nil
}

func (s *State) episode(f *messages.Episode) error {
	m, err := s.member(f.Attempt, Admitted, Playing)
	if err != nil {
		return err
	}
	if g := m.group; f.Index != nil && (*f.Index != g.Index || f.Lane != g.Lane || f.Environment != g.Environment) {
		return errIgnored
	}
	if m.group.training && f.VersionMax > s.Policy.Version {
		// The log has lost that version's step, and the bridge refuses a batch with tokens from a later version.
		lost := *f
		lost.Cause, lost.Detail = messages.CauseWorkerLost, fmt.Sprintf("sampled at version %d, which the log has lost", f.VersionMax)
		f = &lost
	}
	// A worker that gives up a play that the batcher still wants has failed like any other.
	ours := f.Cause.Ours() || f.Cause == messages.CauseCancelled
	discarded := f.Cause == messages.CauseUnversioned || f.Cause == messages.CauseTruncated || f.Cause == messages.CauseRejected
	if !ours && !discarded && !f.Cause.Graded() {
		return fmt.Errorf("attempt %s ended with the unknown cause %.40q", f.Attempt, f.Cause)
	}
	s.answered(m)
	s.Counts.Episodes++
	s.clock(m, !ours)
	m.Lost, m.Detail, m.Worker = "", "", cmp.Or(f.Worker, m.Worker)
	m.group.Task = cmp.Or(m.group.Task, f.Task.ID)
	if ours && s.tryAgain(m, string(f.Cause)+": "+Brief(f.Detail)) {
		return nil
	}
	kept := *f
	kept.Transcript, kept.Task.Row, kept.Index = nil, "", nil
	m.Episode, m.EpisodeSeq = &kept, s.Seq
	if f.Transcript != nil {
		m.Reply = clip(f.Transcript.Completion, replyBytes)
	}
	if !f.Cause.Graded() {
		m.Lost, m.Detail = messages.Outcome(f.Cause), Brief(f.Detail)
	}
	if f.Cause.Graded() || f.Cause == messages.CauseTruncated {
		s.Failures[StagePlay] = Streak{}
	} else {
		s.fail(StagePlay, m, string(f.Cause), m.Detail)
	}
	if f.Cause == messages.CauseAgentCrashed {
		s.Crashes = Streak{s.Crashes.Count + 1, fmt.Sprintf("task %s: %s", m.group.Task, Brief(f.Detail))}
	} else if f.Cause.Graded() {
		s.Crashes = Streak{}
	}
	if m.Awaited(false) != "" {
		s.move(m, Grading)
	} else {
		s.finishGrading(m, StageGrade)
	}
	return nil
}

// clock records how long the member's play ran.
func (s *State) clock(m *Member, representative bool) {
	if m.Phase != Playing {
		return
	}
	if m.Seconds = s.Now.Sub(m.Since).Seconds(); representative && m.group.training {
		m.group.source.noteDuration(m.Seconds)
	}
}

// tryAgain sets the member to wait for another try, if it has one left.
func (s *State) tryAgain(m *Member, why string) bool {
	if max(len(m.Plays), m.Attempt.Try+1) >= s.Settings.Tries {
		return false
	}
	m.Detail = why
	s.move(m, Retrying)
	return true
}

func (s *State) fail(stage Stage, m *Member, what, detail string) {
	s.Failures[stage] = Streak{s.Failures[stage].Count + 1, fmt.Sprintf("task %s, %s: %s", m.group.Task, what, detail)}
}

func (s *State) grade(f messages.Grading) error {
	m, err := s.member(f.Attempt, Grading, Comparing)
	if err != nil {
		return err
	}
	if m.Episode.ID != f.Episode || m.Grade(f.Grader) != nil {
		return errIgnored
	}
	compare, known := m.Phase == Comparing, false
	for grader := range m.Graders(compare) {
		known = known || grader.Name == f.Grader
	}
	if !known && s.namesGrader(f.Grader) {
		return errIgnored // An external grader is sent the episodes of every environment.
	} else if !known {
		return fmt.Errorf("attempt %s awaits no grader named %.40q", f.Attempt, f.Grader)
	}
	if m.Grades = append(m.Grades, Grade{f.Grader, f.Score}); m.Awaited(compare) == "" {
		s.answered(m)
		s.finishGrading(m, m.stage())
	}
	return nil
}

func (s *State) namesGrader(name string) bool {
	return slices.ContainsFunc(s.Sources, func(source *Source) bool {
		return slices.ContainsFunc(source.Graders, func(g Grader) bool { return g.Name == name })
	})
}

func (s *State) finishGrading(m *Member, stage Stage) {
	defer s.move(m, Done)
	if m.Lost != "" {
		return
	}
	if stage == StageGrade {
		s.Counts.Graded++
	}
	if own := m.Episode.Own; own != nil && own.Failure() != "" {
		s.fail(stage, m, "the environment's own score", Brief(own.Failure()))
		return
	}
	for _, grade := range m.Grades {
		if failure := grade.Failure(); failure != "" {
			s.fail(stage, m, "grader "+grade.Grader, Brief(failure))
			return
		}
	}
	s.Failures[stage] = Streak{}
}

// cancel ends a wait. An episode that reached the log before its cancel counts, and the cancel does not.
func (s *State) cancel(id messages.AttemptID, reason messages.Outcome) error {
	if reason == messages.GraderError {
		m, err := s.member(id, Grading, Comparing)
		if err != nil {
			return err
		}
		grader := "grader " + m.Awaited(m.Phase == Comparing)
		m.Lost, m.Detail = reason, grader+" gave no result in time"
		s.fail(m.stage(), m, grader, "no result in time")
		s.move(m, Done)
		return nil
	}
	m, err := s.member(id, Admitted, Retrying)
	if err != nil {
		return err
	}
	s.clock(m, m.Lost == "")
	switch reason {
	case messages.TimedOut:
		m.Detail = fmt.Sprintf("no result after %s", span(s.Now.Sub(m.Since)))
		if s.tryAgain(m, m.Detail) {
			return nil
		}
		fallthrough
	case messages.Outcome(messages.CauseWorkerLost):
		s.fail(StagePlay, m, string(reason), m.Detail)
	}
	m.Lost = cmp.Or(reason, messages.Outcome(messages.CauseCancelled))
	s.move(m, Done)
	return nil
}

func (s *State) compare(f *messages.Group) error {
	g := s.Groups[f.Group]
	if g == nil || g.Compared || g.Pending > 0 || g.Outcome != "" {
		return errIgnored
	}
	g.Compared = true
	for _, asked := range f.Members {
		if m, err := s.member(asked.Attempt, Done, Done); err == nil && m.group == g && m.Awaited(true) != "" {
			s.move(m, Comparing)
		}
	}
	return nil
}
