package rawjson

import (
	"bytes"
	"encoding/binary"
	"math"
	"strconv"
)

// ID reads a whole number from 0 to the largest int32.
func (c *Cursor) ID() int32 {
	c.peek()
	data, i, id := c.data, c.at, int64(0)
	for ; i < len(data) && data[i]-'0' <= 9 && id <= math.MaxInt32; i++ {
		id = 10*id + int64(data[i]-'0')
	}
	if i == c.at || id > math.MaxInt32 || i < len(data) && !endsScalar[data[i]] {
		c.expected("a token id")
		return 0
	}
	c.at = i
	return int32(id)
}

// Float reads a number. Any other value, such as null, is NaN.
func (c *Cursor) Float() float32 {
	c.peek()
	if value, length := negativeDecimal(c.data[c.at:]); length > 0 {
		c.at += length
		return float32(value)
	}
	value, err := strconv.ParseFloat(string(c.Skip()), 64)
	if err != nil {
		value = math.NaN()
	}
	return float32(value)
}

// negativeDecimal reads the usual form of a log-probability, -D.DDD, several times faster than strconv. It may be off
// in the last bit of a float64, which is 29 bits below what a float32 keeps. The length is 0 for any other form.
func negativeDecimal(data []byte) (value float64, length int) {
	if len(data) < 5 || data[0] != '-' || data[2] != '.' || data[1]-'0' > 9 {
		return 0, 0
	}
	digits, i := uint64(data[1]-'0'), 3
	for ; i+8 <= len(data) && i < 19; i += 8 {
		eight, ok := eightDigits(binary.LittleEndian.Uint64(data[i:]))
		if !ok {
			break
		}
		digits = 1e8*digits + eight
	}
	for ; i < len(data) && data[i]-'0' <= 9 && digits < 1e18 && i < 25; i++ {
		digits = 10*digits + uint64(data[i]-'0')
	}
	if i == 3 || i == len(data) || !endsScalar[data[i]] {
		return 0, 0
	}
	return -float64(digits) / math.Pow10(i-3), i
}

// eightDigits reads eight characters at once, the first in the lowest byte, by joining neighbours three times.
func eightDigits(word uint64) (value uint64, ok bool) {
	const ones = 0x0101010101010101
	word ^= '0' * ones
	if (word|(word+6*ones))&(0xf0*ones) != 0 {
		return 0, false
	}
	word = (10*word + word>>8) & 0x00ff00ff00ff00ff
	word = (100*word + word>>16) & 0x0000ffff0000ffff
	return (10000*word + word>>32) & 0xffffffff, true
}

// List reads a flat array with one of the cursor's methods, such as (*Cursor).ID.
func List[T any](c *Cursor, read func(*Cursor) T) []T {
	if !c.open('[', ']', "a list") {
		return nil
	}
	flat, _, _ := bytes.Cut(c.data[c.at:], []byte("]"))
	list := make([]T, 0, bytes.Count(flat, []byte(","))+1)
	for {
		list = append(list, read(c))
		if c.at < len(c.data) && c.data[c.at] == ',' {
			c.at++
		} else if !c.next(']') {
			return list
		}
	}
}
