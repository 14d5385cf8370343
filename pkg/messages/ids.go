package messages

import (
	"crypto/sha256"
	"encoding/hex"
	"strconv"
	"strings"
)

// TrainLane is the lane of training groups. Every other lane is named after its eval set.
const TrainLane = "train"

// GroupID numbers a run's groups in the order of their admission, across all lanes.
type GroupID int

// AttemptID names one request to play a member of a group. Try starts at 0 and rises when the
// member is played again after a failure of ours; a redelivery keeps it.
type AttemptID struct {
	Group  GroupID `msgpack:"group" json:"group"`
	Member int     `msgpack:"member" json:"member"`
	Try    int     `msgpack:"try" json:"try"`
}

// String gives a form that can be one token of a subject or part of a file name.
func (a AttemptID) String() string {
	return strconv.Itoa(int(a.Group)) + "-" + strconv.Itoa(a.Member) + "-" + strconv.Itoa(a.Try)
}

// EpisodeID names one play of an attempt. The worker picks it before it starts, so two plays of
// one attempt never share an id.
type EpisodeID string

// Digest is a SHA-256 sum in lower-case hexadecimal.
type Digest string

// DigestOf returns the digest of data.
func DigestOf(data []byte) Digest {
	sum := sha256.Sum256(data)
	return Digest(hex.EncodeToString(sum[:]))
}

// Valid reports whether d has the form of a digest, and so is safe in a path or a subject.
func (d Digest) Valid() bool {
	return len(d) == 2*sha256.Size && strings.Trim(string(d), "0123456789abcdef") == ""
}

// Ref points to a value in the run's bulk stream. The digest catches a sequence number that was
// reused after the stream lost its tail.
type Ref struct {
	// Seqs are the messages that, joined in order, hold the value.
	Seqs   []uint64 `msgpack:"seqs" json:"seqs"`
	Digest Digest   `msgpack:"digest" json:"digest"`
	Bytes  int      `msgpack:"bytes" json:"bytes"`
}

// Policy names one set of weights.
type Policy struct {
	// Version counts the optimizer steps in the weights.
	Version int `msgpack:"version" json:"version"`
	// Adapter is the name that samplers know the weights by. It includes their digest, so a name
	// never stands for two sets of weights. Empty means the base model.
	Adapter string `msgpack:"adapter,omitempty" json:"adapter"`
	// Path is where a sampler that lacks the adapter loads it from.
	Path string `msgpack:"path,omitempty" json:"path"`
}

// Task is one row of the user's data.
type Task struct {
	ID string `msgpack:"id" json:"id"`
	// Row is a JSON object. It travels as text so that values stay as they were written.
	Row string `msgpack:"row" json:"row"`
	// Where is the row's place, such as "tasks.jsonl:12".
	Where string `msgpack:"where,omitempty" json:"where,omitempty"`
}
