package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/rollmill/rollmill/internal/archive"
	"github.com/rollmill/rollmill/internal/input"
	"github.com/rollmill/rollmill/internal/proc"
)

const (
	// MaxDownload bounds a file or folder that is taken out of a sandbox.
	MaxDownload     = 128 << 20
	transferTimeout = 10 * time.Minute
	// exitMissing is how the scripts here say that there is no such file.
	exitMissing = 66
)

var downloadLimits = archive.Limits{Bytes: MaxDownload, Entries: 100_000}

// FileError is a transfer that failed because of what the sandbox holds, while the sandbox itself works.
type FileError struct {
	Path string
	// Err is fs.ErrNotExist, archive.ErrTooLarge or what the sandbox said.
	Err error
}

func (e *FileError) Error() string { return e.Path + ": " + e.Err.Error() }

func (e *FileError) Unwrap() error { return e.Err }

// transfer runs a script that moves files. It gets the path as $0.
func (s *Sandbox) transfer(ctx context.Context, user, script, name string, stdin io.Reader, stdout io.Writer, args ...string) error {
	if strings.HasPrefix(name, "-") {
		name = "./" + name
	}
	var stderr proc.Tail
	c := Command{Args: append([]string{"sh", "-c", script, name}, args...), User: user, Timeout: transferTimeout}
	result, err := s.stream(ctx, c, stdin, stdout, &stderr, MaxDownload)
	result.Stderr = stderr.String()
	switch {
	case err != nil:
		return err
	case result.ExitCode == exitMissing:
		return &FileError{name, fs.ErrNotExist}
	case result.Truncated:
		return &FileError{name, fmt.Errorf("%w: the limit is %s", archive.ErrTooLarge, input.Bytes(MaxDownload))}
	case result.Err() != nil:
		return &FileError{name, result.Err()}
	}
	return nil
}

// WriteFile writes a file as the sandbox's user, and creates its folder. A relative path starts at the working folder.
func (s *Sandbox) WriteFile(ctx context.Context, name string, content []byte) error {
	const script = `case $0 in ?*/*) mkdir -p "${0%/*}" || exit;; esac; cat >"$0"`
	return s.transfer(ctx, "", script, name, bytes.NewReader(content), io.Discard)
}

// ReadFile reads a regular file as a user, or as the sandbox's if that is empty.
func (s *Sandbox) ReadFile(ctx context.Context, user, name string) ([]byte, error) {
	script := fmt.Sprintf(`[ -e "$0" ] || exit %d; [ -f "$0" ] || { echo "not a regular file" >&2; exit 1; }; cat "$0"`, exitMissing)
	var content bytes.Buffer
	err := s.transfer(ctx, user, script, name, nil, &content)
	return content.Bytes(), err
}

// Upload writes entries below a folder, which it creates, as a user, or as the sandbox's if that is empty.
func (s *Sandbox) Upload(ctx context.Context, user, dir string, entries []archive.Entry) error {
	r, w := io.Pipe()
	packed := make(chan error, 1)
	go func() {
		err := archive.Write(w, entries)
		_ = w.CloseWithError(err)
		packed <- err
	}()
	err := s.transfer(ctx, user, `mkdir -p "$0" && cd "$0" && tar -x -o -m -f -`, dir, r, io.Discard)
	_ = r.Close()
	if packErr := <-packed; packErr != nil && !errors.Is(packErr, io.ErrClosedPipe) {
		return packErr
	}
	if _, refused := errors.AsType[*FileError](err); refused && !errors.Is(err, errTimedOut) {
		return s.blame(ctx, err)
	}
	return err
}

// UploadDir is Upload for what a folder of the host holds, without files such as .env.
func (s *Sandbox) UploadDir(ctx context.Context, user, dir, from string) error {
	walker := archive.Walker{Keep: func(e archive.Entry) (bool, error) {
		return !archive.PrivateName(e) && path.Base(e.Name) != "__pycache__", nil
	}}
	entries, err := walker.List(from, "")
	if err != nil {
		return err
	}
	return s.Upload(ctx, user, dir, entries)
}

// Download reads a file or folder as root. The entries' names start with its base name. Links are left out, and so is
// what matches one of tar's exclude patterns.
func (s *Sandbox) Download(ctx context.Context, name string, exclude ...string) ([]archive.Entry, error) {
	name = path.Clean(name)
	args := []string{path.Dir(name)}
	for _, pattern := range exclude {
		args = append(args, "--exclude="+pattern)
	}
	// tar exits with 1 when a file changed as it was read, which leaves the archive sound. Not every tar can exclude.
	script := fmt.Sprintf(`[ -e "$0" ] || exit %d; cd -- "$1" && shift || exit
[ $# = 0 ] || tar --help 2>&1 | grep -q -e --exclude || set --
tar -c -f - "$@" "./${0##*/}"; [ $? -le 1 ]`, exitMissing)
	var packed bytes.Buffer
	if err := s.transfer(ctx, Root, script, name, nil, &packed, args...); err != nil {
		return nil, err
	}
	entries, err := archive.Load(&packed, downloadLimits)
	if err == nil && len(entries) == 0 {
		err = errors.New("tar found no file or folder there")
	}
	if err != nil {
		return nil, &FileError{name, err}
	}
	// The sandbox's tar may be the agent's own, and must not be able to name other files for a verifier's sandbox.
	base := path.Base(name)
	return slices.DeleteFunc(entries, func(e archive.Entry) bool {
		return !strings.HasPrefix(e.Name+"/", base+"/") || slices.ContainsFunc(exclude, func(pattern string) bool {
			pattern = "**/" + path.Clean(pattern)
			return archive.Match(pattern, e.Name) || archive.Match(pattern+"/**", e.Name)
		})
	}), nil
}

// Workdir is the folder in which commands start.
func (s *Sandbox) Workdir(ctx context.Context) (string, error) {
	if s.spec.Workdir != "" {
		return s.spec.Workdir, nil
	}
	dir, err := s.control(ctx, "pwd")
	return strings.TrimSpace(dir), err
}

// control runs a script of ours as root, and returns what it printed.
func (s *Sandbox) control(ctx context.Context, script string, args ...string) (string, error) {
	result, err := s.Exec(ctx, Command{Args: append([]string{"sh", "-c", script, "sh"}, args...), User: Root, Timeout: controlTimeout})
	if err == nil {
		// A command that is only slow may be so because of the machine.
		if err = result.Err(); err != nil && !result.TimedOut {
			err = s.blame(ctx, err)
		}
	}
	return result.Stdout, err
}

// Reset makes each folder exist, empty and open to every user, whatever was there, a link included.
func (s *Sandbox) Reset(ctx context.Context, dirs ...string) error {
	// A process that was kept may write in a folder just as it is removed, and that is no wreck.
	const script = `for d; do p=${d%/*}; [ -z "$p" ] || { [ -d "$p" ] && [ ! -L "$p" ]; } || rm -f "$p"; done
try=1; until rm -rf "$@"; do [ $((try += 1)) -le 5 ] || exit; done
mkdir -p "$@" && chmod 777 "$@"`
	if _, err := s.control(ctx, script, dirs...); err != nil {
		return fmt.Errorf("empty %s: %w", strings.Join(dirs, " and "), err)
	}
	return nil
}

// Remove removes files and folders as root.
func (s *Sandbox) Remove(ctx context.Context, names ...string) error {
	_, err := s.control(ctx, `rm -rf "$@"`, names...)
	return err
}
