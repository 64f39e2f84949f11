package plantest

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
)

func e4m3(values []float64) graph.Tensor {
	return graph.NewTensor(graph.Type{DType: graph.E4M3, Shape: graph.Shape{len(values)}}, values)
}

func TestTensorCoreDropsSmallTerms(t *testing.T) {
	for _, c := range []struct {
		first   float64
		length  int
		results map[int]float64 // by the interval of promotion
	}{
		{1, 16384, map[int]float64{0: 16384, 128: 16384}},
		{1, 32768, map[int]float64{0: 16384, 128: 32768}},
		{1, 131072, map[int]float64{0: 16384, 128: 131072}},
		{128, 4096, map[int]float64{0: 16384, 128: 20352, 32: 20448}},
	} {
		x := e4m3(slices.Repeat([]float64{1}, c.length))
		x.Set(0, c.first)
		for promote, want := range c.results {
			if got := TensorCoreDot(x, x, promote); got != want {
				t.Errorf("[%v, 1, 1, ...] of length %d, promoted every %d: got %v, want %v", c.first, c.length, promote, got, want)
			}
		}
	}
}

func TestTensorCoreErrorsOfOneSignPileUp(t *testing.T) {
	for length, single := range map[int]float64{4096: -0.07, 32768: -0.40, 131072: -0.75} {
		source, values := rand.New(rand.NewPCG(1, 2)), make([]float64, 2*length)
		for i := range values {
			values[i] = source.Float64()
		}
		a, b := e4m3(values[:length]), e4m3(values[length:])
		exact := dot(a.Float64s(), b.Float64s())
		for promote, want := range map[int]float64{0: single, 128: -0.0005, 512: -0.005} {
			got := TensorCoreDot(a, b, promote)/exact - 1
			if got/want < 0.75 || got/want > 1.25 {
				t.Errorf("length %d, promoted every %d: the relative error is %.2g, want about %v", length, promote, got, want)
			}
		}
	}
}
