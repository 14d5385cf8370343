package gateway

import (
	"crypto/sha256"
	"encoding/json"

	"github.com/rollmill/rollmill/internal/rawjson"
)

// maxMemoItem keeps pictures out of the memo, which lasts as long as the episode.
const maxMemoItem = 256 << 10

// A memo holds the items of a list as the episode's latest request gave them, decoded. An agent sends its whole history
// with each call, and decoding all of it each time would make a long episode cost the square of its length.
type memo[Item any] struct {
	sums  [][sha256.Size]byte
	items []Item
}

// takeList is params.take for a list that the next request is likely to repeat and extend. The list is the caller's
// own. What its items point to is shared, and must not be changed.
func takeList[Item any](s *Session, p *params, name string, into *[]Item) bool {
	value, given := p.left[name]
	if !given {
		return false
	}
	s.mu.Lock()
	earlier, _ := s.memos[name].(memo[Item])
	s.mu.Unlock()
	room := len(earlier.items) + 2
	next, list := memo[Item]{make([][sha256.Size]byte, 0, room), make([]Item, 0, room)}, make([]Item, 0, room)
	c := rawjson.New(value)
	for i := range c.Items() {
		var sum [sha256.Size]byte
		var none Item
		raw := c.Skip()
		if list = append(list, none); len(raw) <= maxMemoItem {
			sum = sha256.Sum256(raw)
		}
		if len(raw) <= maxMemoItem && i < len(earlier.sums) && earlier.sums[i] == sum {
			list[i] = earlier.items[i]
		} else if json.Unmarshal(raw, &list[i]) != nil {
			return p.take(name, into) // It says what is wrong.
		}
		if next.sums, next.items = append(next.sums, sum), append(next.items, none); len(raw) <= maxMemoItem {
			next.items[i] = list[i]
		}
	}
	if c.End() != nil {
		return p.take(name, into)
	}
	delete(p.left, name)
	*into = list
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.memos == nil {
		s.memos = map[string]any{}
	}
	s.memos[name] = next
	return true
}
