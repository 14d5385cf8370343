// Package heap paces the garbage collector for a process that may hold a few episodes or a hundred thousand.
//
// Go lets the heap double between collections. That collects a small heap many times a second, which shows in the
// gateway's latency, and doubles a large one, which consists mostly of episodes that are waiting for the sampler.
package heap

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// The room between collections is what is in use, within these bounds. Past the upper one it is a share of what is
// in use, so that the cost of collecting stays in proportion.
const (
	leastRoom  = 256 << 20
	ampleRoom  = 384 << 20
	largeShare = 6
	// maxPercent keeps Go's own smallest heap, 4 MiB times the percentage, at leastRoom.
	maxPercent = 6400
)

// Pace adjusts the collector after each collection from now on, unless GOGC is set. GOMEMLIMIT applies as ever.
func Pace() {
	if os.Getenv("GOGC") == "" {
		adjust(100)
	}
}

func adjust(current int) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
	metrics.Read(samples)
	var used uint64
	for _, s := range samples {
		used += s.Value.Uint64()
	}
	// A change stops the world, so a small one is not worth it.
	if wanted := percent(used); 10*wanted < 9*current || 10*wanted > 11*current {
		current = wanted
		debug.SetGCPercent(current)
	}
	// A pointer, since small values without one share an allocation that may live on.
	runtime.AddCleanup(new(*int), adjust, current)
}

func percent(used uint64) int {
	room := min(max(used, leastRoom), max(ampleRoom, used/largeShare))
	return int(min(100*room/max(used, 1), maxPercent))
}
