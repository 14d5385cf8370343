package grader

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollmill/rollmill/internal/config"
	"github.com/rollmill/rollmill/internal/input"
	"github.com/rollmill/rollmill/pkg/messages"
)

func TestSeveralGradersScoreOnlyThePolicysEndings(t *testing.T) {
	r := newRig(t, `graders = [{name = "right", extract = "boxed"}, {name = "brief", kind = "regex", pattern = '^.{1,9}$', weight = 0.1}]`)
	r.play("7", func(e *messages.Episode) { e.Cause = messages.CauseSampler })
	r.play("7", func(e *messages.Episode) { e.Reward = new(0.0) })
	r.play(`\boxed{7}`)
	r.play(`It is \boxed{8}`, r.inBulk, func(e *messages.Episode) { e.Cause = messages.CauseTimeLimit })
	r.play("7", func(e *messages.Episode) { e.Task.Row = "{}" })
	r.play("7", r.inBulk, func(e *messages.Episode) { e.TranscriptRef.Seqs = []uint64{99} })
	r.serve(Options{Slots: 1})
	r.expect(4, map[string]string{
		"e2/right": "right:1", "e2/brief": "brief:1", "e3/right": "right:0", "e3/brief": "brief:0",
		"e4/right": `error: tasks.jsonl:3: no "answer"`, "e4/brief": "brief:1",
		"e5/right": "error: no longer in the log", "e5/brief": "error: no longer in the log",
	})
}

func TestAWorkerRunsOnlyItsPools(t *testing.T) {
	r := newRig(t, `graders = [{name = "near"}, {name = "far", pool = "gpu"}]`)
	r.play("7")
	r.serve(Options{Pools: []string{"default"}})
	r.expect(1, map[string]string{"e0/near": "near:1"})
	r.serve(Options{Pools: []string{"gpu"}})
	r.expect(2, map[string]string{"e0/near": "near:1", "e0/far": "far:1"})
}

func TestAWorkerDeclinesARunWhoseProgramItLacks(t *testing.T) {
	r := newRig(t, `graders = [{kind = "command", command = ["./absent.sh"]}]`)
	err := Run(t.Context(), Options{Bus: r.broker.Connect(), Run: "r"})
	if err == nil || !strings.Contains(err.Error(), "absent.sh") {
		t.Fatalf("got %v", err)
	}
}

func TestACommandsScoreNoScoreAndErrorStayApart(t *testing.T) {
	t.Setenv("GRADER_TOKEN", "hunter2hunter2")
	t.Setenv("OTHER_TOKEN", "undeclared")
	// The script runs the completion, so that each episode chooses the outcome.
	r := newRig(t, `bundle.secrets = ["GRADER_TOKEN"]
graders = [{name = "g", kind = "command", command = ["sh", "-c", '''eval "$(sed 's/.*"completion":"\(.*\)","result".*/\1/; s/\\"/"/g')"''']}]`)
	want := map[string]string{}
	for script, result := range map[string]string{
		"echo 0":                                            "g:0",
		"echo loading; echo 0.5":                            "g:0.5",
		`echo '{"rewards":{"a":1,"b":2}}'`:                  "a:1 b:2",
		"test -f rewards.py && echo 1":                      "g:1",
		"echo ${OTHER_TOKEN:-1}":                            "g:1",
		`echo loading; echo {; echo ' "reward": 2'; echo }`: "g:2",
		"echo null":                                         "no score",
		"echo NaN":                                          "error: is not a score",
		`echo '{"rewards":{"a":"0.5"}}'`:                    `error: reward "a" is "0.5"`,
		"true":                                              "error: printed nothing",
		"echo 1; echo $GRADER_TOKEN >&2; exit 3":            "error: exit status 3\n$GRADER_TOKEN",
		"yes":                                               "error: printed too much",
	} {
		want[string(r.play(script).Episode)+"/g"] = result
	}
	r.serve(Options{})
	r.expect(len(want), want)
}

