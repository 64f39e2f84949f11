package mem

import "math"

// The largest finite values of the 8-bit formats.
const (
	MaxE4M3 = 448
	MaxE5M2 = 57344
)

// ToE4M3 rounds x to the nearest E4M3 value, ties to even. Overflow and
// infinity give ±448, and any NaN gives 0x7F.
func ToE4M3(x float32) uint8 { return toFP8(x, 3, 7, MaxE4M3) }

// ToE5M2 rounds x to the nearest E5M2 value, ties to even. Overflow and
// infinity give ±57344, and any NaN gives 0x7F.
func ToE5M2(x float32) uint8 { return toFP8(x, 2, 15, MaxE5M2) }

func toFP8(x float32, fraction, bias uint32, largest float32) uint8 {
	bits := math.Float32bits(x)
	sign, abs := uint8(bits>>24)&0x80, bits&0x7fffffff
	if abs > 0x7f800000 {
		return 0x7f
	}
	abs = min(abs, math.Float32bits(largest))
	dropped := 23 - fraction
	if abs < (128-bias)<<23 { // subnormal: a sum with this power of two has the format's last place
		magic := (128 - bias + dropped) << 23
		return sign | uint8(math.Float32bits(math.Float32frombits(abs)+math.Float32frombits(magic))-magic)
	}
	return sign | uint8((abs-(127-bias)<<23+1<<(dropped-1)-1+abs>>dropped&1)>>dropped)
}

// FromE4M3 widens an E4M3 value, exactly.
func FromE4M3(b uint8) float32 {
	if b&0x7f == 0x7f {
		return float32(math.NaN())
	}
	return FromF16(uint16(b&0x80)<<8|uint16(b&0x7f)<<7) * 256
}

// FromE5M2 widens an E5M2 value, which is the upper byte of an IEEE half.
func FromE5M2(b uint8) float32 { return FromF16(uint16(b) << 8) }

// ToE8M0 gives the least power of two that is at least x, from 2^-127 (byte 0)
// up to 2^127 (byte 254), which larger values give too. NaN gives 255.
func ToE8M0(x float32) uint8 {
	switch {
	case math.IsNaN(float64(x)):
		return 0xff
	case x <= 0x1p-127:
		return 0
	}
	return uint8(min((math.Float32bits(x)+0x7fffff)>>23, 254))
}

// FromE8M0 is 2^(b-127), or NaN for 255.
func FromE8M0(b uint8) float32 {
	switch b {
	case 0:
		return 0x1p-127
	case 0xff:
		return float32(math.NaN())
	}
	return math.Float32frombits(uint32(b) << 23)
}
