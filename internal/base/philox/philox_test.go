package philox

import (
	"math"
	"testing"
)

// The known answers are those published with Random123.
func TestKnownAnswers(t *testing.T) {
	const ones = math.MaxUint32
	for _, c := range []struct {
		counter, want [4]uint32
		k0, k1        uint32
	}{
		{want: [4]uint32{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
		{[4]uint32{ones, ones, ones, ones}, [4]uint32{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}, ones, ones},
		{[4]uint32{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, [4]uint32{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}, 0xa4093822, 0x299f31d0},
	} {
		if got := Block(c.counter, c.k0, c.k1); got != c.want {
			t.Errorf("counter %x: got %x, want %x", c.counter, got, c.want)
		}
	}
}

func TestKeepReadsHalfWordsLowFirst(t *testing.T) {
	// The first block of seed 0 gives e8d5 6627 c58d e169 ac4c bc57 dbd8 9b00, and p = 0.7 needs b333.
	for e, want := range []bool{true, false, true, true, false, true, true, false} {
		if got := (State{}).Keep(0, uint64(e), Threshold(0.7)); got != want {
			t.Errorf("element %d: got %v", e, got)
		}
	}
}
