// Package sandbox runs untrusted commands in isolation. A Provider only creates a sandbox, runs a shell script in it
// and destroys it; time limits, output limits and file transfer are built on that once, in Sandbox. No provider runs
// anything on the host.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/rollmill/rollmill/internal/config"
)

// Spec describes a sandbox.
type Spec struct {
	// Image names an image, and Build a folder with a Dockerfile. Bubblewrap takes neither.
	Image, Build string
	// BuildTimeout bounds a build or a pull. 0 means ten minutes.
	BuildTimeout time.Duration

	CPUs      float64
	MemoryMB  int
	DiskMB    int
	Processes int
	Network   bool
	// TTL is the age at which the provider ends the sandbox by itself.
	TTL time.Duration

	// Env, Workdir and User are the defaults of every command. Empty means the image's.
	Env           map[string]string
	Workdir, User string
}

// ID names a sandbox before it exists, so that one whose creation was interrupted can be found.
type ID struct{ Run, Name string }

// runLabel is the label that ties a sandbox to its run.
const runLabel = "rollmill-run"

// Provider is a way to isolate.
type Provider interface {
	// Check says why this process cannot use the provider. It creates nothing billable.
	Check(ctx context.Context) error
	// Image builds, pulls or publishes the spec's image as need be, and returns the name that Create takes.
	Image(ctx context.Context, spec Spec) (string, error)
	// Create returns once the sandbox can run commands. After an error the caller destroys what may be left.
	Create(ctx context.Context, id ID, spec Spec) (Instance, error)
	// Destroy removes the sandbox if it exists and belongs to the run, whichever process created it.
	Destroy(ctx context.Context, id ID) (found bool, err error)
}

// Instance is a provider's running sandbox.
type Instance interface {
	// Run runs a script in a process group of its own, and returns when the script has exited, even if what it
	// started still runs. When ctx ends Run returns, and the script may live on.
	Run(ctx context.Context, p Process) (exitCode int, err error)
}

// Process is a script for sh, and its streams.
type Process struct {
	Script string
	// User is a name or a number. Empty means the image's user.
	User string
	// Stdin may be nil.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Limit, unless 0, is how much of each stream is read. The caller kills a script that prints more.
	Limit int64
	// Live says that Stdin answers Stdout, so that neither may be held back.
	Live bool
}

// restarter is an Instance that can end all its processes from outside, and keep its files.
type restarter interface {
	restart(ctx context.Context) error
}

var (
	// ErrBusy means that the provider has no room now.
	ErrBusy = errors.New("the provider is at its limit")
	// ErrUnsupported means that no try can succeed: the provider lacks what was asked for.
	ErrUnsupported = errors.New("not supported")
)

// Open returns the named provider. It contacts nothing.
func Open(name string, c config.Sandbox) (Provider, error) {
	switch name {
	case "bubblewrap":
		return bubblewrap{}, nil
	case "docker":
		return newDocker(), nil
	case "kubernetes":
		return newKubernetes(c), nil
	case "daytona":
		return newDaytona(c), nil
	case "blaxel":
		return newBlaxel(c), nil
	case "":
		return nil, fmt.Errorf(`sandboxes are %w without a provider; set sandbox.provider, for example to "bubblewrap" or "docker"`, ErrUnsupported)
	}
	return nil, fmt.Errorf("the sandbox provider %q is %w", name, ErrUnsupported)
}

// keepAlive is the first process of a container. As process 1 no command can signal it, it reaps orphans, and it ends
// at the TTL however often its sleep is killed.
func keepAlive(ttl time.Duration) []string {
	const script = `now() { read -r t _ </proc/uptime; t=${t%.*}; }; now; end=$((t + $0))
while now; [ $t -lt $end ]; do sleep $((end - t)); done`
	return []string{"sh", "-c", script, fmt.Sprint(ceilDiv(ttl, time.Second))}
}

func ceilDiv[T ~int | ~int64](a, b T) int { return int((a + b - 1) / b) }
