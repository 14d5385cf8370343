package monitor

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"

	"github.com/rollmill/rollmill/internal/bus"
	"github.com/rollmill/rollmill/internal/rundir"
	"github.com/rollmill/rollmill/internal/runstate"
	"github.com/rollmill/rollmill/internal/spool"
	"github.com/rollmill/rollmill/pkg/messages"
)

// cacheBytes bounds the episodes that are held until their groups close. Any others go in the spool.
const cacheBytes = 16 << 20

// episodeCache holds whole episode facts, which the fold keeps only without their text.
type episodeCache struct {
	bySeq map[uint64]cachedEpisode
	bytes int
	spool *spool.Spool[uint64]
	// meanBytes is about how much of the broker's disk a recent episode took, and meanFactBytes how much its fact did.
	meanBytes, meanFactBytes float64
}

// episodeSubject says whose facts a spooled record holds, which is all that decoding needs.
var episodeSubject = messages.Subject("run", &messages.Episode{})

type cachedEpisode struct {
	*messages.Episode
	bytes int
}

func newEpisodeCache() episodeCache {
	return episodeCache{bySeq: map[uint64]cachedEpisode{}, spool: spool.New[uint64](0)}
}

func (c *episodeCache) has(seq uint64) bool {
	_, held := c.bySeq[seq]
	return held || c.spool.Has(seq)
}

func (c *episodeCache) offer(state *runstate.State, record bus.Record, e *messages.Episode) {
	g := state.Groups[e.Attempt.Group]
	if g == nil || e.Attempt.Member < 0 || e.Attempt.Member >= len(g.Seats) || g.Seats[e.Attempt.Member].EpisodeSeq != record.Seq {
		return
	}
	size := len(record.Data)
	for _, ref := range []*messages.Ref{e.Tokens, e.TranscriptRef} {
		if ref != nil {
			size += ref.Bytes
		}
	}
	c.meanBytes, c.meanFactBytes = drift(c.meanBytes, size), drift(c.meanFactBytes, len(record.Data))
	if c.has(record.Seq) {
		return
	} else if c.bytes+len(record.Data) > cacheBytes {
		c.spool.Put(record.Seq, record.Data) // What it declines is read from the log again.
		return
	}
	c.bySeq[record.Seq] = cachedEpisode{e, len(record.Data)}
	c.bytes += len(record.Data)
}

func drift(mean float64, value int) float64 {
	return 0.99*cmp.Or(mean, float64(value)) + 0.01*float64(value)
}

func (c *episodeCache) take(ctx context.Context, read func(context.Context, uint64) (bus.Record, error), m *runstate.Member) (*messages.Episode, error) {
	held, ok := c.bySeq[m.EpisodeSeq]
	delete(c.bySeq, m.EpisodeSeq)
	if c.bytes -= held.bytes; ok && held.ID == m.Episode.ID {
		return held.Episode, nil
	}
	record := bus.Record{Subject: episodeSubject, Data: c.spool.Take(m.EpisodeSeq)}
	if record.Data == nil {
		var err error
		if record, err = read(ctx, m.EpisodeSeq); err != nil {
			return nil, err
		}
	}
	facts, _ := record.Facts() // a record that the fold took decodes
	for _, fact := range facts {
		if e, ok := fact.(*messages.Episode); ok && e.ID == m.Episode.ID {
			return e, nil
		}
	}
	return nil, bus.ErrNotFound
}

// archive writes a closed group's rows.
func (r *recorder) archive(ctx context.Context, g *runstate.Group) error {
	for _, m := range g.Seats {
		e := r.summarise(m)
		if m.Episode != nil {
			if err := r.transcribe(ctx, m, e); err != nil {
				return err
			}
		}
		e.Describe()
		if r.run.Config.Output.Trace == "off" {
			e.Transcript = rundir.Transcript{Notes: e.Notes}
			e.Prompt, e.Reply, e.Images = "", "", 0
		}
		if err := r.keepImages(ctx, e); err != nil {
			return err
		}
		if r.writer.Episode(e); g.Training() {
			r.writer.Rollout(&e.Rollout)
		}
	}
	return nil
}

