package sandbox

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/sandbox/sandboxtest"
)

func newLocal(t *testing.T) *Sandbox {
	t.Helper()
	sandboxtest.NeedBubblewrap(t)
	return create(t, newManager(t, config.Sandbox{Provider: "bubblewrap"}, nil), smallSpec(""))
}

// edited is an instance whose scripts go through edit.
type edited struct {
	Instance
	edit func(script string) string
}

func (i edited) Run(ctx context.Context, p Process) (int, error) {
	p.Script = i.edit(p.Script)
	return i.Instance.Run(ctx, p)
}

// A route, or a command that the agent has left, is being killed just when the sweep begins.
func TestASweepThatMeetsAKillDoesNotWreckTheSandbox(t *testing.T) {
	s := newLocal(t)
	// Kills hang, so that the sweep is sure to meet one.
	s.instance = edited{s.instance, func(script string) string {
		if strings.HasPrefix(script, "kill -KILL") {
			return "exec sleep 8802"
		}
		return script
	}}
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

func TestASweepThatMeetsAStartDoesNotWreckTheSandbox(t *testing.T) {
	s := newLocal(t)
	// One command hangs before it has named its group.
	s.instance = edited{s.instance, func(script string) string {
		if strings.Contains(script, "slow-start") {
			return "exec sleep 8803"
		}
		return script
	}}
	baseline := must(s.Baseline(t.Context()))
	var command sync.WaitGroup
	t.Cleanup(command.Wait)
	command.Go(func() {
		if got, err := s.Exec(t.Context(), Command{Args: []string{"slow-start"}}); err != nil || got.ExitCode != exitKilled {
			t.Errorf("got %+v, %v", got, err)
		}
	})
	eventually(t, s, running(8803))
	check(t, s.Sweep(t.Context(), baseline))
	command.Wait()
	expect(t, s, "echo works", "works")
}

func TestSweepsDoNotKillOneAnother(t *testing.T) {
	s := newLocal(t)
	baseline := must(s.Baseline(t.Context()))
	var sweeps sync.WaitGroup
	for range 8 {
		sweeps.Go(func() {
			if err := s.Sweep(t.Context(), baseline); err != nil {
				t.Error(err)
			}
		})
	}
	sweeps.Wait()
}

// A sweep also kills the shell that records a polled command's exit, so neither the kill nor the command reports one.
func TestASweepThatMeetsAPolledKillDoesNotWreckTheSandbox(t *testing.T) {
	s, remote := newPolled(t)
	s.instance = edited{s.instance, func(script string) string {
		if strings.Contains(script, "kill -KILL -") {
			return strings.Replace(script, "cat $d.in.*", "sleep 8805; cat $d.in.*", 1)
		}
		return script
	}}
	baseline := must(remote.Baseline(t.Context()))
	ctx, cancel := context.WithCancel(t.Context())
	var command sync.WaitGroup
	t.Cleanup(command.Wait)
	command.Go(func() { _, _ = remote.Exec(ctx, Command{Args: []string{"sleep", "8804"}}) })
	eventually(t, s, running(8804))
	cancel()
	eventually(t, s, running(8805))
	check(t, remote.Sweep(t.Context(), baseline))
	command.Wait()
	expect(t, remote, running(8804)+" || echo gone", "gone")
}

func TestASweepWaitsForAProcessThatIsSlowToDie(t *testing.T) {
	s := newLocal(t)
	// A process outlasts many of the sweep's kills.
	s.instance = edited{s.instance, func(script string) string {
		return strings.Replace(script, "kill -KILL $p", "[ $pass -le 2100 ] || kill -KILL $p", 1)
	}}
	baseline := must(s.Baseline(t.Context()))
	expect(t, s, "setsid sleep 8806 >/dev/null 2>&1 & echo started", "started")
	eventually(t, s, running(8806))
	check(t, s.Sweep(t.Context(), baseline))
	expect(t, s, running(8806)+" || echo gone", "gone")
}
