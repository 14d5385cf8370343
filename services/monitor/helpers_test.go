package monitor

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/bus/bustest"
	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/pkg/messages"
)

const baseConfig = `
[model]
base_model = "sim"
[backend]
kind = "sim"
[runtime.files]
tasks = "tasks.jsonl"
[[graders]]
name = "correct"
[training]
group_size = 2
groups_per_step = 1
[broker]
min_free_mb = 0
`

// script plays every other service, by appending their facts to a real log.
type script struct {
	t        *testing.T
	log      *bus.Log
	dir      rundir.Dir
	groups   messages.GroupID
	version  int
	warnings chan string
	steps    chan rundir.Step
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func settings(t *testing.T, sets ...string) string {
	cfg, err := config.Parse([]byte(baseConfig), sets...)
	check(t, err)
	return string(cfg.TOML())
}

func newScript(t *testing.T, sets ...string) *script {
	log, err := bustest.New(t).CreateRun(t.Context(), &messages.Start{
		Run: "run", Recipe: messages.RecipeRL, Config: settings(t, sets...),
		Sources: []messages.Source{{Lane: "train", Environment: "default", Tasks: 1000}},
	})
	check(t, err)
	s := &script{t: t, log: log, dir: rundir.Dir(t.TempDir()), warnings: make(chan string, 100), steps: make(chan rundir.Step, 1000)}
	s.say(&messages.Ready{})
	return s
}

func (s *script) say(facts ...messages.Fact) {
	s.t.Helper()
	for _, fact := range facts {
		check(s.t, s.log.Append(s.t.Context(), fact))
	}
}

// play is what one member does.
type play struct {
	reward float64
	tokens int
	// lost, unless empty, is an error of the grader.
	lost string
	// padding lengthens the reply.
	padding int
}

// group plays and judges a training group that was opened at a version, and returns its part of a batch.
func (s *script) group(version int, outcome messages.Outcome, plays ...play) []messages.BatchEpisode {
	id := s.groups
	s.groups++
	s.say(&messages.Admit{Groups: []messages.Admission{{
		Group: id, Lane: "train", Environment: "default", Members: len(plays), Policy: messages.Policy{Version: version},
	}}})
	verdict := &messages.Verdict{Group: id, Outcome: outcome}
	var batch []messages.BatchEpisode
	for i, p := range plays {
		attempt := messages.AttemptID{Group: id, Member: i}
		episode := &messages.Episode{
			ID: messages.EpisodeID(attempt.String()), Attempt: attempt, Lane: "train", Environment: "default", Cause: messages.CauseFinished,
			Task: messages.Task{ID: fmt.Sprint("task-", id), Row: `{"id": 1234567890123456789}`}, Seconds: 1, Generations: 1,
			VersionMin: version, VersionMax: version, SampledTokens: p.tokens, TrainableTokens: p.tokens,
		}
		transcript := &messages.Transcript{Messages: []messages.Message{{Role: "assistant", Content: "reply " + attempt.String() + strings.Repeat(" ", p.padding)}}}
		if episode.Transcript = transcript; i > 0 {
			ref, err := s.log.PutValue(s.t.Context(), transcript)
			check(s.t, err)
			episode.Transcript, episode.TranscriptRef = nil, ref
		}
		score := messages.Score{Rewards: map[string]float64{"correct": p.reward}, Metrics: map[string]float64{"words": 2}}
		judged := messages.MemberVerdict{Member: i, Episode: episode.ID, Outcome: messages.Usable, Reward: &p.reward, Advantage: new(p.reward - 0.5)}
		if p.lost != "" {
			score, judged = messages.Score{Error: p.lost}, messages.MemberVerdict{Member: i, Episode: episode.ID, Outcome: messages.GraderError}
		} else {
			batch = append(batch, messages.BatchEpisode{Attempt: attempt, Episode: episode.ID})
		}
		// Workers deliver at least once.
		s.say(episode, episode, &messages.Grade{Scores: []messages.Grading{{Attempt: attempt, Episode: episode.ID, Grader: "correct", Score: score}}})
		verdict.Members = append(verdict.Members, judged)
	}
	s.say(verdict)
	return batch
}

func (s *script) train(batch []messages.BatchEpisode, metrics map[string]float64, checkpoint bool) {
	step := &messages.Step{Step: s.version, Policy: messages.Policy{Version: s.version + 1}, Metrics: metrics}
	if checkpoint {
		step.Checkpoint = &messages.Checkpoint{Version: s.version + 1, Path: s.dir.Path("checkpoints", fmt.Sprint("step-", s.version+1))}
	}
	s.say(&messages.Batch{Step: s.version, Episodes: batch}, step)
	s.version++
}

func (s *script) step(checkpoint bool) {
	s.train(s.group(s.version, messages.Usable, play{reward: 1, tokens: 3}, play{tokens: 5}), nil, checkpoint)
}

// monitor starts the service on a directory. stop ends it, and wait waits for it to end by itself.
func (s *script) monitor(dir rundir.Dir) (stop, wait func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		err := Run(ctx, Options{
			Bus: s.log.Bus(), Run: "run", Dir: dir,
			OnWarning: func(text string) { s.warnings <- text }, OnStep: func(row rundir.Step) { s.steps <- row },
		})
		if err != nil {
			s.t.Error(err)
		}
	}()
	wait = func() { receive(s.t, done) }
	stop = func() { cancel(); wait() }
	s.t.Cleanup(stop)
	return stop, wait
}

// finish ends the run and lets a monitor write it down.
func (s *script) finish() {
	s.say(&messages.End{Status: messages.StatusDone, Reason: "max_steps"})
	_, wait := s.monitor(s.dir)
	wait()
}

func (s *script) awaitStep(step int) {
	s.t.Helper()
	for int(receive(s.t, s.steps)["step"]) < step {
	}
}

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(time.Minute):
		t.Fatal("nothing came within a minute")
		panic("unreachable")
	}
}

func (s *script) until(what string, holds func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatalf("%s did not happen within a minute", what)
		}
	}
}

func read(t *testing.T, dir rundir.Dir, name string) string {
	t.Helper()
	data, err := os.ReadFile(dir.Path(name))
	check(t, err)
	return string(data)
}
