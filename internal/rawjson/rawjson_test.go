package rawjson

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func TestALogprobIsReadBackToItsLastBit(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 100_000 {
		want := -float32(math.Exp(3 - 20*random.Float64()))
		for _, text := range []string{
			strconv.FormatFloat(float64(want), 'f', -1, 64), strconv.FormatFloat(float64(want), 'g', -1, 64), strconv.FormatFloat(float64(want), 'f', -1, 32),
		} {
			if got := List(New([]byte("["+text+", "+text+"]")), (*Cursor).Float); !slices.Equal(got, []float32{want, want}) {
				t.Fatalf("%s was read as %v", text, got)
			}
		}
	}
	for _, text := range []string{"null", "NaN", "-0.1x", "-x.1", "-0.-1", "-0.1234567:", "-0.123/5678", `"-0.5"`, "[-0.5]"} {
		if got := New([]byte(text + "]        ")).Float(); !math.IsNaN(float64(got)) {
			t.Errorf("%s was read as %v", text, got)
		}
	}
}

func TestOnlyAnInt32ThatIsNotNegativeIsAnID(t *testing.T) {
	c := New([]byte(" [0, 7 ,\n2147483647 ] "))
	if got := List(c, (*Cursor).ID); c.End() != nil || !slices.Equal(got, []int32{0, 7, math.MaxInt32}) {
		t.Errorf("read %v, %v", got, c.End())
	}
	for _, text := range []string{"[-1]", "[1.0]", "[1e3]", "[2147483648]", "[18446744073709551617]", "[null]", `["1"]`, "[1,]", "[1 2]", "[1", "1", ""} {
		c := New([]byte(text))
		if got := List(c, (*Cursor).ID); c.End() == nil {
			t.Errorf("%s was read as %v", text, got)
		}
	}
}

// split is a use of the cursor that checks everything: each value goes to encoding/json.
func split(data []byte) (fields map[string]json.RawMessage, ok bool) {
	c, fields := New(data), map[string]json.RawMessage{}
	for key := range c.Fields() {
		if fields[key] = c.Skip(); !json.Valid(fields[key]) {
			return nil, false
		}
	}
	return fields, c.End() == nil
}

func agrees(t *testing.T, data []byte) {
	want := map[string]json.RawMessage{}
	err := json.Unmarshal(data, &want)
	if got, ok := split(data); ok != (err == nil) || ok && len(got)+len(want) > 0 && !reflect.DeepEqual(got, want) {
		t.Fatalf("%q was read as %s (%v), and by encoding/json as %s (%v)", data, got, ok, want, err)
	}
}

func TestAnObjectIsSplitAsByEncodingJSONWhateverIsDoneToIt(t *testing.T) {
	const whole = ` {"a": [1, {"b\"]": "}\\"}, [[], "\\\""]], "\u00e9\n": null ,"a long key with a \\ and a \" in it":-1.5e3,"é":"x","":{}} `
	random, alphabet := rand.New(rand.NewPCG(3, 4)), "\"\\[]{},: \nn1u\x00\xff"
	agrees(t, []byte(whole))
	for range 50_000 {
		data := []byte(whole)
		for range 1 + random.IntN(3) {
			at, b := random.IntN(len(data)), alphabet[random.IntN(len(alphabet))]
			switch random.IntN(4) {
			case 0:
				data[at] = b
			case 1:
				data = slices.Insert(data, at, b)
			case 2:
				data = slices.Delete(data, at, at+1)
			default:
				data = append(data[:at:at], "}  "...)
			}
		}
		agrees(t, data)
	}
}

func TestAnyDepthIsSkipped(t *testing.T) {
	const depth = 1 << 20
	c := New([]byte(strings.Repeat("[", depth) + strings.Repeat("]", depth)))
	if raw := c.Skip(); len(raw) != 2*depth || c.End() != nil {
		t.Errorf("skipped %d bytes: %v", len(raw), c.End())
	}
}
