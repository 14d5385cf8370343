package messages

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// ErrNewerFormat marks a message that a later release wrote and this one cannot read.
var ErrNewerFormat = errors.New("written in a newer format; upgrade Rollmill")

// Encode returns one message that holds the facts. A fact is the map {"v": Format, kind: body},
// and several are an array of such maps.
func Encode(facts ...Fact) ([]byte, error) {
	return encode(func(e *msgpack.Encoder) error {
		if len(facts) != 1 {
			if err := e.EncodeArrayLen(len(facts)); err != nil {
				return err
			}
		}
		for _, f := range facts {
			key, ok := kindKeys[reflect.TypeOf(f)]
			if !ok {
				return fmt.Errorf("%T is not a kind of fact", f)
			}
			err := errors.Join(e.EncodeMapLen(2), e.EncodeString("v"), e.EncodeInt(Format), e.EncodeString(key), e.Encode(f))
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Decode returns the facts of a message that was appended under subject. It refuses a fact that
// the subject's writer may not append, so permission to publish grades is permission for no more.
// Any bytes are safe to decode.
func Decode(subject string, data []byte) ([]Fact, error) {
	var facts []Fact
	writer := WriterOf(subject)
	err := decode(data, func(d *msgpack.Decoder) (err error) {
		count := 1
		if c := data[0]; msgpcode.IsFixedArray(c) || c == msgpcode.Array16 || c == msgpcode.Array32 {
			if count, err = d.DecodeArrayLen(); err != nil {
				return err
			}
		}
		for range count {
			f, err := decodeFact(d)
			if err != nil {
				return err
			}
			if w, kind := f.Route(); w != writer {
				return fmt.Errorf("a %s fact belongs to the writer %q, not under %s", kind, w, subject)
			}
			facts = append(facts, f)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return facts, nil
}

func decodeFact(d *msgpack.Decoder) (Fact, error) {
	keys, err := d.DecodeMapLen()
	if err != nil {
		return nil, errors.New("a fact must be a map")
	}
	var fact Fact
	format := 0
	for range keys {
		key, err := d.DecodeString()
		if err != nil {
			return nil, err
		}
		switch t, known := kinds[key]; {
		case key == "v":
			if format, err = d.DecodeInt(); format > Format {
				return nil, fmt.Errorf("format %d: %w", format, ErrNewerFormat)
			}
		case known && fact == nil:
			fact = reflect.New(t).Interface().(Fact)
			err = d.Decode(fact)
		case known:
			err = errors.New("a map holds one fact; use an array for several")
		default:
			err = d.Skip()
		}
		if err != nil {
			return nil, fmt.Errorf("%.40s: %w", key, err)
		}
	}
	if format < 1 {
		return nil, errors.New(`a fact needs its format version in "v"`)
	}
	if fact == nil {
		return nil, errors.New("the map holds no known kind of fact")
	}
	return fact, nil
}

// Marshal encodes a value that is not a fact, such as Tokens or a Transcript.
func Marshal(v any) ([]byte, error) {
	return encode(func(e *msgpack.Encoder) error { return e.Encode(v) })
}

// Unmarshal is the inverse of Marshal. Any bytes are safe to decode.
func Unmarshal(data []byte, v any) error {
	return decode(data, func(d *msgpack.Decoder) error { return d.Decode(v) })
}

// maxPooled keeps the buffer of one huge value from being held for small ones.
const maxPooled = 4 << 20

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func encode(write func(*msgpack.Encoder) error) ([]byte, error) {
	buffer := buffers.Get().(*bytes.Buffer)
	defer func() {
		if buffer.Cap() <= maxPooled {
			buffers.Put(buffer)
		}
	}()
	buffer.Reset()
	e := msgpack.GetEncoder()
	defer msgpack.PutEncoder(e)
	e.Reset(buffer)
	e.UseCompactInts(true)
	if err := write(e); err != nil {
		return nil, fmt.Errorf("encode a message: %w", err)
	}
	if buffer.Len() > MaxBytes {
		return nil, fmt.Errorf("a message of %d bytes is over the limit of %d", buffer.Len(), MaxBytes)
	}
	if buffer.Cap() > maxPooled {
		return buffer.Bytes(), nil
	}
	return bytes.Clone(buffer.Bytes()), nil
}

func decode(data []byte, read func(*msgpack.Decoder) error) error {
	err := walk(data)
	if err == nil {
		d := msgpack.GetDecoder()
		defer msgpack.PutDecoder(d)
		d.Reset(bytes.NewReader(data))
		err = read(d)
	}
	if err != nil {
		return fmt.Errorf("malformed message: %w", err)
	}
	return nil
}