func TestAPythonFunctionsScoreNoScoreAndErrorStayApart(t *testing.T) {
	r := newRig(t, `graders = [{name = "g", kind = "python", function = "rewards:literal"}]`)
	want := map[string]string{}
	for expression, result := range map[string]string{
		`{"reward": 2, "metrics": {"m": 1}}`: "g:2",
		"True":                               "g:1", `{"a": 0.5}`: "a:0.5", "None": "no score", "nan": "error: the score is nan",
		`"0.5"`: "error: the score is '0.5'", "1 / 0": `error: rewards.py", line 7, in literal`, "exit(1)": "error: SystemExit",
	} {
		want[string(r.play(expression).Episode)+"/g"] = result
	}
	r.serve(Options{})
	r.expect(len(want), want)
}

func TestAHungGraderIsKilledWithItsChildrenAndFreesItsSlot(t *testing.T) {
	for name, c := range map[string]struct{ grader, want string }{
		"command": {`kind = "command", command = ["sh", "-c", "(exec 3>alive; exec sleep 600) & wait"]`, "error: timed out after 2s"},
		"python":  {`kind = "python", function = "rewards:hang", on_timeout = -1`, "g:-1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, `graders = [{name = "g", timeout_seconds = 2, `+c.grader+`}]`)
			// The grandchild holds the pipe's other end, which closes only when it dies.
			alive := filepath.Join(r.dir, "alive")
			r.must(syscall.Mkfifo(alive, 0o600))
			died := make(chan error, 1)
			go func() {
				pipe, err := os.Open(alive)
				if err == nil {
					_, err = io.ReadAll(pipe)
					pipe.Close()
				}
				died <- err
			}()
			r.play("")
			r.play("")
			r.serve(Options{Slots: 1})
			r.expect(2, map[string]string{"e0/g": c.want, "e1/g": c.want})
			select {
			case err := <-died:
				r.must(err)
			case <-time.After(time.Minute):
				t.Fatal("the grader's child outlived it")
			}
		})
	}
}

func TestAWorkerThatStopsRecordsNoErrorAndAnotherGrades(t *testing.T) {
	r := newRig(t, `broker.ack_wait_seconds = 2
graders = [{name = "g", kind = "command", command = ["sh", "-c", "test -f again || { touch again; echo >started; sleep 600; }; echo 1"]}]`)
	r.must(syscall.Mkfifo(filepath.Join(r.dir, "started"), 0o600))
	r.play("")
	stop := r.serve(Options{})
	_, err := os.ReadFile(filepath.Join(r.dir, "started"))
	r.must(err)
	stop()
	r.serve(Options{})
	r.expect(1, map[string]string{"e0/g": "g:1"})
}

func TestPythonFunctionsGetWhatTheirSignaturesName(t *testing.T) {
	r := newRig(t, `graders = [
  {name = "named", kind = "python", function = "rewards:by_name", options = {bonus = 2}},
  {name = "text", kind = "python", function = "rewards:trl_text"},
]`)
	sampled := func(e *messages.Episode) {
		var err error
		e.Tokens, err = r.log.PutValue(t.Context(), messages.Tokens{Sequences: []messages.Sequence{
			{IDs: messages.IDs{100, 20, 3}, Generations: []messages.Generation{{Start: 1, Logprobs: messages.Floats{0, 0}}}},
		}})
		r.must(err)
	}
	r.play("7", sampled)
	r.play("8", sampled)
	r.serve(Options{})
	r.expect(2, map[string]string{"e0/named": "bonus:2 same:1", "e0/text": "text:23", "e1/named": "bonus:2 same:0", "e1/text": "no score"})
}

