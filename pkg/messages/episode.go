package messages

// Started says that a worker has begun to play an attempt. Tries are counted by these.
type Started struct {
	Attempt AttemptID `msgpack:"attempt"`
	Episode EpisodeID `msgpack:"episode"`
	Worker  string    `msgpack:"worker"`
}

// Cause is why an episode ended.
type Cause string

// The policy's endings, which are graded.
const (
	CauseFinished     Cause = "finished"
	CauseTokenLimit   Cause = "token_limit"
	CauseTurnLimit    Cause = "turn_limit"
	CauseTimeLimit    Cause = "time_limit"
	CauseAgentCrashed Cause = "agent_crashed"
)

// Our endings, which are never graded, and are played again a bounded number of times.
const (
	CauseSampler     Cause = "sampler_error"
	CauseBadLogprobs Cause = "bad_logprobs"
	CauseGateway     Cause = "gateway_error"
	CauseSandbox     Cause = "sandbox_error"
	// CauseRuntime covers a runtime that could not be set up or reached, and a host that died.
	CauseRuntime    Cause = "runtime_error"
	CauseWorkerLost Cause = "worker_lost"
)

// Endings that are neither graded nor played again.
const (
	// CauseUnversioned is an episode with no delivered generation.
	CauseUnversioned Cause = "unversioned"
	// CauseTruncated is an episode that met a token limit under on_truncation = "discard".
	CauseTruncated Cause = "truncated"
	// CauseRejected is a task that no try can play, such as a prompt longer than the context.
	CauseRejected  Cause = "rejected"
	CauseCancelled Cause = "cancelled"
)

// Graded reports whether the ending is the policy's own.
func (c Cause) Graded() bool {
	switch c {
	case CauseFinished, CauseTokenLimit, CauseTurnLimit, CauseTimeLimit, CauseAgentCrashed:
		return true
	}
	return false
}

// Ours reports whether the ending is a failure of the infrastructure that another try may mend.
func (c Cause) Ours() bool {
	switch c {
	case CauseSampler, CauseBadLogprobs, CauseGateway, CauseSandbox, CauseRuntime, CauseWorkerLost:
		return true
	}
	return false
}

// Episode records one play. The first one of an attempt in log order counts.
type Episode struct {
	ID          EpisodeID `msgpack:"id"`
	Attempt     AttemptID `msgpack:"attempt"`
	Lane        string    `msgpack:"lane"`
	Environment string    `msgpack:"environment"`
	Task        Task      `msgpack:"task"`
	Worker      string    `msgpack:"worker,omitempty"`
	// Index is that of the attempt that a worker played. A log that lost its tail may give the group's id to another
	// task, and the episode then counts for nothing.
	Index *int `msgpack:"index,omitempty"`

	Cause Cause `msgpack:"cause"`
	// Detail explains a cause other than CauseFinished, for example with the agent's traceback.
	Detail  string  `msgpack:"detail,omitempty"`
	Seconds float64 `msgpack:"seconds"`

	// VersionMin and VersionMax span the versions that sampled the trainable tokens.
	VersionMin      int `msgpack:"version_min"`
	VersionMax      int `msgpack:"version_max"`
	PromptTokens    int `msgpack:"prompt_tokens"`
	SampledTokens   int `msgpack:"sampled_tokens"`
	TrainableTokens int `msgpack:"trainable_tokens"`
	Generations     int `msgpack:"generations"`
	// Forks counts the sequences beyond the first.
	Forks int `msgpack:"forks,omitempty"`

	// Tokens refers to the episode's Tokens.
	Tokens *Ref `msgpack:"tokens,omitempty"`
	// Transcript is set when it is short. Otherwise TranscriptRef refers to it.
	Transcript    *Transcript `msgpack:"transcript,omitempty"`
	TranscriptRef *Ref        `msgpack:"transcript_ref,omitempty"`
	Artifacts     []Artifact  `msgpack:"artifacts,omitempty"`

	// Own is what the environment scored by itself, if it did. Its rewards have weight 1.
	Own *Score `msgpack:"own,omitempty"`
	// GradeGroup says that the environment also compares the members of a group, as the grader
	// named GroupGrader, with weight 1.
	GradeGroup bool `msgpack:"grade_group,omitempty"`
	// Reward is set when the config fixes the reward, as a number in on_truncation does. No
	// grader reads such an episode.
	Reward *float64 `msgpack:"reward,omitempty"`
}

// NeedsGrades reports whether graders are to read the episode.
func (e *Episode) NeedsGrades() bool { return e.Cause.Graded() && e.Reward == nil }

// Artifact is a file or folder that an episode left, kept in the object store as a tar archive.
type Artifact struct {
	Path   string `msgpack:"path" json:"path"`
	Digest Digest `msgpack:"digest" json:"digest"`
	Bytes  int64  `msgpack:"bytes" json:"bytes"`
}

// Resource journals a sandbox: once before its create call, and once after its release.
type Resource struct {
	Attempt AttemptID `msgpack:"attempt"`
	Episode EpisodeID `msgpack:"episode"`
	Worker  string    `msgpack:"worker"`
	// Grader is set for a separate verifier's sandbox.
	Grader   string `msgpack:"grader,omitempty"`
	Provider string `msgpack:"provider"`
	Name     string `msgpack:"name"`
	Released bool   `msgpack:"released,omitempty"`
}
