package sandbox

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/sandbox/sandboxtest"
)

// slowKill is an instance whose kills hang, so that a sweep is sure to meet one.
type slowKill struct{ Instance }

func (i slowKill) Run(ctx context.Context, p Process) (int, error) {
	if strings.HasPrefix(p.Script, "kill -KILL") {
		p.Script = "exec sleep 8802"
	}
	return i.Instance.Run(ctx, p)
}

// A route, or a command that the agent has left, is being killed just when the sweep begins.
func TestASweepThatMeetsAKillDoesNotWreckTheSandbox(t *testing.T) {
	sandboxtest.NeedBubblewrap(t)
	s := create(t, newManager(t, config.Sandbox{Provider: "bubblewrap"}, nil), smallSpec(""))
	s.instance = slowKill{s.instance}
	baseline := must(s.Baseline(t.Context()))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		_, err := s.Exec(ctx, Command{Args: []string{"sleep", "8801"}})
		ended <- err
	}()
	eventually(t, s, running(8801))
	cancel()
	eventually(t, s, running(8802))
	check(t, s.Sweep(t.Context(), baseline))
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("the command ended with %v", err)
	}
	expect(t, s, "echo works", "works")
}
