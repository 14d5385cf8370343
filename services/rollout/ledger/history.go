package ledger

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"hash"
	"slices"
	"strings"
	"unsafe"

	"github.com/rollmill/rollmill/pkg/messages"
)

// A key identifies a history, or a list of tools.
type key [sha256.Size]byte

// A turn is one generation, and the messages that led to it.
type turn struct {
	// parent is the latest earlier turn in the turn's history.
	parent *turn
	// added are the messages after the parent's reply. The last is the turn's own reply.
	added []messages.Message
	tools json.RawMessage

	// extends says that the turn's ids continue its parent's. Otherwise they are a whole prompt.
	extends bool
	// ids are the prompt, or what it adds to the parent's ids, and then the sampled ids.
	ids    messages.IDs
	images []messages.Digest
	// generation.Start counts from the start of the whole prompt.
	generation messages.Generation
	// endedByText marks a reply that a stop text ended. Its ids hold that text and its message does not.
	endedByText bool

	cost      int
	delivered bool
	// continued says that a later history held the reply, and extended that a later turn took up its ids.
	continued, extended bool
}

func (t *turn) reply() messages.Message { return t.added[len(t.added)-1] }

// conversation returns the messages up to and including the turn's reply.
func (t *turn) conversation() []messages.Message {
	var pieces [][]messages.Message
	for ; t != nil; t = t.parent {
		pieces = append(pieces, t.added)
	}
	slices.Reverse(pieces)
	return slices.Concat(pieces...)
}

// context returns every id and picture up to the end of the turn, followed by more of each.
func (t *turn) context(moreIDs messages.IDs, moreImages []messages.Digest) (messages.IDs, []messages.Digest) {
	// The ids are filled in from the end, since each turn knows only its parent.
	end := t.generation.End()
	ids, images := make(messages.IDs, end+len(moreIDs)), moreImages
	copy(ids[end:], moreIDs)
	for ; ; t = t.parent {
		end -= len(t.ids)
		if copy(ids[end:], t.ids); len(t.images) > 0 {
			images = slices.Concat(t.images, images)
		}
		if !t.extends {
			return ids, slices.Clip(images)
		}
	}
}

// reasoned reports whether a reply since the last user message holds reasoning.
func (t *turn) reasoned() bool {
	for ; t != nil; t = t.parent {
		for _, m := range slices.Backward(t.added) {
			if m.Role == "user" {
				return false
			}
			if m.Reasoning != "" {
				return true
			}
		}
	}
	return false
}

// A chain gives a key to each prefix of a history. It ignores what clients change when they send a reply back: its
// reasoning, the white space around it, the ids of its calls and the spelling of their arguments.
type chain struct {
	hash    hash.Hash
	scratch [binary.MaxVarintLen64]byte
}

func newChain() *chain { return &chain{hash: sha256.New()} }

func (c *chain) add(m messages.Message) (k key) {
	c.write(m.Role)
	if m.Role == "assistant" {
		c.write(strings.TrimSpace(m.Text()))
		for _, call := range m.ToolCalls {
			c.write(call.Name, canonical(call.Arguments))
		}
	} else {
		c.write(m.Content, m.Name)
		for _, part := range m.Parts {
			c.write(part.Text, string(part.Image))
		}
	}
	c.hash.Write([]byte{0})
	c.hash.Sum(k[:0])
	return k
}

// exact returns a key that also covers what add ignores, for results that depend on every byte.
func (c *chain) exact(history []messages.Message, tools json.RawMessage) (k key) {
	other := newChain()
	other.write(string(c.hash.Sum(nil)), string(tools))
	for _, m := range history {
		other.write(m.ToolCallID)
		if m.Role == "assistant" {
			other.write(m.Text(), m.Reasoning, m.Name)
			for _, call := range m.ToolCalls {
				other.write(call.ID, call.Arguments)
			}
		}
	}
	other.hash.Sum(k[:0])
	return k
}

func (c *chain) write(texts ...string) {
	for _, text := range texts {
		c.hash.Write(binary.AppendUvarint(c.scratch[:0], uint64(len(text))+1))
		c.hash.Write(unsafe.Slice(unsafe.StringData(text), len(text))) // A hash only reads, and a copy would be of the whole history.
	}
}

// canonical returns one spelling for all the spellings of a JSON value. Numbers are compared as JavaScript sends
// them back: as float64.
func canonical(text string) string {
	var value any
	if json.Unmarshal([]byte(text), &value) != nil {
		return text
	}
	out, err := json.Marshal(value)
	if err != nil {
		return text
	}
	return string(out)
}

func sameTools(a, b json.RawMessage) bool {
	return bytes.Equal(a, b) || canonical(string(a)) == canonical(string(b))
}

// choose picks, among delivered turns with the same visible history, the one that the client most likely means. Any of them
// is sound: the next turn is recorded in the context that it is sampled in.
func choose(candidates []*turn, history []messages.Message) *turn {
	var best *turn
	bestScore := -1
	for _, t := range candidates {
		if !t.delivered {
			continue
		}
		score := 2 * agreement(t, history)
		if !t.continued {
			score++
		}
		if score >= bestScore {
			best, bestScore = t, score
		}
	}
	return best
}

// agreement counts the replies in a turn's history whose call ids or reasoning the client sent back.
func agreement(t *turn, history []messages.Message) (n int) {
	for end := len(history); t != nil; t, end = t.parent, end-len(t.added) {
		ours, theirs := t.reply(), history[end-1]
		if len(ours.ToolCalls) > 0 && ours.ToolCalls[0].ID == theirs.ToolCalls[0].ID ||
			ours.Reasoning != "" && ours.Reasoning == theirs.Reasoning {
			n++
		}
	}
	return n
}
