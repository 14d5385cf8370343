package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollmill/rollmill/internal/proc"
)

const (
	// DefaultTimeout bounds a command that sets no timeout.
	DefaultTimeout = time.Minute
	// NoTimeout leaves a command to its context and the sandbox's TTL.
	NoTimeout = 365 * 24 * time.Hour
	// MaxOutput is what a command may print on each stream before it is killed.
	MaxOutput = 1 << 20
	// maxLogOutput is the same for a command whose output is only a log.
	maxLogOutput = 256 << 20
	// maxScript leaves room below the kernel's limit on one argument for the providers' encodings.
	maxScript = 64 << 10
	// controlTimeout bounds the small commands and calls that manage a sandbox.
	controlTimeout = time.Minute
	// Root is the user of those commands.
	Root = "0"
)

// The exit codes of a command that did not end by itself, as a shell would give them.
const (
	exitCannotRun = 126
	exitKilled    = 137
)

// Command is something to run in a sandbox.
type Command struct {
	// Args is the program and its arguments. Shell makes them from a script.
	Args []string
	// Dir, User and Env default to the sandbox's. A relative Dir starts at the sandbox's working folder.
	Dir, User string
	Env       map[string]string
	Stdin     []byte
	// Timeout defaults to DefaultTimeout.
	Timeout time.Duration
	// Log is for a command that may print much: Stdout is the end of both its streams.
	Log bool
}

// Shell returns the arguments that run a script in bash, or in sh where there is no bash.
func Shell(script string) []string {
	return []string{"sh", "-c", `command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0"`, script}
}

// Result is how a command ended. A command that fails or is cut off has a Result; an error is the sandbox's own.
type Result struct {
	ExitCode int    `json:"exit_code"`
	Stdout   string `json:"stdout"`
	Stderr   string `json:"stderr"`
	// TimedOut and Truncated say that the command was killed, for its time or for its output.
	TimedOut  bool `json:"timed_out"`
	Truncated bool `json:"truncated"`
}

var errTimedOut = errors.New("it ran out of time")

// Err describes a result that is not a success, and is nil for one that is.
func (r Result) Err() error {
	switch {
	case r.TimedOut:
		return errTimedOut
	case r.Truncated:
		return errors.New("it printed too much")
	case r.ExitCode != 0:
		return fmt.Errorf("exit status %d: %.2000s", r.ExitCode, strings.TrimSpace(cmp.Or(r.Stderr, r.Stdout)))
	}
	return nil
}

// Answer is what a grader printed: all of it if that is JSON, and else its last line, since libraries print banners.
func (r Result) Answer() []byte {
	output := []byte(strings.TrimSpace(r.Stdout))
	if json.Valid(output) {
		return output
	}
	return output[bytes.LastIndexByte(output, '\n')+1:]
}

// Sandbox is a running sandbox. It is safe for concurrent use.
type Sandbox struct {
	id       ID
	spec     Spec
	instance Instance
	*condition
	// life ends when the sandbox is destroyed, and takes its commands with it.
	life    context.Context
	destroy func(context.Context) error
	// sweeper is set on the copy through which a sweep runs its own commands.
	sweeper bool
}

// Name is what the provider and the journal call the sandbox.
func (s *Sandbox) Name() string { return s.id.Name }

// HasNetwork reports whether the sandbox was given one.
func (s *Sandbox) HasNetwork() bool { return s.spec.Network }

// As returns the same sandbox with another default user. An empty one changes nothing.
func (s *Sandbox) As(user string) *Sandbox {
	other := *s
	other.spec.User = cmp.Or(user, s.spec.User)
	return &other
}

// Destroy removes the sandbox, even if ctx has ended. A second call does nothing.
func (s *Sandbox) Destroy(ctx context.Context) error { return s.destroy(ctx) }

var errFlood = errors.New("too much output")

// Exec runs a command to its end. What it leaves in the background keeps running.
func (s *Sandbox) Exec(ctx context.Context, c Command) (Result, error) {
	if c.Log {
		var tail proc.Tail
		result, err := s.stream(ctx, c, bytes.NewReader(c.Stdin), &tail, &tail, maxLogOutput)
		result.Stdout = tail.String()
		return result, err
	}
	var stdout, stderr bytes.Buffer
	result, err := s.stream(ctx, c, bytes.NewReader(c.Stdin), &stdout, &stderr, MaxOutput)
	result.Stdout, result.Stderr = strings.ToValidUTF8(stdout.String(), "\uFFFD"), strings.ToValidUTF8(stderr.String(), "\uFFFD")
	return result, err
}