func (r *recorder) summarise(m *runstate.Member) *rundir.Episode {
	g, verdict := m.Group(), m.Verdict
	e := &rundir.Episode{Summary: rundir.Summary{Lane: g.Lane, At: g.Policy.Version, Worker: m.Worker}}
	e.Rollout = rundir.Rollout{
		Task: g.Task, Group: int64(g.Group), Member: m.Attempt.Member, Status: string(verdict.Outcome), Reward: finite(verdict.Reward),
	}
	if r.severalEnvironments(g) {
		e.Environment = g.Environment
	}
	switch {
	case verdict.Outcome == messages.Trained:
		e.Step, e.Advantage = g.Step, finite(verdict.Advantage)
	case verdict.Outcome == messages.Usable:
		e.Status = rundir.Scored
	case verdict.Outcome == messages.Outcome(messages.CauseTruncated) && !g.Training():
		// Running out of tokens is the policy's own failure, so leaving it out would flatter the score.
		e.Reward = new(0.0)
	}
	if g.Training() {
		e.At = r.tally.Steps
	}
	if m.Seconds > 0 {
		e.Seconds = new(m.Seconds)
	}
	if played := m.Episode; played != nil {
		e.Cause, e.Turns, e.PromptTokens, e.Own, e.Fixed = string(played.Cause), played.Generations, played.PromptTokens, played.Own, played.Reward != nil
		e.SampledTokens, e.Seconds = &played.SampledTokens, finite(&played.Seconds)
		if played.Generations > 0 || played.SampledTokens > 0 {
			e.VersionMin, e.VersionMax = &played.VersionMin, &played.VersionMax
		}
		if played.Detail != "" {
			e.Notes = append(e.Notes, rundir.Note{From: e.Cause, Text: played.Detail, Error: !played.Cause.Graded() || played.Cause == messages.CauseAgentCrashed})
		}
		if own := played.Own; own != nil && own.Failure() != "" {
			e.Own = &messages.Score{Error: own.Failure()}
		}
	}
	e.Rewards, e.Metrics = namedScores(m)
	for from, score := range scores(m) {
		if failure := score.Failure(); failure != "" {
			e.Notes = append(e.Notes, rundir.Note{From: from, Text: failure, Error: true})
		}
		if score.Note != "" {
			e.Notes = append(e.Notes, rundir.Note{From: from, Text: score.Note})
		}
	}
	if detail := cmp.Or(verdict.Detail, m.Detail); detail != "" && !slices.ContainsFunc(e.Notes, func(n rundir.Note) bool { return n.Error }) {
		e.Notes = append(e.Notes, rundir.Note{From: e.Status, Text: detail, Error: m.Lost != "" && m.Lost != messages.RunEnded && m.Lost != messages.Cut})
	}
	return e
}

// finite drops what JSON cannot hold.
func finite(value *float64) *float64 {
	if value == nil || math.IsNaN(*value) || math.IsInf(*value, 0) {
		return nil
	}
	return value
}

// scores yields the environment's own score and each grader's, with who gave it.
func scores(m *runstate.Member) func(yield func(string, *messages.Score) bool) {
	return func(yield func(string, *messages.Score) bool) {
		if m.Episode != nil && m.Episode.Own != nil && !yield("environment", m.Episode.Own) {
			return
		}
		// Grades arrive in any order, and names must not depend on it.
		for _, compare := range []bool{false, true} {
			for grader := range m.Graders(compare) {
				if score := m.Grade(grader.Name); score != nil && !yield(grader.Name, score) {
					return
				}
			}
		}
	}
}

// namedScores returns a member's rewards, before weights, and its metrics. A name that is taken gets its giver's in front.
func namedScores(m *runstate.Member) (rewards, metrics map[string]float64) {
	merge := func(into *map[string]float64, from string, values map[string]float64) {
		for name, value := range values {
			if *into == nil {
				*into = make(map[string]float64, len(values))
			}
			if _, taken := (*into)[name]; taken {
				name = from + "." + name
			}
			(*into)[name] = value
		}
	}
	for from, score := range scores(m) {
		if score.Failure() == "" {
			merge(&rewards, from, score.Rewards)
			merge(&metrics, from, score.Metrics)
		}
	}
	return rewards, metrics
}

// transcribe adds the text and, if asked, the tokens. What a power cut or a bad worker lost becomes a note.
func (r *recorder) transcribe(ctx context.Context, m *runstate.Member, e *rundir.Episode) error {
	trace := r.run.Config.Output.Trace
	played, err := r.held.take(ctx, r.logRecord, m)
	if err == nil {
		if e.Row = []byte(played.Task.Row); played.Transcript != nil {
			e.Transcript.Transcript = *played.Transcript
		} else if played.TranscriptRef != nil && trace != "off" {
			err = r.bulk(ctx, *played.TranscriptRef, &e.Transcript.Transcript)
		}
	}
	if err == nil && trace == "full" && played.Tokens != nil {
		var tokens messages.Tokens
		err = r.bulk(ctx, *played.Tokens, &tokens)
		e.Sequences = sequences(tokens)
	}
	if errors.Is(err, bus.ErrNotFound) {
		e.Notes = append(e.Notes, rundir.Note{From: "monitor", Text: "a part of this episode could not be read from the log", Error: true})
		return nil
	}
	return err
}

func sequences(tokens messages.Tokens) []rundir.Sequence {
	var out []rundir.Sequence
	for _, s := range tokens.Sequences {
		sequence := rundir.Sequence{IDs: s.IDs}
		for _, g := range s.Generations {
			if slices.ContainsFunc(g.Logprobs, func(p float32) bool { return finite(new(float64(p))) == nil }) {
				return nil
			}
			sequence.Generations = append(sequence.Generations,
				rundir.Generation{Start: g.Start, Logprobs: g.Logprobs, Version: g.Version, Role: g.Role, Trainable: g.Trainable})
		}
		out = append(out, sequence)
	}
	return out
}

func (r *recorder) keepImages(ctx context.Context, e *rundir.Episode) error {
	for digest := range e.ImageDigests {
		err := r.dir.KeepImage(digest, func() ([]byte, error) { return r.run.Log.Bus().Object(ctx, digest) })
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
	}
	return nil
}
