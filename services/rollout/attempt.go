package rollout

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/rollmill/rollmill/internal/worker"
	"github.com/rollmill/rollmill/pkg/messages"
	"github.com/rollmill/rollmill/services/rollout/play"
)

const (
	// shortTranscript is about the most text that travels inside an episode's fact.
	shortTranscript = 16 << 10
	// longestTranscript leaves room below messages.MaxBytes for what textBytes does not count.
	longestTranscript = 240 << 20
)

// handle plays an attempt and records it. The pool acks after it returns: a crash between the two only repeats work.
func (r *served) handle(ctx context.Context, job *worker.Job) error {
	a, ok := job.Fact.(*messages.Attempt)
	if !ok {
		return nil
	}
	id := messages.EpisodeID(strings.ToLower(rand.Text()[:16]))
	stage := r.stages[stageKey{a.Lane, a.Environment}]
	if stage == nil {
		return r.reject(ctx, a, id)
	}
	if err := r.start(ctx, a, id); err != nil {
		return err
	}
	record := stage.Play(ctx, a, id, job.Paused)
	if err := context.Cause(ctx); err != nil {
		return err
	}
	return r.record(ctx, record)
}

func (r *served) reject(ctx context.Context, a *messages.Attempt, id messages.EpisodeID) error {
	return r.Log.Append(ctx, &messages.Episode{
		ID: id, Attempt: a.ID, Lane: a.Lane, Environment: a.Environment, Task: a.Task, Index: new(a.Index), Worker: r.Worker,
		Cause: messages.CauseRejected, Detail: fmt.Sprintf("the config has no environment %q in the lane %q", a.Environment, a.Lane),
	})
}

func (r *served) start(ctx context.Context, a *messages.Attempt, id messages.EpisodeID) error {
	if err := r.sampler.awaitHealth(ctx, a.ID.Try > 0); err != nil {
		return err
	}
	return r.Log.Join(ctx, &messages.Started{Attempt: a.ID, Episode: id, Worker: r.Worker})
}

// record stores an episode. Encoding makes a copy of it, so only a budget's worth is stored at once.
func (r *served) record(ctx context.Context, record *play.Record) error {
	text := shed(record, longestTranscript)
	tokens := 4*record.Fact.PromptTokens + 8*record.Fact.SampledTokens
	return r.budget.Spend(ctx, text+tokens, func() error { return r.store(ctx, record, text) })
}

// shed leaves out the oldest side conversations until a transcript fits a limit, and returns its size. If the main one
// alone is too large nothing could grade it, and the episode ends with a cause instead of being played again for ever.
func shed(record *play.Record, limit int) int {
	t := &record.Transcript
	size := textBytes(*t)
	for ; size > limit && len(t.Others) > 0; t.Others = t.Others[1:] {
		size -= textBytes(messages.Transcript{Others: t.Others[:1]})
	}
	if size <= limit {
		return size
	}
	fact := record.Fact
	fact.Cause, fact.Reward, fact.Own, fact.GradeGroup, *t = messages.CauseRejected, nil, nil, false, messages.Transcript{}
	fact.Detail = fmt.Sprintf("the episode's conversation and result take %d MiB, and an episode may hold %d; lower sampling.max_trajectory_tokens, or return less",
		size>>20, limit>>20)
	return 0
}

func (r *served) store(ctx context.Context, record *play.Record, text int) (err error) {
	fact := record.Fact
	if fact.Cause.Graded() {
		if fact.Tokens, err = r.Log.PutValue(ctx, record.Tokens); err != nil {
			return err
		}
	} else {
		r.Logger.Debug("an episode will not be graded", "attempt", fact.Attempt, "cause", fact.Cause, "detail", fact.Detail)
	}
	if text <= min(shortTranscript, r.Log.MaxFactBytes()/2-len(fact.Task.Row)) {
		fact.Transcript = &record.Transcript
	} else if fact.TranscriptRef, err = r.Log.PutValue(ctx, record.Transcript); err != nil {
		return err
	}
	if fact.Own != nil {
		// The user's code decides this size, and a fact that the broker refuses would be played for ever.
		if data, err := messages.Encode(fact); err != nil || len(data) > r.Log.MaxFactBytes() {
			fact.Own = &messages.Score{Error: "the episode's rewards, metrics and note are too large to record; keep them under 100 KiB"}
		}
	}
	return r.Log.Append(ctx, fact)
}

// textBytes is about a transcript's encoded size.
func textBytes(t messages.Transcript) int {
	const overhead = 96
	size := len(t.Completion) + len(t.Result) + len(t.Tools)
	add := func(list []messages.Message) {
		for _, m := range list {
			size += overhead + len(m.Content) + len(m.Reasoning) + len(m.Name) + len(m.ToolCallID)
			for _, part := range m.Parts {
				size += overhead + len(part.Text)
			}
			for _, call := range m.ToolCalls {
				size += overhead + len(call.ID) + len(call.Name) + len(call.Arguments)
			}
		}
	}
	add(t.Messages)
	for _, other := range t.Others {
		add(other.Messages)
	}
	return size
}
