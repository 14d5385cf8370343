package spool

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
)

func TestValuesComeBackOnceFromMemoryOrDiskAndLeaveNothing(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	const memory = 4 << 10
	s, random, want := New[int](memory), rand.New(rand.NewPCG(1, 1)), map[int][]byte{}
	s.spare, s.segmentBytes = 0, 8<<10
	files := 0
	for n := range 5000 {
		switch key := random.IntN(60); random.IntN(3) {
		case 0:
			if got := s.Take(key); !bytes.Equal(got, want[key]) || s.Has(key) {
				t.Fatalf("key %d gave %d bytes, want %d", key, len(got), len(want[key]))
			}
			delete(want, key)
		default:
			if want[key] = bytes.Repeat([]byte{byte(n)}, 1+random.IntN(1000)); !s.Put(key, want[key]) || !s.Has(key) {
				t.Fatalf("key %d was declined, with %d files", key, s.segments)
			}
		}
		files = max(files, s.segments)
	}
	if names, _ := os.ReadDir(dir); files < 2 || len(names) > 0 {
		t.Errorf("it had at most %d files, and a kill would leave %d", files, len(names))
	}
	if s.Clear(); s.segments != 0 || s.room != memory {
		t.Errorf("an empty spool has %d files and %d bytes of room", s.segments, s.room)
	}
}

func TestAValueIsDeclinedWhereItWouldTakeTooMuch(t *testing.T) {
	s := New[int](0)
	defer s.Clear()
	if s.spare = 1 << 62; s.Put(0, []byte("a")) {
		t.Error("it took from a disk with too little to spare")
	}
	if s.spare, s.segmentBytes = 0, 1; s.Put(0, []byte("ab")) {
		t.Error("it took more than a file holds")
	}
	for key := range maxSegments + 1 {
		if s.Put(key, []byte("a")) != (key < maxSegments) {
			t.Fatalf("value %d, with %d files", key, s.segments)
		}
	}
	s.Clear()
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "absent", "folder"))
	if s.Put(0, []byte("a")) || s.Take(0) != nil {
		t.Error("it took a value with nowhere to put it")
	}
}
