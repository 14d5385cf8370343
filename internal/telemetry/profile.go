package telemetry

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/pprof"
	"time"
)

const (
	profileEvery = 5 * time.Second
	keptProfiles = 120
)

// Profile writes a CPU and a heap profile into dir every few seconds, and keeps the latest. They are files and not a
// listener, so they need no secret and outlast a kill. stop writes the last pair, and returns the first error.
func Profile(dir string) (stop func() error, err error) {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return nil, fmt.Errorf("create the folder for profiles: %w", err)
	}
	stopped, result := make(chan struct{}), make(chan error, 1)
	go func() {
		var err error
		for n, last := 0, false; !last && err == nil; n++ {
			var cpu, heap bytes.Buffer
			if err = pprof.StartCPUProfile(&cpu); err != nil {
				break
			}
			select {
			case <-stopped:
				last = true
			case <-time.After(profileEvery):
			}
			pprof.StopCPUProfile()
			err = errors.Join(pprof.WriteHeapProfile(&heap), keep(dir, "cpu", n, cpu.Bytes()), keep(dir, "heap", n, heap.Bytes()))
		}
		result <- err
	}()
	return func() error {
		close(stopped)
		return <-result
	}, nil
}

func keep(dir, kind string, n int, profile []byte) error {
	path := func(n int) string { return filepath.Join(dir, fmt.Sprintf("%s-%d-%05d.pprof", kind, os.Getpid(), n)) }
	_ = os.Remove(path(n - keptProfiles)) // There is none at first.
	return os.WriteFile(path(n), profile, 0o600)
}
