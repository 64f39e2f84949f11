package layout

import (
	"math/rand/v2"
	"testing"
)

func TestPitchedKeepsEveryElement(t *testing.T) {
	r, moved := rand.New(rand.NewPCG(1, 2)), 0
	for range 20_000 {
		width, a := 2+r.IntN(7), Affine{Offset: 1000 + r.IntN(8)}
		for range 1 + r.IntN(3) {
			a.Modes = append(a.Modes, Mode{1 + r.IntN(12), r.IntN(16) - 3})
		}
		pitch := width + 1 + r.IntN(3)
		got, ok := a.Pitched(width, pitch)
		if !ok {
			continue
		}
		moved++
		for i := range a.Modes.Len() {
			if at := a.Offset + a.Modes.At(i); got.Modes.Len() != a.Modes.Len() || got.Offset+got.Modes.At(i) != at/width*pitch+at%width {
				t.Fatalf("%v with rows of %d every %d is %v, which misplaces element %d", a, width, pitch, got, i)
			}
		}
	}
	if whole, ok := (Affine{Modes: Dense(35)}).Pitched(7, 8); moved < 1000 || !ok || !whole.Equal(Join(0, Of(5, 8), Dense(7))) {
		t.Errorf("%d layouts were moved, and a whole matrix became %v", moved, whole)
	}
}
