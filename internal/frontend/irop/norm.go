package irop

import "github.com/fusegraph/fusegraph/graph"

// Moments returns the mean and the biased variance of x over some axes. It
// subtracts the mean before squaring, so a large mean does not cancel the variance.
func Moments(b *graph.Builder, x *graph.Value, axes ...int) (mean, variance *graph.Value) {
	mean = b.Mean(x, axes...)
	centred := b.Op(graph.Sub, x, b.Broadcast(mean, x.Shape))
	return mean, b.Mean(b.Op(graph.Mul, centred, centred), axes...)
}

// Standardize returns (x - mean) / sqrt(variance + eps). A nil mean is zero.
func Standardize(b *graph.Builder, x, mean, variance *graph.Value, eps float64) *graph.Value {
	if mean != nil {
		x = b.Op(graph.Sub, x, b.Broadcast(mean, x.Shape))
	}
	return b.Op(graph.Mul, x, b.Broadcast(b.Op(graph.Rsqrt, b.Scalar(graph.Add, variance, eps)), x.Shape))
}