func TestGroupGradersScoreEachMember(t *testing.T) {
	r := newRig(t, `graders = [
  {name = "longest", kind = "python", function = "rewards:longest", scope = "group"},
  {name = "trl", kind = "python", function = "rewards:trl_chat", scope = "group"},
  {name = "list", kind = "command", command = ["sh", "-c", "grep -q episodes && echo '[null, 2]'"], scope = "group"},
  {name = "short", kind = "command", command = ["echo", "[1]"], scope = "group"},
]`)
	chat := func(e *messages.Episode) { e.Task.Row = `{"messages": [{"role": "user", "content": "Say it."}]}` }
	members := []messages.GroupMember{r.play("abc", chat), r.play("a", chat, r.inBulk)}
	r.must(r.log.Append(t.Context(), &messages.Group{Lane: messages.TrainLane, Environment: "default", Members: members}))
	r.serve(Options{})
	r.expect(1, map[string]string{
		"e0/longest": "longest:1", "e1/longest": "longest:0", "e0/trl": "trl:3", "e1/trl": "trl:1", "e0/list": "no score", "e1/list": "list:2",
		"e0/short": "error: 1 scores came for 2 episodes", "e1/short": "error: 1 scores came for 2 episodes",
	})
}

func TestAnEpisodeThatCrashesASharedHostCostsOnlyItsOwnGrade(t *testing.T) {
	r := newRig(t, `graders = [{name = "g", kind = "python", function = "rewards:crash_on_request", hosts = 1}]`)
	for _, completion := range []string{"a", "b", "crash", "c"} {
		r.play(completion)
	}
	r.serve(Options{})
	r.expect(4, map[string]string{"e0/g": "g:1", "e1/g": "g:1", "e2/g": "error: exit status 7", "e3/g": "g:1"})
}

func TestCheckNamesTheGradersLine(t *testing.T) {
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	load := func(grader string) *config.Config {
		dir := t.TempDir()
		text := fmt.Sprintf("%s[[graders]]\n[[graders]]\nname = \"g\"\n%s\n", preamble, grader)
		if err := os.WriteFile(filepath.Join(dir, "train.toml"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		c, err := config.Load(filepath.Join(dir, "train.toml"))
		if err != nil {
			t.Fatal(err)
		}
		return c
	}
	for grader, want := range map[string]string{
		`extract = "boxd"`:                                                      `use "boxed"`,
		"kind = 'command'\ncommand = ['./absent']":                              "./absent",
		"kind = 'python'\nfunction = 'absent:score'":                            "No module named 'absent'",
		"kind = 'http'\nurl = 'http://127.0.0.1:1'\napi_key_env = 'ABSENT_KEY'": "ABSENT_KEY is not set",
	} {
		err := Check(t.Context(), load(grader), slog.Default())
		if !input.Is(err) || !strings.Contains(err.Error(), "train.toml:6:") || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", grader, err, want)
		}
	}
	c := load(`kind = "numeric"`)
	check, err := RowChecker(c, c.AllEnvs()[0])
	if err != nil || check(`{"answer": "7"}`) != nil || check(`{"answer": "seven"}`) == nil {
		t.Errorf("the rows were misjudged: %v", err)
	}
}

func TestLargeEpisodesAreGradedOneAtATimeWhileSmallOnesShareTheSlots(t *testing.T) {
	const episodes = 4
	// Each call adds a file while it runs, and scores the number of files. A small one waits until all are there.
	r := newRig(t, `graders = [{name = "g", kind = "command", command = ["sh", "-c", '''
size=$(wc -c); mine=$(mktemp running/XXXXXX)
if [ $size -lt 9999 ]; then until [ $(ls running | wc -l) -eq 4 ]; do sleep 0.05; done; echo 4; exit; fi
sleep 0.2; ls running | wc -l; rm $mine''']}]`)
	r.must(os.Mkdir(filepath.Join(r.dir, "running"), 0o700))
	want := map[string]string{}
	for range episodes {
		want[string(r.play(strings.Repeat("x", 40<<10), r.inBulk).Episode)+"/g"] = "g:1"
	}
	r.serve(Options{Slots: episodes, Bytes: 100 << 10})
	r.expect(len(want), want)
	for range episodes {
		want[string(r.play("x", r.inBulk).Episode)+"/g"] = "g:4"
	}
	r.expect(len(want), want)
}