// stream runs a command, and kills it once a stream passes limit bytes.
func (s *Sandbox) stream(ctx context.Context, c Command, stdin io.Reader, stdout, stderr io.Writer, limit int64) (Result, error) {
	script, err := s.script(c)
	if err != nil {
		fmt.Fprintln(stderr, err)
		return Result{ExitCode: exitCannotRun}, nil
	}
	// Input that is in memory can be given again.
	inMemory, repeatable := stdin.(*bytes.Reader)
	input := func() io.Reader {
		switch {
		case !repeatable:
			return stdin
		case inMemory.Size() == 0:
			return nil
		}
		return io.NewSectionReader(inMemory, 0, inMemory.Size())
	}
	limited, flood := context.WithCancelCause(ctx)
	defer flood(nil)
	limited, cancel := context.WithTimeout(limited, cmp.Or(c.Timeout, DefaultTimeout))
	defer cancel()
	var flooded atomic.Bool
	overflow := func() {
		flooded.Store(true)
		flood(errFlood)
	}
	p := Process{
		Script: script, User: cmp.Or(c.User, s.spec.User), Stdin: input(),
		Limit:  limit + proc.TailSize, // with room for what comes before the start mark
		Stdout: &capped{to: stdout, left: limit, overflow: overflow}, Stderr: &capped{to: stderr, left: limit, overflow: overflow},
	}
	code, err := s.run(limited, p)
	// Whatever ran before may have used up the sandbox's processes or memory.
	if notStarted := err; errors.Is(err, errNotStarted) && !errors.Is(err, ErrWrecked) && limited.Err() == nil {
		restartErr := s.restart(limited)
		wrecked := beyondRepair(restartErr)
		if restartErr == nil && (repeatable || stdin == nil) {
			p.Stdin = input()
			code, err = s.run(limited, p)
			// A container whose first process cannot run stops again at once.
			wrecked = errors.Is(err, errNotStarted) || stopped(err)
		}
		// A user that only this command names may never have existed.
		if wrecked && (c.User == "" || c.User == Root || c.User == s.spec.User) {
			err = s.condemn(notStarted)
		}
	}
	switch {
	case ctx.Err() != nil:
		return Result{}, context.Cause(ctx)
	case flooded.Load():
		return Result{ExitCode: exitKilled, Truncated: true}, nil
	case errors.Is(err, errKilled):
		return Result{ExitCode: exitKilled, TimedOut: true}, nil
	case stopped(err) && !s.entrusted.Load():
		return Result{}, fmt.Errorf("sandbox %s has stopped; if its image has an ENTRYPOINT, that must run its arguments: %w", s.id.Name, err)
	case err != nil:
		return Result{}, fmt.Errorf("sandbox %s: %w", s.id.Name, err)
	}
	return Result{ExitCode: code}, nil
}

var envName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// script spells a command for sh. Every part of it is quoted, so none is read as shell code.
func (s *Sandbox) script(c Command) (string, error) {
	if len(c.Args) == 0 {
		return "", errors.New("the command is empty")
	}
	var script strings.Builder
	for _, dir := range []string{s.spec.Workdir, c.Dir} {
		if dir != "" {
			// The agent may have removed the working folder, and the commands that follow must still run.
			onFailure := "cd /"
			if dir == c.Dir {
				onFailure = fmt.Sprint("exit ", exitCannotRun)
			}
			fmt.Fprintf(&script, "cd -- %s || %s\n", Quote(dir), onFailure)
		}
	}
	for _, env := range []map[string]string{s.spec.Env, c.Env} {
		for _, name := range slices.Sorted(maps.Keys(env)) {
			if !envName.MatchString(name) {
				return "", fmt.Errorf("%.80q cannot name an environment variable", name)
			}
			fmt.Fprintf(&script, "export %s=%s\n", name, Quote(env[name]))
		}
	}
	script.WriteString("exec")
	for _, arg := range c.Args {
		script.WriteString(" " + Quote(arg))
	}
	switch text := script.String(); {
	case len(text) > maxScript:
		return "", fmt.Errorf("the command is over the limit of %d KiB; write it to a file, or give it on standard input", maxScript>>10)
	case strings.ContainsRune(text, 0):
		return "", errors.New("a command cannot hold a NUL byte")
	}
	return script.String(), nil
}

// Quote makes text one word of a shell script.
func Quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

var (
	errNotStarted = errors.New("a command could not start")
	errKilled     = errors.New("the command was killed")
)

