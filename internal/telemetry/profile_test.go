package telemetry

import (
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestProfilesAreWrittenAtTheEndAndOnlyTheLatestKept(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	stop, err := Profile(dir)
	if err == nil {
		err = stop()
	}
	if err != nil {
		t.Fatal(err)
	}
	for kind, holds := range map[string]string{"cpu": "nanoseconds", "heap": "inuse_space"} {
		paths, _ := filepath.Glob(filepath.Join(dir, kind+"-*.pprof"))
		if len(paths) == 0 {
			t.Fatalf("no %s profile", kind)
		}
		data, _ := os.ReadFile(paths[0])
		profile, err := gzip.NewReader(strings.NewReader(string(data)))
		if err != nil {
			t.Fatal(err)
		}
		if data, _ = io.ReadAll(profile); !strings.Contains(string(data), holds) {
			t.Errorf("%s does not count %s", paths[0], holds)
		}
	}
	for n := range keptProfiles + 5 {
		if err := keep(dir, "many", n, nil); err != nil {
			t.Fatal(err)
		}
	}
	if paths, _ := filepath.Glob(filepath.Join(dir, "many-*")); len(paths) != keptProfiles || !strings.HasSuffix(paths[0], "-00005.pprof") {
		t.Errorf("%d profiles are left, from %s", len(paths), paths[0])
	}
}
