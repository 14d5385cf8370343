// Package spool keeps values that were cheap to read when they were new until they are needed.
//
// The episodes of a batch ended at all sorts of times, so they lie all over the broker's files, and the broker loads a
// block of megabytes to read any one of them. With 100,000 in flight that is over a gigabyte for each step.
//
// A spool is only a cache: it may decline or lose any value, and its files vanish with the process.
package spool

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rollmill/rollmill/internal/rundir"
)

const (
	segmentBytes = 64 << 20
	// maxSegments bounds the disk that a spool takes, and spareBytes is what it leaves free for others.
	maxSegments = 64
	spareBytes  = 8 << 30
)

// Spool holds values in memory up to a limit, and the rest in temporary files. It is safe for concurrent use.
type Spool[K comparable] struct {
	mu      sync.Mutex
	entries map[K]entry
	// room is the memory that is left.
	room     int
	current  *segment
	segments int
	// These are the constants, except in tests.
	segmentBytes int
	spare        int64
}

// An entry has its data, or its place in a segment.
type entry struct {
	data       []byte
	segment    *segment
	at, length int32
}

// A segment is a file that is written once, from start to end, and closed when its last value has gone.
type segment struct {
	file         *os.File
	size, values int
}

// New returns a spool that keeps so many bytes in memory.
func New[K comparable](memory int) *Spool[K] {
	return &Spool[K]{entries: map[K]entry{}, room: memory, segmentBytes: segmentBytes, spare: spareBytes}
}

// Put keeps a value, which must not be changed afterwards, and reports whether there was room for it.
func (s *Spool[K]) Put(key K, data []byte) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(key)
	if len(data) <= s.room {
		s.entries[key], s.room = entry{data: data}, s.room-len(data)
		return true
	}
	g := s.segmentFor(len(data))
	if g == nil {
		return false
	}
	_, err := g.file.WriteAt(data, int64(g.size))
	s.entries[key] = entry{segment: g, at: int32(g.size), length: int32(len(data))}
	if g.size, g.values = g.size+len(data), g.values+1; err != nil {
		s.remove(key)
	}
	return err == nil
}

// segmentFor returns nil if the bytes are too many for a segment, or no more segments can be had.
func (s *Spool[K]) segmentFor(bytes int) *segment {
	if s.current != nil && s.current.size+bytes <= s.segmentBytes {
		return s.current
	}
	if bytes > s.segmentBytes || s.segments == maxSegments {
		return nil
	}
	dir := diskWith(s.spare)
	if dir == "" {
		return nil
	}
	file, err := os.CreateTemp(dir, "rollmill-spool-")
	if err != nil {
		return nil
	}
	_ = os.Remove(file.Name()) // The open file lives on.
	s.current, s.segments = &segment{file: file}, s.segments+1
	return s.current
}

// diskWith returns a folder for temporary files that has so many bytes free, or "". One that lives in memory, as /tmp
// does on many systems, would defeat the purpose.
func diskWith(free int64) string {
	const tmpfs = 0x01021994
	for _, dir := range []string{os.TempDir(), "/var/tmp"} {
		var stat unix.Statfs_t
		if unix.Statfs(dir, &stat) == nil && stat.Type == tmpfs {
			continue
		}
		if room, err := rundir.FreeBytes(dir); err == nil && room >= free {
			return dir
		}
		break
	}
	return ""
}

// Has reports whether the spool holds a value.
func (s *Spool[K]) Has(key K) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, held := s.entries[key]
	return held
}

// Take removes a value and returns it, or nil.
func (s *Spool[K]) Take(key K) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.remove(key)
	e := s.entries[key]
	if e.segment == nil {
		return e.data
	}
	data := make([]byte, e.length)
	if _, err := e.segment.file.ReadAt(data, int64(e.at)); err != nil {
		return nil
	}
	return data
}

// Keep removes the values that are not wanted.
func (s *Spool[K]) Keep(wanted func(K) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.entries {
		if !wanted(key) {
			s.remove(key)
		}
	}
}

// Clear removes every value, which frees the files.
func (s *Spool[K]) Clear() { s.Keep(func(K) bool { return false }) }

func (s *Spool[K]) remove(key K) {
	e := s.entries[key]
	delete(s.entries, key)
	s.room += len(e.data)
	if g := e.segment; g != nil {
		if g.values--; g.values > 0 {
			return
		}
		g.file.Close()
		if s.segments--; s.current == g {
			s.current = nil
		}
	}
}
