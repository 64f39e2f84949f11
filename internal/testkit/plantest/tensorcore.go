package plantest

import (
	"cmp"
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// accumulatorFraction is the number of fraction bits that Hopper's FP8 tensor cores keep.
const accumulatorFraction = 13

// TensorCoreDot is the dot product of two vectors of finite FP8 codes as Hopper's wgmma
// computes it, by the model of Microsoft's MMA-Sim. Every promote elements the sum is
// added into float32 and starts again; 0 means never. [Eval] gives the exact sum instead.
func TensorCoreDot(a, b graph.Tensor, promote int) float64 {
	var total float32
	length := a.Len()
	promote = cmp.Or(promote, length)
	for start := 0; start < length; start += promote {
		sum, end := 0.0, min(length, start+promote)
		for k := start; k < end; k += plan.Block {
			sum = instruction(a, b, k, min(end, k+plan.Block), sum)
		}
		total += float32(sum)
	}
	return float64(total)
}

// instruction adds some exact products to sum. It aligns all terms to the
// largest exponent among them, and truncates each of them, and then their total.
func instruction(a, b graph.Tensor, from, to int, sum float64) float64 {
	top := math.Ilogb(sum)
	for k := from; k < to; k++ {
		if a.At(k)*b.At(k) != 0 {
			top = max(top, exponent(a, k)+exponent(b, k))
		}
	}
	sum = truncate(sum, top)
	for k := from; k < to; k++ {
		sum += truncate(a.At(k)*b.At(k), top)
	}
	return truncate(sum, math.Ilogb(sum))
}

// exponent is that of a code's bits: a subnormal has the least normal one.
func exponent(t graph.Tensor, i int) int {
	if t.DType == graph.E5M2 {
		return max(math.Ilogb(t.At(i)), -14)
	}
	return max(math.Ilogb(t.At(i)), -6)
}

func truncate(x float64, exponent int) float64 {
	if x == 0 {
		return 0
	}
	unit := math.Ldexp(1, exponent-accumulatorFraction)
	return math.Trunc(x/unit) * unit
}
