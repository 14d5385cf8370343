package monitor

import (
	"fmt"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/pkg/messages"
)

func TestRowsMatchARunWorkedByHand(t *testing.T) {
	s := newScript(t)
	s.group(0, messages.NoVariance, play{reward: 1, tokens: 100}, play{reward: 1, tokens: 100})
	first := s.group(0, messages.Usable, play{reward: 1, tokens: 4}, play{tokens: 8}, play{tokens: 30, lost: "exit status 3"})
	second := s.group(0, messages.Usable, play{reward: 0.5, tokens: 6}, play{tokens: 6})
	s.train(first, map[string]float64{"train/loss": 0.25}, false)
	s.train(second, nil, true)
	s.finish()

	steps, err := s.dir.Steps()
	check(t, err)
	for i, want := range []rundir.Step{{
		"step": 0, "reward/mean": 3.5 / 6, "reward/trained_mean": 0.5, "rewards/correct": 3.5 / 6, "metrics/words": 2, "train/loss": 0.25,
		"freshness/lag_mean": 0, "freshness/lag_max": 0, "length/started_mean": 254.0 / 7, "length/trained_mean": 6, "length/max": 100,
		"length/trained_over_started": 6.0 / 14, "discard/no_variance": 2, "discard/grader_error": 1, "discard/total": 3,
		"discard/wasted_tokens": 30, "episodes/trained": 2, "tokens/trained": 12, "groups/judged": 3,
	}, {
		"step": 1, "reward/mean": 3.5 / 6, "episodes/judged": 0, "reward/trained_mean": 0.25, "freshness/lag_mean": 1, "freshness/lag_max": 1, "discard/total": 0,
	}} {
		for name, value := range want {
			if got, ok := steps[i][name]; !ok || math.Abs(got-value) > 1e-12 {
				t.Errorf("step %d: %s = %v (present: %v), want %v", i, name, got, ok, value)
			}
		}
	}
	rows := strings.Split(read(t, s.dir, rundir.RolloutsFile), "\n")
	for i, want := range map[int]string{
		0: `{"task":"task-0","group":0,"member":0,"status":"no_variance","step":null,"reward":1,"advantage":null,"version_min":0,"version_max":0,"sampled_tokens":100,"seconds":1}`,
		3: `{"task":"task-1","group":1,"member":1,"status":"trained","step":0,"reward":0,"advantage":-0.5,"version_min":0,"version_max":0,"sampled_tokens":8,"seconds":1}`,
		4: `{"task":"task-1","group":1,"member":2,"status":"grader_error","step":null,"reward":null,"advantage":null,"version_min":0,"version_max":0,"sampled_tokens":30,"seconds":1}`,
		7: ``,
	} {
		if rows[i] != want {
			t.Errorf("rollout %d = %s", i, rows[i])
		}
	}
	archive, err := s.dir.Archive()
	check(t, err)
	defer archive.Close()
	e, err := archive.Episode(4)
	check(t, err)
	if e.Reply != "reply 1-2-0" || string(e.Row) != `{"id":1234567890123456789}` || e.Notes[0] != (rundir.Note{From: "correct", Text: "exit status 3", Error: true}) {
		t.Errorf("episode = %+v", e)
	}
	info, err := s.dir.Info()
	if check(t, err); info.Status != rundir.Done || info.Reason != "max_steps" || info.Checkpoints[0].Path != "checkpoints/step-2" {
		t.Errorf("run.json = %+v", info)
	}
	if runs, err := s.log.Bus().Runs(t.Context()); err != nil || len(runs) != 0 {
		t.Errorf("the run was not retired: %v, %v", runs, err)
	}
}

