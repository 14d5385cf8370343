package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

// newPolled returns a local sandbox, and the same one as a polled provider drives it.
func newPolled(t *testing.T) (local, remote *Sandbox) {
	t.Helper()
	local = newLocal(t)
	twin := *local
	twin.instance = &polled{shell: func(ctx context.Context, script string) (string, error) {
		var output strings.Builder
		_, err := local.instance.Run(ctx, Process{Script: script, Stdout: &output, Stderr: io.Discard})
		return output.String(), err
	}}
	return local, &twin
}

func TestARemoteCommandRunsOnceThoughItsCallOrItsReplyIsLost(t *testing.T) {
	local, s := newPolled(t)
	remote, calls := s.instance.(*polled), 0
	shell := remote.shell
	remote.shell = func(ctx context.Context, script string) (string, error) {
		if calls++; calls == 1 {
			return "", &apiError{status: http.StatusTooManyRequests}
		}
		output, err := shell(ctx, script)
		if calls == 2 {
			return "", &apiError{status: http.StatusBadGateway}
		}
		return output, err
	}
	expect(t, s, "echo ran >>runs; cat runs", "ran")
	expect(t, local, "cat runs", "ran")
}

func TestAFloodThatOutrunsThePollsIsCutOffAndLeavesRoom(t *testing.T) {
	t.Parallel()
	for _, flood := range []string{"yes 8901", "yes 8901 >&2"} {
		_, s := newPolled(t)
		must(s.Baseline(t.Context()))
		got, err := s.Exec(t.Context(), Command{Args: Shell("while :; do " + flood + "; done")})
		if err != nil || !got.Truncated || len(got.Stdout)+len(got.Stderr) < MaxOutput {
			t.Fatalf("%s: got %d and %d bytes, truncated: %v, %v", flood, len(got.Stdout), len(got.Stderr), got.Truncated, err)
		}
		eventually(t, s, "! "+running(8901))
	}
}

func TestAFullDiskOnAPolledProviderIsAWreck(t *testing.T) {
	t.Parallel()
	local, s := newPolled(t)
	must(s.Baseline(t.Context()))
	// The files of the last command would make room for the next.
	expect(t, local, "rm /tmp/.rollmill-*; cat /dev/zero >/tmp/filler || echo full", "full")
	if _, err := s.Exec(t.Context(), Command{Args: []string{"true"}, Timeout: 30 * time.Second}); !errors.Is(err, ErrWrecked) {
		t.Errorf("got %v", err)
	}
}

// nearlyFull returns a polled sandbox that takes input, and has about room bytes free.
func nearlyFull(t *testing.T, room int) *Sandbox {
	t.Helper()
	local, s := newPolled(t)
	s.instance.(*polled).put = func(ctx context.Context, path string, content []byte) error {
		if local.WriteFile(ctx, path, content) != nil {
			return &apiError{status: http.StatusInternalServerError}
		}
		return nil
	}
	must(s.Baseline(t.Context()))
	expect(t, local, fmt.Sprintf("head -c %d /dev/zero >/tmp/room; cat /dev/zero >/tmp/filler; rm /tmp/room && echo ready", room), "ready")
	return s
}

func TestNoRoomForACommandsInputIsAWreck(t *testing.T) {
	t.Parallel()
	for name, room := range map[string]int{"to upload it": 1 << 19, "to join its parts": 3 << 19} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			got, err := nearlyFull(t, room).Exec(t.Context(), Command{Args: []string{"wc", "-c"}, Stdin: make([]byte, 1<<20)})
			if !errors.Is(err, ErrWrecked) {
				t.Errorf("got %+v, %v", got, err)
			}
		})
	}
}
