package mem

import (
	"math"
	"testing"
)

func TestFP8RoundsToNearestEvenAndSaturates(t *testing.T) {
	inf := float32(math.Inf(1))
	for name, f := range map[string]struct {
		narrow         func(float32) uint8
		widen          func(uint8) float32
		top            uint8
		least, largest float32
	}{"e4m3": {ToE4M3, FromE4M3, 0x7e, 0x1p-9, 448}, "e5m2": {ToE5M2, FromE5M2, 0x7b, 0x1p-16, 57344}} {
		for b := range f.top {
			lo, hi := f.widen(b), f.widen(b+1)
			mid := lo + (hi-lo)/2
			got := [...]uint8{f.narrow(lo), f.narrow(math.Nextafter32(mid, lo)), f.narrow(mid), f.narrow(math.Nextafter32(mid, hi)), f.narrow(-hi)}
			if want := [...]uint8{b, b, b + b&1, b + 1, 0x80 | (b + 1)}; got != want || f.widen(0x80|(b+1)) != -hi {
				t.Fatalf("%s near %v: got %x, want %x", name, lo, got, want)
			}
		}
		got := [...]uint8{f.narrow(inf), f.narrow(-inf), f.narrow(f.largest * 1.2), f.narrow(math.Float32frombits(0xff800001))}
		if want := [...]uint8{f.top, 0x80 | f.top, f.top, 0x7f}; got != want {
			t.Errorf("%s: ±Inf, overflow and NaN give %x, want %x", name, got, want)
		}
		if f.widen(1) != f.least || f.widen(f.top) != f.largest || !math.IsNaN(float64(f.widen(0x7f))) || !math.IsNaN(float64(f.widen(0xff))) {
			t.Errorf("%s widens its least value, its largest or NaN wrongly", name)
		}
	}
	if FromE5M2(0x7c) != inf || FromE5M2(0xfc) != -inf || !math.IsNaN(float64(FromE5M2(0x7d))) {
		t.Error("e5m2 widens infinity or NaN wrongly")
	}
}

func TestE8M0RoundsUp(t *testing.T) {
	for b := range uint8(255) {
		x := FromE8M0(b)
		got := [...]uint8{ToE8M0(math.Nextafter32(x, 0)), ToE8M0(x), ToE8M0(math.Nextafter32(x, math.MaxFloat32))}
		if want := [...]uint8{b, b, min(b+1, 254)}; got != want || float64(x) != math.Ldexp(1, int(b)-127) {
			t.Fatalf("near %v: got %d, want %d", x, got, want)
		}
	}
	if got := [...]uint8{ToE8M0(0), ToE8M0(-4), ToE8M0(float32(math.Inf(1))), ToE8M0(FromE8M0(255))}; got != [...]uint8{0, 0, 254, 255} {
		t.Errorf("0, -4, Inf and NaN give %d", got)
	}
}
