package main

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/parallel"
)

// sample picks the first and last of n rows, and a few others.
func sample(n int) []int {
	const others = 8
	rows, source := []int{0, n - 1}, rand.New(rand.NewPCG(seed, uint64(n)))
	for range others {
		rows = append(rows, source.IntN(n))
	}
	slices.Sort(rows)
	return slices.Compact(rows)
}

// comparison gathers ‖got − want‖ / ‖want‖.
type comparison struct{ difference, norm float64 }

func (c *comparison) add(got, want float64) {
	c.difference += (got - want) * (got - want)
	c.norm += want * want
}

// relative is 0 if nothing was compared, and NaN if any value was.
func (c *comparison) relative() float64 {
	if c.difference == 0 {
		return 0
	}
	return math.Sqrt(c.difference / c.norm)
}

// largestError is that of the worst tensor.
func largestError(got, want []graph.Tensor) float64 {
	errs := make([]float64, len(want))
	parallel.For(len(want), func(k int) {
		var c comparison
		for i := range want[k].Len() {
			c.add(got[k].At(i), want[k].At(i))
		}
		errs[k] = c.relative()
	})
	return slices.Max(errs)
}

// dot uses the first len(a) elements of b.
func dot[T float32 | float64](a []T, b []float32) float64 {
	sum := 0.0
	for i, x := range a {
		sum += float64(x) * float64(b[i])
	}
	return sum
}

// addScaled uses the first len(sum) elements of x.
func addScaled(sum []float64, scale float64, x []float32) {
	for i, v := range x[:len(sum)] {
		sum[i] += scale * float64(v)
	}
}
