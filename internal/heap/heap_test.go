package heap

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"testing/fstest"
	"time"
)

func TestTheRoomIsLargeForASmallHeapAndAShareOfALargeOne(t *testing.T) {
	for used, want := range map[uint64]int{0: 6400, 16 << 20: 1600, 256 << 20: 100, 1 << 30: 37, 64 << 30: 16} {
		if got := (pacer{least: leastRoom}).wanted(used); got != want {
			t.Errorf("%d MiB in use gives %d%%, want %d%%", used>>20, got, want)
		}
	}
}

func TestASmallContainerGetsLessRoom(t *testing.T) {
	for limit, want := range map[string]uint64{"max\n": leastRoom, "268435456\n": 32 << 20, "9223372036854771712\n": leastRoom} {
		if got := least(fstest.MapFS{"sys/fs/cgroup/memory.max": {Data: []byte(limit)}}); got != want {
			t.Errorf("a limit of %q gives %d, want %d", limit, got, want)
		}
	}
}

func TestThePaceFollowsTheHeapUnlessTheUserSetsIt(t *testing.T) {
	pace := func() uint64 {
		sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	await := func(what string, holds func() bool) {
		for deadline := time.Now().Add(time.Minute); !holds(); runtime.GC() {
			if time.Now().After(deadline) {
				t.Fatalf("%s, the pace is %d%%", what, pace())
			}
		}
	}
	before := pace()
	t.Setenv("GOGC", "100")
	if Pace(); pace() != before {
		t.Fatalf("GOGC is set, and the pace went from %d%% to %d%%", before, pace())
	}
	t.Setenv("GOGC", "")
	Pace()
	await("with a small heap", func() bool { return pace() > 800 })
	held := make([]byte, 128<<20)
	await("with 128 MiB in use", func() bool { return pace() < 240 })
	runtime.KeepAlive(held)
	await("once that is free", func() bool { return pace() > 800 })
}