// announce makes a script name its process group, which no provider's API does. A group of 0 or 1 is not the script's
// own, and to kill would mean every process.
const (
	startMark = "rollmill-started "
	announce  = `read -r _ _ _ _ g _ </proc/self/stat; [ "${g:-0}" -gt 1 ] || g=$$; echo "` + startMark + `$g" >&2; unset g` + "\n"
)

// run runs a process, and kills its group when ctx ends.
func (s *Sandbox) run(ctx context.Context, p Process) (int, error) {
	if s.life.Err() != nil {
		return 0, context.Cause(s.life)
	}
	if wreck := s.wreck.Load(); wreck != nil {
		return 0, *wreck
	}
	start := &startWriter{to: p.Stderr, group: make(chan int, 1)}
	p.Script, p.Stderr = announce+p.Script, start
	running, abandon := context.WithCancel(s.life)
	defer abandon()
	var code int
	var err error
	done, metSweep := make(chan struct{}), s.watchSweeps()
	go func() {
		defer close(done)
		code, err = s.instance.Run(running, p)
	}()
	select {
	case <-done:
	case <-ctx.Done():
		if killErr := s.kill(start.group, done); killErr != nil {
			abandon()
			<-done
			return 0, killErr
		}
		// What the command printed before its end is still on its way.
		late := time.AfterFunc(time.Second, abandon)
		defer late.Stop()
		<-done
		return 0, errKilled
	}
	if s.life.Err() != nil {
		return 0, context.Cause(s.life)
	}
	unreadable, notStarted := errors.Is(err, errUnreadable), err == nil && !start.started
	switch {
	case (unreadable || notStarted) && metSweep():
		return exitKilled, nil
	case unreadable:
		return 0, s.condemn(err)
	case notStarted:
		why := cmp.Or(string(bytes.TrimSpace(start.held)), "the sandbox may lack sh, that user, or room for a process")
		return 0, fmt.Errorf("%w as the user %q (exit status %d): %s", errNotStarted, cmp.Or(p.User, "default"), code, why)
	}
	return code, err
}

func (s *Sandbox) kill(group <-chan int, done <-chan struct{}) error {
	ctx, cancel := context.WithTimeout(s.life, controlTimeout)
	defer cancel()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return errors.New("a command neither started nor failed")
	case id := <-group:
		script := fmt.Sprintf("kill -KILL -%d || kill -KILL %d; exit 0", id, id)
		metSweep := s.watchSweeps()
		code, err := s.instance.Run(ctx, Process{Script: script, User: Root, Stdout: io.Discard, Stderr: io.Discard})
		if err == nil && code == 0 {
			return nil
		}
		// A sweep kills the command as well as this script, and finds out by itself whether the sandbox is wrecked.
		if metSweep() {
			return nil
		}
		restartErr := s.restart(ctx)
		if restartErr == nil {
			return nil
		}
		// The restart's error stays text: that a provider has none must not pass for a task that it cannot play.
		failure := fmt.Errorf("a command could not be killed (exit status %d): %s", code, cmp.Or(err, restartErr).Error())
		if (err == nil || errors.Is(err, errUnreadable)) && beyondRepair(restartErr) {
			return s.condemn(failure)
		}
		return failure
	}
}

func (s *Sandbox) restart(ctx context.Context) error {
	r, ok := s.instance.(restarter)
	if !ok {
		return fmt.Errorf("a restart is %w", ErrUnsupported)
	}
	return r.restart(ctx)
}

// startWriter takes announce's line out of a script's standard error.
type startWriter struct {
	to      io.Writer
	group   chan int
	started bool
	held    []byte
}

func (w *startWriter) Write(p []byte) (int, error) {
	if w.started {
		return w.to.Write(p)
	}
	if len(w.held) < proc.TailSize {
		w.held = append(w.held, p...)
	}
	_, rest, _ := bytes.Cut(w.held, []byte(startMark))
	if line, rest, whole := bytes.Cut(rest, []byte("\n")); whole {
		if id, err := strconv.Atoi(string(line)); err == nil && id > 1 {
			w.started = true
			w.group <- id
			_, _ = w.to.Write(rest)
		}
	}
	return len(p), nil
}

// capped passes on a number of bytes and drops the rest.
type capped struct {
	mu       sync.Mutex
	to       io.Writer
	left     int64
	overflow func()
}

func (c *capped) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := min(int64(len(p)), c.left)
	c.left -= n
	_, _ = c.to.Write(p[:n])
	if n < int64(len(p)) {
		c.overflow()
	}
	return len(p), nil
}
