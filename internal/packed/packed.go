// Package packed treats token ids and their values as the little-endian bytes that they travel as.
package packed

import (
	"encoding/binary"
	"fmt"
	"slices"
	"unsafe"
)

// Value is four bytes wide.
type Value interface{ ~int32 | ~float32 }

const width = 4

var littleEndian = binary.NativeEndian.Uint16([]byte{1, 0}) == 1

// View returns the values' bytes. On the usual machines that is no copy, so it must not be changed.
func View[T Value](values []T) []byte {
	if littleEndian {
		return memory(values)
	}
	return swap(slices.Clone(memory(values)))
}

// Read returns the values of n bytes, which fill puts in place.
func Read[T Value](n int, fill func([]byte) error) ([]T, error) {
	if n%width != 0 {
		return nil, fmt.Errorf("%d bytes of 32-bit values is not a multiple of %d", n, width)
	}
	values := make([]T, n/width)
	err := fill(memory(values))
	if !littleEndian {
		swap(memory(values))
	}
	return values, err
}

func memory[T Value](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), width*len(values))
}

func swap(data []byte) []byte {
	for value := range slices.Chunk(data, width) {
		slices.Reverse(value)
	}
	return data
}
