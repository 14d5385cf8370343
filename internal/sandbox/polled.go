package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/rollmill/rollmill/internal/bus"
)

const (
	// outputChunk and inputChunk are what one call carries.
	outputChunk = 512 << 10
	inputChunk  = 4 << 20
	// pollTries bounds the failures in a row of a poll. A sweep kills the one in flight.
	pollTries = 6
)

var (
	// errUnreadable is a sandbox that the provider reaches, and that can no longer run the scripts here.
	errUnreadable = errors.New("a command's state cannot be read")
	// errExited is how shell may report a script that failed.
	errExited = errors.New("exit status")
)

// polled is an Instance on an API that can only run a short command and write a file. A script runs detached, with
// its streams in files, so that no call lasts as long as a command or carries unbounded output.
type polled struct {
	// shell runs a script as root and returns what it printed.
	shell func(ctx context.Context, script string) (string, error)
	put   func(ctx context.Context, path string, content []byte) error

	mu sync.Mutex
	// spent are the files of finished commands, which the next one removes.
	spent []string
}

// startScript gets the stem of the files as $d. The inner setsid gives the script a group that can be killed while
// the outer shell lives to record the exit. Only its first run starts anything, so a call whose fate is unknown can be
// repeated.
const startScript = `for tool in setsid base64; do command -v $tool >/dev/null || { echo "the image lacks $tool"; exit 1; }; done
if (set -C; : >$d.once) 2>/dev/null; then
: >$d.in.0; cat $d.in.* >$d.in && rm -f $d.in.* && printf %%s %s >$d.sh || rm -f $d.sh; : >$d.out; : >$d.err
setsid sh -c 'setsid sh -c "$1" "$0.sh" <$0.in >>$0.out 2>>$0.err; echo $? >$0.code' $d %s </dev/null >/dev/null 2>&1 &
fi
`

// pollScript waits up to two seconds for the exit or for a chunk of output. It reads the exit code first, so no
// output comes after one. A command can print far faster than polls read, and on a full disk not even a kill can
// start, so one that has passed its limit is stopped and the excess is cut off.
const pollScript = `[ -e $d.out ] && [ -e $d.sh ] || { echo "the command's files are gone, or /tmp is full"; exit 1; }
i=0; while [ ! -s $d.code ] && [ $i -lt %[4]d ] && [ $(wc -c <$d.out) -lt $((%[1]d + %[3]d)) ] && [ $(wc -c <$d.err) -lt $((%[2]d + %[3]d)) ]; do
	sleep 0.05; i=$((i + 1))
done
for f in $d.out $d.err; do
	[ %[5]d -gt 0 ] && [ $(wc -c <$f) -gt %[5]d ] || continue
	while read -r mark group; do [ "$mark " != "` + startMark + `" ] || { kill -STOP -$group; break; }; done <$d.err
	dd if=/dev/null of=$f bs=1 seek=%[5]d
done 2>/dev/null
chunk() { tail -c +$(($2 + 1)) $1 | head -c %[3]d | base64; }
echo "<$(cat $d.code 2>/dev/null)|"; chunk $d.out %[1]d; echo "|"; chunk $d.err %[2]d; echo ">"`

var pollReply = regexp.MustCompile(`<(\d*)\|([\w+/=\s]*)\|([\w+/=\s]*)>`)

func (p *polled) Run(ctx context.Context, process Process) (int, error) {
	if process.Live {
		return 0, fmt.Errorf("a live stream is %w", ErrUnsupported)
	}
	stem := "/tmp/.rollmill-" + rand.Text()[:12]
	p.mu.Lock()
	spent := p.spent
	p.spent = nil
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.spent = append(p.spent, stem+".*")
	}()
	if err := p.sendInput(ctx, stem, process.Stdin); err != nil {
		return 0, err
	}
	start := "rm -f " + strings.Join(spent, " ") + "\n" + fmt.Sprintf(startScript, Quote(process.Script), Quote(asUser(process.User)))
	streams := []io.Writer{process.Stdout, process.Stderr}
	var read [2]int
	// The first poll is short, because a command cannot be killed before it has named its group.
	for failures, patience, answered := 0, 4, true; ; {
		call, cancel := context.WithTimeout(ctx, controlTimeout)
		text, err := p.shell(call, "d="+stem+"\n"+start+fmt.Sprintf(pollScript, read[0], read[1], outputChunk, patience, process.Limit))
		cancel()
		reply := pollReply.FindStringSubmatch(text)
		if reply == nil {
			answered = answered && (err == nil || errors.Is(err, errExited))
			if failures++; failures == pollTries && answered {
				return 0, fmt.Errorf("%w: %.300q", errUnreadable, text)
			} else if failures == pollTries || hasStatus(err, 404) {
				return 0, fmt.Errorf("ask for a command's state: %w", cmp.Or(err, fmt.Errorf("the answer was %.300q", text)))
			}
			if err := bus.Sleep(ctx, 100*time.Millisecond<<failures); err != nil {
				return 0, err
			}
			continue
		}
		failures, patience, answered, start = 0, 40, true, ""
		more := false
		for i, to := range streams {
			chunk, err := base64.StdEncoding.DecodeString(strings.Join(strings.Fields(reply[2+i]), ""))
			if err != nil {
				return 0, err
			}
			_, _ = to.Write(chunk)
			read[i], more = read[i]+len(chunk), more || len(chunk) == outputChunk
		}
		if reply[1] != "" && !more {
			return strconv.Atoi(reply[1])
		}
	}
}

func (p *polled) sendInput(ctx context.Context, stem string, stdin io.Reader) error {
	for part := 0; stdin != nil; part++ {
		chunk, err := io.ReadAll(io.LimitReader(stdin, inputChunk))
		if err != nil || len(chunk) == 0 {
			return err
		}
		path := fmt.Sprintf("%s.in.%06d", stem, part)
		if err := p.put(ctx, path, chunk); err != nil {
			if p.lacksRoom(ctx, path, len(chunk)) {
				return fmt.Errorf("%w: /tmp has no room for its input", errUnreadable)
			}
			return err
		}
	}
	return nil
}

// lacksRoom tells a full disk from a failure of the provider, which its API reports alike.
func (p *polled) lacksRoom(ctx context.Context, path string, size int) bool {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	text, err := p.shell(ctx, fmt.Sprintf("head -c %d /dev/zero >%s || echo no-room; rm -f %[2]s", size, path))
	return err == nil && strings.Contains(text, "no-room")
}

// asUser is a script that runs the file $0 as a user.
func asUser(user string) string {
	user, _, _ = strings.Cut(user, ":")
	if user == "" || user == Root || user == "root" {
		return `. "$0"`
	}
	return `u=` + Quote(user) + `; while IFS=: read -r name _ id _; do [ "$id" = "$u" ] && u=$name; done </etc/passwd
chmod a+r "$0"; exec su -s /bin/sh -c ". $0" "$u"`
}

// oneLine spells a script so that it means the same to whichever shell or parser a provider hands it to.
func oneLine(script string) string {
	return `sh -c "echo ` + base64.StdEncoding.EncodeToString([]byte(script)) + ` | base64 -d | sh"`
}