func TestRestartsLeaveTheFilesOfAMonitorThatNeverStopped(t *testing.T) {
	s := newScript(t)
	commit, told := s.dir.Path("episodes/commit.bin"), 0
	var older []byte
	for round := range 6 {
		stop, _ := s.monitor(s.dir)
		// This group is open across the restart, so its transcripts are read from the log again.
		late := s.group(s.version, messages.Usable, play{reward: 1, tokens: 2}, play{tokens: 2})
		s.step(false)
		for ; told < s.version; told++ {
			if row := receive(t, s.steps); int(row["step"]) != told {
				t.Fatalf("step %v was reported in place of step %d", row["step"], told)
			}
		}
		stop()
		s.train(late, nil, false)
		// A kill leaves an older commit than the files, and perhaps half a line.
		if round%2 == 0 {
			older = []byte(read(t, s.dir, "episodes/commit.bin"))
			continue
		}
		check(t, os.WriteFile(commit, older, 0o644))
		check(t, os.WriteFile(s.dir.Path(rundir.RolloutsFile), []byte(read(t, s.dir, rundir.RolloutsFile)+`{"task":"tas`), 0o644))
	}
	s.finish()

	check(t, s.log.Resume(t.Context(), ""))
	restarted := s.dir
	s.dir = rundir.Dir(t.TempDir())
	s.finish()
	for _, name := range []string{rundir.StepsFile, rundir.RolloutsFile, rundir.EpisodesFile} {
		if got, want := read(t, restarted, name), read(t, s.dir, name); got != want || strings.Count(got, "\n") < 12 {
			t.Errorf("%s after restarts:\n%s\nwithout:\n%s", name, got, want)
		}
	}
}

func TestABatchLargerThanTheMonitorsMemoryIsArchivedWhole(t *testing.T) {
	// The first member's transcript is in its fact, and the second's in the bulk stream.
	const groups, padding = 20, 1 << 20
	for _, restarted := range []bool{false, true} {
		s := newScript(t)
		var batch []messages.BatchEpisode
		for range groups {
			batch = append(batch, s.group(0, messages.Usable, play{reward: 1, tokens: 2, padding: padding}, play{tokens: 2, padding: padding})...)
		}
		if s.step(false); restarted {
			stop, _ := s.monitor(s.dir)
			s.awaitStep(0)
			stop()
		}
		s.train(batch, nil, false)
		s.finish()
		rows := strings.Split(read(t, s.dir, rundir.EpisodesFile), "\n")[2:]
		for i, e := range batch {
			if !strings.Contains(rows[i], `"reply `+e.Attempt.String()+strings.Repeat(" ", padding)+`"`) {
				t.Fatalf("restarted %v: the row of %s is %.400s", restarted, e.Attempt, rows[i])
			}
		}
	}
}

func TestTheLogOfACheckStaysWhole(t *testing.T) {
	t.Parallel()
	s := newScript(t, "broker.snapshot_seconds=0.02")
	start, err := s.log.Start(t.Context())
	check(t, err)
	start.Play = &messages.Play{MaxGroups: 1}
	_, err = s.log.Bus().CreateRun(t.Context(), start)
	check(t, err)
	s.monitor(s.dir)
	// A trim follows each snapshot from the second on, so one is over when the third appears.
	older := map[uint64]bool{}
	s.until("a third snapshot", func() bool {
		s.say(&messages.Claim{Writer: messages.ByBridge})
		snapshots, err := s.log.Snapshots(t.Context())
		if check(t, err); len(snapshots) == 2 {
			older[snapshots[1].Seq] = true
		}
		return len(older) > 1
	})
	if info, err := s.log.Info(t.Context()); err != nil || info.First != 1 {
		t.Errorf("the log starts at %d (%v)", info.First, err)
	}
}

func TestTrimmingKeepsWhatOpenGroupsAndRecoveryNeed(t *testing.T) {
	s := newScript(t, "broker.snapshot_seconds=0.02")
	stop, _ := s.monitor(s.dir)
	info := func() bus.Info {
		info, err := s.log.Info(t.Context())
		check(t, err)
		return info
	}
	// trimmedTo keeps the log moving until it has been trimmed up to a record, and fails if it goes past.
	trimmedTo := func(first uint64) {
		t.Helper()
		s.until(fmt.Sprint("a trim up to record ", first), func() bool {
			s.group(s.version, messages.NoVariance, play{tokens: 1}, play{tokens: 1})
			s.say(&messages.Claim{Writer: messages.ByBridge})
			return info().First >= first
		})
		if got := info().First; got != first {
			t.Fatalf("the log starts at %d, and record %d is still needed", got, first)
		}
	}
	s.step(true)
	sinceCheckpoint := info().Last + 1
	s.step(false)
	openGroup := info().Last + 1
	late := s.group(s.version, messages.Usable, play{reward: 1, tokens: 2}, play{tokens: 2})
	trimmedTo(sinceCheckpoint)
	s.step(true)
	trimmedTo(openGroup)
	stop()

	s.train(late, nil, true)
	s.finish()
	steps, err := s.dir.Steps()
	if check(t, err); len(steps) != 4 || !strings.Contains(read(t, s.dir, rundir.EpisodesFile), "reply 2-1-0") {
		t.Errorf("%d steps, or the open group lost its transcript", len(steps))
	}

	// A monitor on another volume can only go on from the snapshot, and says so.
	check(t, s.log.Resume(t.Context(), ""))
	s.dir = rundir.Dir(t.TempDir())
	s.step(true)
	s.finish()
	for !strings.Contains(receive(t, s.warnings), "lacks rows") {
	}
	if steps, _ = s.dir.Steps(); len(steps) == 0 || steps[len(steps)-1]["step"] != 4 {
		t.Errorf("steps after the snapshot = %v", steps)
	}
}

