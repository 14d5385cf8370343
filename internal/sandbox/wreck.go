package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
)

// ErrWrecked means that the provider works, and a sandbox that worked when its agent got it no longer does: its shell
// is gone, say, or its disk is full. That is the agent's doing, and must not spare it a bad score.
var ErrWrecked = errors.New("the agent wrecked its sandbox")

// condition is what is known of a sandbox's insides.
type condition struct {
	// entrusted is set once the sandbox was seen to work, and an agent may have it.
	entrusted atomic.Bool
	// wreck is why no command starts any more. The attempt to mend that may remove the sandbox, and the provider's
	// later answers would then pass for failures of its own.
	wreck atomic.Pointer[error]
	// sweeping keeps sweeps apart, since each would stop and kill the other.
	sweeping sync.Mutex
	// These count the sweeps.
	sweepsBegun, sweepsEnded atomic.Int64
}

// blame takes the failure of a script of ours, which is the image's until an agent has had the sandbox.
func (s *Sandbox) blame(ctx context.Context, err error) error {
	if !s.entrusted.Load() {
		return err
	}
	// A script also fails when the provider ends the sandbox under it.
	if lost := s.ping(ctx, Root); lost != nil {
		return lost
	}
	return fmt.Errorf("%w: %w", ErrWrecked, err)
}

// ping fails unless a command starts as the user.
func (s *Sandbox) ping(ctx context.Context, user string) error {
	_, err := s.Exec(ctx, Command{Args: []string{"sh", "-c", ":"}, User: user})
	return err
}

// condemn is blame for a sandbox in which no command starts.
func (c *condition) condemn(err error) error {
	if c.entrusted.Load() {
		err = fmt.Errorf("%w: %w", ErrWrecked, err)
		c.wreck.CompareAndSwap(nil, &err)
	}
	return err
}

// beyondRepair reports whether a restart failed for a reason other than a provider that is away or has lost the sandbox.
func beyondRepair(restartErr error) bool {
	_, answered := errors.AsType[*apiError](restartErr)
	return errors.Is(restartErr, ErrUnsupported) || answered && !stopped(restartErr) && !errors.Is(restartErr, ErrBusy)
}

// stopped reports whether a provider's answer says that the sandbox is gone, or going.
func stopped(err error) bool {
	// Docker calls it an error of its own when a container stops during the call.
	return hasStatus(err, http.StatusNotFound) || hasStatus(err, http.StatusConflict) ||
		hasStatus(err, http.StatusInternalServerError) && strings.Contains(err.Error(), "is not running")
}
