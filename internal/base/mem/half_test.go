package mem

import (
	"math"
	"testing"
)

// Every finite value converts to itself, and the points around each midpoint go to the right neighbour.
func TestRoundingIsToNearestEven(t *testing.T) {
	for name, f := range map[string]struct {
		narrow   func(float32) uint16
		widen    func(uint16) float32
		one, inf uint16
	}{"bf16": {ToBF16, FromBF16, 0x3f80, 0x7f80}, "f16": {ToF16, FromF16, 0x3c00, 0x7c00}} {
		for h := range f.inf - 1 {
			lo, hi := f.widen(h), f.widen(h+1)
			mid := lo + (hi-lo)/2
			got := [...]uint16{f.narrow(lo), f.narrow(math.Nextafter32(mid, lo)), f.narrow(mid), f.narrow(math.Nextafter32(mid, hi)), f.narrow(-hi)}
			if want := [...]uint16{h, h, h + h&1, h + 1, 0x8000 | (h + 1)}; got != want {
				t.Fatalf("%s near %v: got %x, want %x", name, lo, got, want)
			}
		}
		nan := f.widen(f.narrow(math.Float32frombits(0x7f800001)))
		if f.widen(f.one) != 1 || f.narrow(math.MaxFloat32) != f.inf || !math.IsNaN(float64(nan)) {
			t.Errorf("%s mishandles 1, overflow or NaN", name)
		}
	}
}
