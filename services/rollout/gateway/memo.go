package gateway

import (
	"crypto/sha256"
	"encoding/json"
	"slices"

	"github.com/rollmill/rollmill/internal/rawjson"
)

// maxMemoItem keeps pictures out of the memo, which lasts as long as the episode.
const maxMemoItem = 256 << 10

// A memo holds the items of a list as the episode's latest request gave them, decoded. An agent sends its whole history
// with each call, and decoding all of it each time would make a long episode cost the square of its length.
type memo[Item any] []memoItem[Item]

// memoItem is empty for an item that is too large to keep.
type memoItem[Item any] struct {
	sum  [sha256.Size]byte
	item Item
}

// takeList is params.take for a list that the next request is likely to repeat and extend. The list is the caller's
// own. What its items point to is shared, and must not be changed.
func takeList[Item any](s *Session, p *params, name string, into *[]Item) bool {
	value, given := p.left[name]
	if !given {
		return false
	}
	// The memo is this call's until it puts it back. One that runs meanwhile starts another.
	s.mu.Lock()
	known, _ := s.memos[name].(memo[Item])
	delete(s.memos, name)
	s.mu.Unlock()
	c, list := rawjson.New(value), make([]Item, 0, len(known)+2)
	for i := range c.Items() {
		raw, none := c.Skip(), memoItem[Item]{}
		if list = append(list, none.item); i == len(known) {
			known = append(known, none)
		}
		sum, small := none.sum, len(raw) <= maxMemoItem
		if small {
			sum = sha256.Sum256(raw)
		}
		switch {
		case small && known[i].sum == sum:
			list[i] = known[i].item
		case json.Unmarshal(raw, &list[i]) != nil:
			return p.take(name, into) // It says what is wrong.
		case small:
			known[i] = memoItem[Item]{sum, list[i]}
		default:
			known[i] = none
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
	s.memos[name] = slices.Delete(known, len(list), len(known))
	return true
}
