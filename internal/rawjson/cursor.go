// Package rawjson walks JSON in one pass, for the two places where reading it would otherwise cost more than all the
// rest of an episode: a sampler's reply, and an agent's request with its whole history.
//
// A Cursor checks the objects and arrays that it is asked to walk. Of a value that it skips it finds only the end.
package rawjson

import (
	"bytes"
	"encoding/json"
	"fmt"
	"iter"
	"unicode/utf8"
)

// Cursor is a place in a JSON text. After the first error it reads nothing more.
type Cursor struct {
	data []byte
	at   int
	err  error
}

// New returns a cursor at the start of data.
func New(data []byte) *Cursor { return &Cursor{data: data} }

// End returns the first error, or one if anything but white space is left.
func (c *Cursor) End() error {
	if c.peek(); c.at < len(c.data) {
		c.expected("the end")
	}
	return c.err
}

func (c *Cursor) expected(what string) {
	if c.err == nil {
		c.err = fmt.Errorf("byte %d: expected %s and found %.40q", c.at, what, c.data[c.at:])
	}
	c.at = len(c.data)
}

// peek returns the next byte that is not white space, or 0 at the end.
func (c *Cursor) peek() byte {
	for ; c.at < len(c.data); c.at++ {
		if b := c.data[c.at]; b > ' ' || b != ' ' && b != '\n' && b != '\t' && b != '\r' {
			return b
		}
	}
	return 0
}

func (c *Cursor) take(b byte) bool {
	if c.peek() != b {
		return false
	}
	c.at++
	return true
}

// open enters an object or an array, and reports whether it has a first element. Null counts as an empty one.
func (c *Cursor) open(opening, closing byte, what string) bool {
	switch {
	case c.take(opening):
		return !c.take(closing)
	case bytes.HasPrefix(c.data[c.at:], []byte("null")):
		c.at += len("null")
	default:
		c.expected(what)
	}
	return false
}

// next reports whether another element follows the one that was just read.
func (c *Cursor) next(closing byte) bool {
	if c.take(',') {
		return true
	}
	if !c.take(closing) {
		c.expected(`"," or "` + string(closing) + `"`)
	}
	return false
}

// Fields yields the keys of an object. The loop must read each value, with Skip if it has no use for it.
func (c *Cursor) Fields() iter.Seq[string] {
	return func(yield func(string) bool) {
		for more := c.open('{', '}', "an object"); more; more = c.next('}') {
			if c.peek() != '"' {
				c.expected("a key")
			}
			key := c.Text()
			if !c.take(':') {
				c.expected(`":"`)
			}
			if c.err != nil || !yield(key) {
				return
			}
		}
	}
}

// Items yields the indexes of an array. The loop must read each value, as for Fields.
func (c *Cursor) Items() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i, more := 0, c.open('[', ']', "a list"); more && yield(i); i++ {
			more = c.next(']')
		}
	}
}

// Text reads a string as encoding/json would. Null is an empty one.
func (c *Cursor) Text() (text string) {
	from, raw := c.at, c.Skip()
	if len(raw) >= 2 && raw[0] == '"' && plain(raw) {
		return string(raw[1 : len(raw)-1])
	}
	// Another variable, or the usual case too would allocate one.
	var decoded string
	if c.err == nil && json.Unmarshal(raw, &decoded) != nil {
		c.at = from
		c.expected("a string")
	}
	return decoded
}

func plain(text []byte) bool {
	for _, b := range text {
		if b < ' ' || b == '\\' {
			return false
		}
	}
	return utf8.Valid(text)
}

var (
	structural = setOf(`"[]{}`)
	endsScalar = setOf(",]} \t\r\n")
)

func setOf(members string) (set [256]bool) {
	for _, b := range []byte(members) {
		set[b] = true
	}
	return set
}

// Skip passes one value and returns its text, which points into the data. It does not recurse, so any depth is safe.
func (c *Cursor) Skip() []byte {
	first := c.peek()
	data, from, i := c.data, c.at, c.at
	switch first {
	case '"':
		i = stringEnd(data, i)
	case '[', '{':
		i = nestedEnd(data, i)
	default:
		for i < len(data) && !endsScalar[data[i]] {
			i++
		}
	}
	if i <= from {
		c.expected("a whole value")
		return nil
	}
	c.at = i
	return data[from:i:i]
}

// stringEnd returns the position after the string that opens at i, or 0 if it never closes.
func stringEnd(data []byte, i int) int {
	// Most strings are keys and tokens, for which a search costs more than it saves.
	const short = 16
	for end := min(i+short, len(data)-1); i < end && data[i+1] != '\\'; {
		if i++; data[i] == '"' {
			return i + 1
		}
	}
	for {
		found := bytes.IndexByte(data[i+1:], '"')
		if found < 0 {
			return 0
		}
		i += 1 + found
		before := i - 1
		for data[before] == '\\' {
			before--
		}
		if (i-before)%2 == 1 {
			return i + 1
		}
	}
}

// nestedEnd returns the position after the object or array that opens at i, or 0 if it never closes.
func nestedEnd(data []byte, i int) int {
	for depth := 0; i < len(data); {
		switch b := data[i]; {
		case !structural[b]:
			i++
		case b == '"':
			if i = stringEnd(data, i); i == 0 {
				return 0
			}
		case b == '[' || b == '{':
			i, depth = i+1, depth+1
		default:
			if i, depth = i+1, depth-1; depth == 0 {
				return i
			}
		}
	}
	return 0
}
