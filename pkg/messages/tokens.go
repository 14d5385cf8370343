package messages

import (
	"fmt"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/rollmill/rollmill/internal/packed"
)

// Tokens is everything that an episode sampled, in the contexts that it was sampled in.
type Tokens struct {
	Sequences []Sequence `msgpack:"sequences"`
}

// Sequence is a run of generations, each of which extended the ids of the one before.
type Sequence struct {
	IDs         IDs          `msgpack:"ids"`
	Generations []Generation `msgpack:"generations"`
	// Images are the pictures whose tokens are among the ids, in order.
	Images []Digest `msgpack:"images,omitempty"`
}

// Generation is one model call. Its prompt is the sequence's ids before Start, and its sampled ids
// follow, one for each log-probability.
type Generation struct {
	Start     int    `msgpack:"start"`
	Logprobs  Floats `msgpack:"logprobs"`
	Version   int    `msgpack:"version"`
	Role      string `msgpack:"role,omitempty"`
	Trainable bool   `msgpack:"trainable"`
}

// End is the position after the generation's last id.
func (g Generation) End() int { return g.Start + len(g.Logprobs) }

// Check returns an error unless the generations lie within the ids, in order, after some prompt.
func (s Sequence) Check() error {
	next := 1
	for i, g := range s.Generations {
		if g.Start < next || g.Start > len(s.IDs) || g.End() > len(s.IDs) {
			return fmt.Errorf("generation %d spans ids %d to %d, outside %d to %d", i, g.Start, g.End(), next, len(s.IDs))
		}
		next = g.End()
	}
	return nil
}

// IDs are token ids. In MessagePack they are one binary value of little-endian int32.
type IDs []int32

// Floats are values for tokens. In MessagePack they are one binary value of little-endian float32.
type Floats []float32

// Bytes returns the ids as little-endian int32.
func (ids IDs) Bytes() []byte { return append([]byte{}, packed.View(ids)...) }

// SetBytes is the inverse of Bytes.
func (ids *IDs) SetBytes(data []byte) error { return setPacked(ids, data) }

// Bytes returns the values as little-endian float32.
func (f Floats) Bytes() []byte { return append([]byte{}, packed.View(f)...) }

// SetBytes is the inverse of Bytes.
func (f *Floats) SetBytes(data []byte) error { return setPacked(f, data) }

// EncodeMsgpack implements msgpack.CustomEncoder.
func (ids IDs) EncodeMsgpack(e *msgpack.Encoder) error { return encodePacked(e, ids) }

// DecodeMsgpack implements msgpack.CustomDecoder.
func (ids *IDs) DecodeMsgpack(d *msgpack.Decoder) error { return decodePacked(d, ids) }

// EncodeMsgpack implements msgpack.CustomEncoder.
func (f Floats) EncodeMsgpack(e *msgpack.Encoder) error { return encodePacked(e, f) }

// DecodeMsgpack implements msgpack.CustomDecoder.
func (f *Floats) DecodeMsgpack(d *msgpack.Decoder) error { return decodePacked(d, f) }

func setPacked[S ~[]T, T packed.Value](into *S, data []byte) (err error) {
	*into, err = packed.Read[T](len(data), func(place []byte) error {
		copy(place, data)
		return nil
	})
	return err
}

func encodePacked[T packed.Value](e *msgpack.Encoder, values []T) error {
	if len(values) == 0 {
		return e.EncodeBytesLen(0) // EncodeBytes would write nil.
	}
	return e.EncodeBytes(packed.View(values))
}

func decodePacked[S ~[]T, T packed.Value](d *msgpack.Decoder, into *S) error {
	n, err := d.DecodeBytesLen()
	if err != nil {
		return err
	} else if n > MaxBytes {
		return fmt.Errorf("%d bytes is over the limit of %d", n, MaxBytes)
	}
	*into, err = packed.Read[T](max(n, 0), d.ReadFull)
	return err
}
