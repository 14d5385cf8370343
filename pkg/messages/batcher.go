package messages

import "strconv"

// Cancel tells workers to stop playing attempts.
type Cancel struct {
	Attempts []AttemptID `msgpack:"attempts"`
	Reason   Outcome     `msgpack:"reason"`
}

// Group asks the graders that compare members to score a group.
type Group struct {
	Group       GroupID `msgpack:"group"`
	Lane        string  `msgpack:"lane"`
	Environment string  `msgpack:"environment"`
	// Members are the episodes that are still in the group.
	Members []GroupMember `msgpack:"members"`
}

// GroupMember points to an episode in the log.
type GroupMember struct {
	Attempt AttemptID `msgpack:"attempt"`
	Episode EpisodeID `msgpack:"episode"`
	// Seq is the log sequence of the episode fact.
	Seq uint64 `msgpack:"seq"`
}

// Outcome is what became of a group or a member. A member that ended without being graded has its
// Cause as its outcome.
type Outcome string

// The outcomes.
const (
	// Usable is a training group that waits for a batch, or a scored member of any other lane.
	Usable  Outcome = "usable"
	Trained Outcome = "trained"

	Stale          Outcome = "stale"
	Cut            Outcome = "cut"
	TimedOut       Outcome = "timed_out"
	GraderError    Outcome = "grader_error"
	Unscored       Outcome = "unscored"
	GroupTooSmall  Outcome = "group_too_small"
	NoVariance     Outcome = "no_variance"
	NothingToTrain Outcome = "nothing_to_train"
	// TooManyTokens is a group that has more than one step can carry.
	TooManyTokens Outcome = "too_many_tokens"
	// RunEnded is work that was open when the run took its last step.
	RunEnded Outcome = "run_ended"
)

// Verdict closes a group. A usable training group gets a second verdict if it is dropped before a
// batch takes it.
type Verdict struct {
	Group   GroupID         `msgpack:"group"`
	Outcome Outcome         `msgpack:"outcome"`
	Members []MemberVerdict `msgpack:"members,omitempty"`
}

// MemberVerdict is the judgement of one member.
type MemberVerdict struct {
	Member    int       `msgpack:"member"`
	Episode   EpisodeID `msgpack:"episode,omitempty"`
	Outcome   Outcome   `msgpack:"outcome"`
	Detail    string    `msgpack:"detail,omitempty"`
	Reward    *float64  `msgpack:"reward,omitempty"`
	Advantage *float64  `msgpack:"advantage,omitempty"`
}

// Batch holds what optimizer step Step trains on. It turns version Step into version Step+1.
type Batch struct {
	Step     int            `msgpack:"step"`
	Episodes []BatchEpisode `msgpack:"episodes"`
	// Last marks the run's final batch, as far as the batcher knows.
	Last bool `msgpack:"last,omitempty"`
}

// BatchEpisode is one episode of a batch.
type BatchEpisode struct {
	Attempt   AttemptID `msgpack:"attempt"`
	Episode   EpisodeID `msgpack:"episode"`
	Tokens    Ref       `msgpack:"tokens"`
	Advantage float64   `msgpack:"advantage"`
}

// Digest identifies the batch's content. By it a trainer tells a repeated step from another batch
// with the same number.
func (b *Batch) Digest() Digest {
	text := strconv.AppendInt(nil, int64(b.Step), 10)
	for _, e := range b.Episodes {
		text = append(append(text, '\n'), e.Tokens.Digest...)
		text = strconv.AppendFloat(append(text, ' '), e.Advantage, 'g', -1, 64)
	}
	return DigestOf(text)
}
