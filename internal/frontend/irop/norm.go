package irop

import "github.com/fusegraph/fusegraph/graph"

// Mean averages x over some axes, which stay with size 1.
func Mean(b *graph.Builder, x *graph.Value, axes ...int) *graph.Value {
	sum := b.Reduce(graph.ReduceSum, x, axes...)
	return b.Scalar(graph.Mul, sum, float64(sum.Len())/float64(x.Len()))
}

// Moments returns the mean and the biased variance of x over some axes. It
// subtracts the mean before squaring, so a large mean does not cancel the variance.
func Moments(b *graph.Builder, x *graph.Value, axes ...int) (mean, variance *graph.Value) {
	mean = Mean(b, x, axes...)
	centred := b.Op(graph.Sub, x, b.Broadcast(mean, x.Shape))
	return mean, Mean(b, b.Op(graph.Mul, centred, centred), axes...)
}

// Standardize returns (x - mean) / sqrt(variance + eps). A nil mean is zero.
func Standardize(b *graph.Builder, x, mean, variance *graph.Value, eps float64) *graph.Value {
	if mean != nil {
		x = b.Op(graph.Sub, x, b.Broadcast(mean, x.Shape))
	}
	return b.Op(graph.Mul, x, b.Broadcast(b.Op(graph.Rsqrt, b.Scalar(graph.Add, variance, eps)), x.Shape))
}
