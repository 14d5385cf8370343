package remote

import (
	"encoding/json"
	"io"

	"github.com/rollmill/rollmill/internal/backend"
)

// stepBody is a step's JSON. It is encoded a sequence at a time while it is sent, so a batch is never in memory twice.
// encoding/json would also check each byte again, which costs an eighth of the whole pipeline's CPU.
type stepBody struct {
	head      []byte
	sequences []backend.Sequence
}

const stepTail = "]}"

func newStepBody(r backend.StepRequest) (stepBody, error) {
	head, err := json.Marshal(struct {
		backend.StepRequest
		Sequences *int `json:"sequences,omitempty"`
	}{StepRequest: r})
	if err != nil {
		return stepBody{}, err
	}
	return stepBody{head: append(head[:len(head)-1], `,"sequences":[`...), sequences: r.Sequences}, nil
}

func (b stepBody) size() int64 {
	size := int64(len(b.head) + max(0, len(b.sequences)-1) + len(stepTail))
	for _, s := range b.sequences {
		size += int64(s.JSONSize())
	}
	return size
}

func (b stepBody) open() io.Reader { return &stepReader{stepBody: b, unread: b.head} }

type stepReader struct {
	stepBody
	next           int
	buffer, unread []byte
}

func (r *stepReader) Read(p []byte) (n int, _ error) {
	for n < len(p) {
		switch {
		case len(r.unread) > 0:
			copied := copy(p[n:], r.unread)
			n, r.unread = n+copied, r.unread[copied:]
			continue
		case r.next > len(r.sequences):
			return n, io.EOF
		case r.next == len(r.sequences):
			r.unread = []byte(stepTail)
		default:
			if r.buffer = r.buffer[:0]; r.next > 0 {
				r.buffer = append(r.buffer, ',')
			}
			r.buffer = r.sequences[r.next].AppendJSON(r.buffer)
			r.unread = r.buffer
		}
		r.next++
	}
	return n, nil
}
