package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/nats-io/nats.go"

	"github.com/rollmill/rollmill/pkg/messages"
)

const bulkChunk = 512 << 10

func (l *Log) bulkSubject() string { return "rollmill-bulk." + l.run }

// PutBulk stores a value of any size in the bulk stream.
func (l *Log) PutBulk(ctx context.Context, data []byte) (*messages.Ref, error) {
	var chunks []*nats.Msg
	for chunk := range slices.Chunk(data, min(bulkChunk, l.MaxFactBytes())) {
		chunks = append(chunks, &nats.Msg{Subject: l.bulkSubject(), Data: chunk})
	}
	seqs, err := l.bus.publishAll(ctx, chunks)
	if err != nil {
		return nil, l.wrap("store bulk data of", err)
	}
	return &messages.Ref{Seqs: seqs, Digest: messages.DigestOf(data), Bytes: len(data)}, nil
}

// Bulk returns the value that ref points to. It returns ErrNotFound if the value was trimmed or lost in a power cut.
func (l *Log) Bulk(ctx context.Context, ref messages.Ref) ([]byte, error) {
	if data, err := l.join(ctx, ref, l.anyReplica); err == nil {
		return data, nil
	}
	data, err := l.join(ctx, ref, l.leader)
	return data, l.wrap("read bulk data of", err)
}

// PutValue stores Tokens or a Transcript in the bulk stream.
func (l *Log) PutValue(ctx context.Context, v any) (*messages.Ref, error) {
	data, err := messages.Marshal(v)
	if err != nil {
		return nil, err
	}
	return l.PutBulk(ctx, data)
}

// Value reads what PutValue stored into v.
func (l *Log) Value(ctx context.Context, ref messages.Ref, v any) error {
	data, err := l.Bulk(ctx, ref)
	if err != nil {
		return err
	}
	return messages.Unmarshal(data, v)
}

// Transcript returns an episode's transcript, wherever it is kept. An episode with none has an empty one.
func (l *Log) Transcript(ctx context.Context, e *messages.Episode) (*messages.Transcript, error) {
	if e.Transcript != nil {
		return e.Transcript, nil
	}
	t := &messages.Transcript{}
	if e.TranscriptRef == nil {
		return t, nil
	}
	return t, l.Value(ctx, *e.TranscriptRef, t)
}

func (l *Log) join(ctx context.Context, ref messages.Ref, get func(context.Context, uint64) ([]byte, error)) ([]byte, error) {
	var data []byte
	if len(ref.Seqs) > 1 {
		data = make([]byte, 0, min(max(ref.Bytes, 0), messages.MaxBytes, len(ref.Seqs)*bulkChunk))
	}
	for _, seq := range ref.Seqs {
		if seq == 0 || len(data) > messages.MaxBytes {
			return nil, ErrNotFound
		}
		chunk, err := get(ctx, seq)
		if err != nil {
			return nil, err
		}
		if len(ref.Seqs) == 1 {
			data = chunk
		} else {
			data = append(data, chunk...)
		}
	}
	if messages.DigestOf(data) != ref.Digest {
		return nil, fmt.Errorf("other data has taken its place: %w", ErrNotFound)
	}
	return data, nil
}

// anyReplica is the cheap way: the bytes come as they are, not as base64 in JSON.
func (l *Log) anyReplica(ctx context.Context, seq uint64) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, tryTimeout)
	defer cancel()
	request := append(strconv.AppendUint([]byte(`{"no_hdr":true,"seq":`), seq, 10), '}')
	reply, err := l.bus.nc.RequestWithContext(ctx, "$JS.API.DIRECT.GET."+l.bulk, request)
	if err != nil {
		return nil, err
	}
	if status := reply.Header.Get("Status"); status != "" {
		return nil, errors.New(status)
	}
	return reply.Data, nil
}

func (l *Log) leader(ctx context.Context, seq uint64) ([]byte, error) {
	stored, err := fetch(ctx, func(ctx context.Context) (*storedMessage, error) {
		return l.bus.message(ctx, l.bulk, messageQuery{Seq: seq})
	})
	if err != nil {
		return nil, err
	}
	return stored.Data, nil
}
