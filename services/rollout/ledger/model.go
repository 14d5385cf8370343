package ledger

import (
	"context"
	"sync"

	"github.com/rollmill/rollmill/internal/backend"
)

// Backend is the part of a backend that episodes use.
type Backend interface {
	backend.Renderer
	backend.Sampler
}

// The members of a group start close together, so a small cache of prompts serves any number in flight.
const (
	cachedPrompts = 512
	cachedIDs     = 4 << 20
)

// Model is a backend as the episodes of one run share it. It is safe for concurrent use.
type Model struct {
	backend Backend
	info    backend.Info

	mu          sync.Mutex
	recent, old map[key]*rendering
	recentIDs   int
}

type rendering struct {
	done   chan struct{}
	result backend.Rendered
	err    error
}

// NewModel returns the model that a backend holds.
func NewModel(b Backend, info backend.Info) *Model {
	return &Model{backend: b, info: info, recent: map[key]*rendering{}}
}

// renderShared renders a conversation once for all the episodes that start with it. The result must not be changed.
func (m *Model) renderShared(ctx context.Context, k key, r backend.RenderRequest) (backend.Rendered, error) {
	for {
		entry, first := m.entry(k)
		if first {
			// On a stack of its own: this call goes deeper than a sample's, and the episode would keep the larger stack.
			go func() {
				entry.result, entry.err = m.backend.Render(ctx, r)
				m.settle(k, entry)
			}()
			<-entry.done
			return entry.result, entry.err
		}
		select {
		case <-ctx.Done():
			return backend.Rendered{}, context.Cause(ctx)
		case <-entry.done:
		}
		// The episode that rendered may have been cancelled, which says nothing about this one.
		if entry.err == nil {
			return entry.result, nil
		}
	}
}

func (m *Model) entry(k key) (entry *rendering, first bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if entry = m.recent[k]; entry == nil {
		entry = m.old[k]
	}
	if entry != nil {
		return entry, false
	}
	if len(m.recent) >= cachedPrompts || m.recentIDs >= cachedIDs {
		m.recent, m.old, m.recentIDs = map[key]*rendering{}, m.recent, 0
	}
	entry = &rendering{done: make(chan struct{})}
	m.recent[k] = entry
	return entry, true
}

func (m *Model) settle(k key, entry *rendering) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recentIDs += len(entry.result.IDs)
	if entry.err != nil {
		delete(m.recent, k)
		delete(m.old, k)
	}
	close(entry.done)
}
