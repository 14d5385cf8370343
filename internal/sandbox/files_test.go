package sandbox

import (
	"testing"

	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/sandbox/sandboxtest"
)

// The sandbox's rm fails once, as it does when a file appears between its listing of a folder and the folder's removal.
func TestAResetThatMeetsAWriteDoesNotWreckTheSandbox(t *testing.T) {
	sandboxtest.NeedBubblewrap(t)
	spec := smallSpec("")
	spec.Env = map[string]string{"PATH": "/tmp/bin:/usr/bin:/bin"}
	s := create(t, newManager(t, config.Sandbox{Provider: "bubblewrap"}, nil), spec)
	must(s.Baseline(t.Context()))
	check(t, s.WriteFile(t.Context(), "/tmp/bin/rm", []byte("#!/bin/sh\n/bin/rm \"$0\"\nexit 1\n")))
	expect(t, s, "chmod +x /tmp/bin/rm; mkdir /tmp/logs; touch /tmp/logs/old; ls /tmp/logs", "old")
	check(t, s.Reset(t.Context(), "/tmp/logs"))
	expect(t, s, "ls /tmp/bin /tmp/logs | grep -c -e rm -e old || true", "0")
}
