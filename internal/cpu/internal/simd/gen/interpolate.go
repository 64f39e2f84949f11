package main

import (
	"math"
	"math/big"
)

// interpolate returns the n coefficients, constant first, of the polynomial that
// agrees with f at the Chebyshev points of [-1, 1]. It works in exact arithmetic,
// since divided differences cancel heavily.
func interpolate(n int, f func(float64) float64) []float64 {
	points, newton := make([]*big.Rat, n), make([]*big.Rat, n)
	for i := range n {
		// Short fractions let f shift and scale its argument without rounding.
		t := math.Round(math.Cos(math.Pi*(float64(i)+0.5)/float64(n))*0x1p20) * 0x1p-20
		points[i], newton[i] = new(big.Rat).SetFloat64(t), new(big.Rat).SetFloat64(f(t))
	}
	for order := 1; order < n; order++ {
		for i := n - 1; i >= order; i-- {
			newton[i].Quo(newton[i].Sub(newton[i], newton[i-1]), new(big.Rat).Sub(points[i], points[i-order]))
		}
	}
	// Multiplying out the nested Newton form, from the inside, leaves powers of t in place.
	for k := n - 2; k >= 0; k-- {
		for i := k; i < n-1; i++ {
			newton[i].Sub(newton[i], new(big.Rat).Mul(points[k], newton[i+1]))
		}
	}
	coefficients := make([]float64, n)
	for i, c := range newton {
		coefficients[i], _ = c.Float64()
	}
	return coefficients
}
