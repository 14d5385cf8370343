package remote

import (
	"bytes"
	"io"
	"sync"
)

// A payload is a request's body, which a transport may have to send more than once.
type payload interface {
	size() int64
	open() io.Reader
}

type whole []byte

func (w whole) size() int64     { return int64(len(w)) }
func (w whole) open() io.Reader { return bytes.NewReader(w) }

// fleeting is a payload that lets go of its bytes once they are read, and encodes them again if it must.
type fleeting struct {
	length int
	encode func() []byte

	mu    sync.Mutex
	first []byte
}

func (f *fleeting) size() int64 { return int64(f.length) }

func (f *fleeting) open() io.Reader {
	f.mu.Lock()
	defer f.mu.Unlock()
	data := f.first
	if f.first = nil; data == nil {
		data = f.encode()
	}
	return &draining{data}
}

type draining struct{ unread []byte }

func (d *draining) Read(p []byte) (int, error) {
	n := copy(p, d.unread)
	if d.unread = d.unread[n:]; len(d.unread) > 0 {
		return n, nil
	}
	d.unread = nil
	return n, io.EOF
}
