// Package heap paces the garbage collector for a process that may hold a few episodes or a hundred thousand.
//
// Go lets the heap double between collections. That collects a small heap many times a second, which shows in the
// gateway's latency, and doubles a large one, which consists mostly of episodes that are waiting for the sampler.
package heap

import (
	"io/fs"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strconv"
	"strings"
)

// The room between collections is what is in use, within these bounds. Past the upper one it is a share of what is
// in use, so that the cost of collecting stays in proportion.
const (
	leastRoom  = 256 << 20
	ampleRoom  = 384 << 20
	largeShare = 6
	// containerShare is the part of a container's memory that a small heap may take as room.
	containerShare = 8
	// smallestHeap is Go's own, which it multiplies by the percentage.
	smallestHeap = 4 << 20
)

// Pace adjusts the collector after each collection from now on, unless GOGC is set. GOMEMLIMIT applies as ever.
func Pace() {
	if os.Getenv("GOGC") == "" {
		pacer{least: least(os.DirFS("/")), percent: 100}.adjust()
	}
}

// least returns leastRoom, or less in a container that could not spare it.
func least(root fs.FS) uint64 {
	for _, path := range []string{"sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes"} {
		text, _ := fs.ReadFile(root, path) // Without the file there is no number.
		if limit, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
			return min(leastRoom, limit/containerShare)
		}
	}
	return leastRoom
}

type pacer struct {
	least   uint64
	percent int
}

func (p pacer) adjust() {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
	metrics.Read(samples)
	var used uint64
	for _, s := range samples {
		used += s.Value.Uint64()
	}
	// A change stops the world, so a small one is not worth it.
	if wanted := p.wanted(used); 10*wanted < 9*p.percent || 10*wanted > 11*p.percent {
		p.percent = wanted
		debug.SetGCPercent(wanted)
	}
	// A pointer, since small values without one share an allocation that may live on.
	runtime.AddCleanup(new(*int), pacer.adjust, p)
}

func (p pacer) wanted(used uint64) int {
	used = max(used, smallestHeap)
	return int(100 * min(max(used, p.least), max(ampleRoom, used/largeShare)) / used)
}
