package sandbox

import (
	"context"
	"fmt"
	"strings"
)

// The scripts here use only the shell's own commands, so they work where no process can be forked. After inspect, $1
// is a process's state, $2 its parent, $7 its flags and ${20} the time of its start.
const inspect = `inspect() { s=; { while read -r l; do s=$s$l; done <"/proc/$1/stat"; } 2>/dev/null; s=${s##*") "}; [ -n "$s" ]; }
`

const needTools = `for tool in tar rm mkdir chmod; do command -v $tool >/dev/null || { echo "the image lacks $tool" >&2; exit 1; }; done
`

const listProcesses = inspect + `for p in /proc/[0-9]*; do p=${p#/proc/}; inspect $p && set -- $s && echo "$p:${20}"; done; exit 0`

// sweep stops every process before it kills, because one that keeps forking could outrun a list. A killed
// process may take long to die, as when it waits for a disk, so the sweep gives up only after 30 seconds.
const sweep = inspect + `keep=" $1 "
p=$$; while [ "$p" -gt 0 ] && inspect $p; do set -- $s; keep="$keep$p:${20} "; p=$2; done
pass=0; left=1
# Where the sandbox shows no uptime, 64 passes stand for a second.
clock() { { read -r now l </proc/uptime; } 2>/dev/null && now=${now%.*} || now=$((pass / 64)); }
clock; limit=$((now + 30))
while [ $left = 1 ] && clock && [ $now -lt $limit ]; do
	kill -STOP -1 2>/dev/null; left=0; pass=$((pass + 1))
	for p in /proc/[0-9]*; do
		p=${p#/proc/}; inspect $p || continue; set -- $s
		case $keep in *" $p:${20} "*) continue;; esac
		[ $p != 1 ] && [ $(($7 & 0x200000)) = 0 ] || continue
		kill -KILL $p 2>/dev/null; [ $1 = Z ] || left=1
	done
done
kill -CONT -1 2>/dev/null; exit $left`

// Baseline is the processes that ran in a sandbox at some moment.
type Baseline string

// Baseline notes the processes that run now, such as the image's services, just before an agent gets the sandbox. It
// also sees that the sandbox works, so that what stops working later is ErrWrecked.
func (s *Sandbox) Baseline(ctx context.Context) (Baseline, error) {
	list, err := s.control(ctx, needTools+listProcesses)
	if err != nil {
		return "", fmt.Errorf("inspect the sandbox: %w", err)
	}
	if user := s.spec.User; user != "" && user != Root {
		if err := s.ping(ctx, user); err != nil {
			return "", err
		}
	}
	s.entrusted.Store(true)
	return Baseline(strings.Join(strings.Fields(list), " ")), nil
}

// Sweep kills every process that is not in a baseline.
func (s *Sandbox) Sweep(ctx context.Context, keep Baseline) error {
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	s.sweepsBegun.Add(1)
	defer s.sweepsEnded.Add(1)
	own := *s
	own.sweeper = true
	if _, err := own.control(ctx, sweep, string(keep)); err != nil && (ctx.Err() != nil || s.wreck.Load() != nil || s.restart(ctx) != nil) {
		return fmt.Errorf("end the agent's processes: %w", err)
	}
	return nil
}

// watchSweeps returns a function that reports whether a sweep has been under way since, other than the caller's own.
// What a sweep has killed says nothing about the agent.
func (s *Sandbox) watchSweeps() (met func() bool) {
	ended := s.sweepsEnded.Load()
	return func() bool { return !s.sweeper && s.sweepsBegun.Load() > ended }
}