func TestRowsOfALostTailAreTakenBack(t *testing.T) {
	lost := newScript(t)
	for range 3 {
		lost.step(false)
	}
	lost.finish()

	// The same run, as a broker has it that lost all but its start and then went another way.
	s := newScript(t)
	s.dir = lost.dir
	s.train(s.group(0, messages.Usable, play{reward: 0.5, tokens: 1}, play{tokens: 1}), nil, false)
	s.finish()
	steps, err := s.dir.Steps()
	if check(t, err); len(steps) != 1 || steps[0]["reward/mean"] != 0.25 || strings.Count(read(t, s.dir, rundir.RolloutsFile), "\n") != 2 {
		t.Errorf("steps = %v", steps)
	}
}

func TestAFillingDiskHoldsAdmissionUntilThereIsRoom(t *testing.T) {
	s := newScript(t, "broker.min_free_mb=1000000000")
	s.monitor(s.dir)
	if hold := bustest.Await[*messages.Hold](t, s.log, 1)[0]; !strings.Contains(hold.Reason, string(s.dir)) || !strings.Contains(hold.Reason, "free") {
		t.Errorf("the hold says %q", hold.Reason)
	}
	s.step(false)
	s.awaitStep(0)
	check(t, s.log.Resume(t.Context(), settings(t)))
	// A monitor that has yet to read its own hold repeats it. Await fails the test if none is ever lifted.
	for n := 2; bustest.Await[*messages.Hold](t, s.log, n)[n-1].Reason != ""; n++ {
		t.Log("the hold was repeated")
	}
}

func TestALargeMismatchWarnsOnce(t *testing.T) {
	s := newScript(t)
	for _, mismatch := range []float64{1e-4, 0.3, 0.31} {
		s.train(s.group(s.version, messages.Usable, play{reward: 1, tokens: 3}, play{tokens: 3}), map[string]float64{"mismatch/abs_logprob_diff": mismatch}, false)
	}
	s.finish()
	if len(s.warnings) != 1 || !strings.HasPrefix(<-s.warnings, "step 1: sampler and trainer log-probabilities differ by 0.3 ") {
		t.Error("want one warning, at step 1")
	}
}

func TestAShortBatchBeforeTheLastWarns(t *testing.T) {
	s := newScript(t, "training.groups_per_step=2")
	s.step(false)
	s.finish()
	if warning := receive(t, s.warnings); !strings.Contains(warning, "step 0 trained 1 of 2 groups") {
		t.Errorf("got %q", warning)
	}
}

func TestDroppingLongEpisodesShowsInTheLengthRatio(t *testing.T) {
	s := newScript(t)
	for range biasSteps + 1 {
		s.group(s.version, messages.Stale, play{reward: 1, tokens: 12}, play{tokens: 12})
		s.step(false)
	}
	s.finish()
	if warning := receive(t, s.warnings); !strings.Contains(warning, "50% as long as started") {
		t.Errorf("warning = %q", warning)
	}
}

func TestAFailingMirrorStopsNothing(t *testing.T) {
	s := newScript(t, "output.tensorboard=true")
	check(t, os.WriteFile(s.dir.Path("tensorboard"), nil, 0o644))
	s.step(false)
	s.finish()
	if info, _ := s.dir.Info(); info.Status != rundir.Done || !strings.Contains(receive(t, s.warnings), "tensorboard mirror has stopped") {
		t.Errorf("run.json = %+v", info)
	}
}

func TestTraceOffKeepsNoText(t *testing.T) {
	s := newScript(t, "output.trace=off")
	s.step(false)
	s.finish()
	if episodes := read(t, s.dir, rundir.EpisodesFile); strings.Contains(episodes, "reply 0") || strings.Contains(episodes, "12345") || !strings.Contains(episodes, "task-0") {
		t.Errorf("episodes = %s", episodes)
	}
}
