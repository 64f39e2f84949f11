// Package fp8 builds the scaling recipes out of the IR's quantization ops.
package fp8

import "github.com/fusegraph/fusegraph/graph"

// leastDescale keeps a descale and its inverse normal numbers in float32.
const leastDescale = 0x1p-126

// Recipe says how a scale follows from a maximum.
type Recipe struct {
	Format graph.DType // E4M3 or E5M2
	Floor  float64     // a smaller maximum counts as this
	Margin int         // divides a per-tensor scale by 2^Margin
	// RoundDown makes a per-tensor scale a power of two, and gives blocks the OCP rule.
	RoundDown bool
	// MostRecent makes Record ignore all but the newest maximum.
	MostRecent bool
	// Strict gives an infinity the code NaN. Otherwise it saturates.
	Strict bool
}

// Tensor is a quantized value.
type Tensor struct {
	Codes, Descale *graph.Value
	Format         graph.DType
	Axes           []int // the axis of the blocks, if it has those
}

// Dequantize returns the values that t stands for.
func (t Tensor) Dequantize(b *graph.Builder) *graph.Value {
	return b.With(graph.Dequantize, graph.Attrs{Format: t.Format, Axes: t.Axes}, t.Codes, t.Descale)
}

// Inverse turns a scale into a descale, and back.
func Inverse(b *graph.Builder, x *graph.Value) *graph.Value {
	return b.Op(graph.Div, b.Fill(x.Type, 1), x)
}

// Amax is the largest finite magnitude in x, or along some of its axes.
func Amax(b *graph.Builder, x *graph.Value, axes ...int) *graph.Value {
	return b.With(graph.AbsMax, graph.Attrs{Axes: axes}, b.Op(graph.FiniteAbs, x))
}

// Scale returns the scale for each of some maxima, or the fallback where one is 0 or not finite.
func (r Recipe) Scale(b *graph.Builder, amax, fallback *graph.Value) *graph.Value {
	if r.Floor > 0 {
		amax = b.Scalar(graph.Max, amax, r.Floor)
	}
	return b.With(graph.ScaleFor, graph.Attrs{Format: r.Format, Count: r.Margin, RoundDown: r.RoundDown}, amax, fallback)
}

// CurrentScale is the scale that x's own maximum calls for, or its maxima along some axes.
func (r Recipe) CurrentScale(b *graph.Builder, x *graph.Value, axes ...int) *graph.Value {
	amax := Amax(b, x, axes...)
	return r.Scale(b, amax, b.Fill(amax.Type, 1))
}

// Scaled quantizes x with a scale of shape [1], or one that broadcasts to x's.
func (r Recipe) Scaled(b *graph.Builder, x, scale *graph.Value) Tensor {
	return Tensor{Codes: b.With(graph.Quantize, graph.Attrs{Format: r.Format, Strict: r.Strict}, x, scale), Descale: Inverse(b, scale), Format: r.Format}
}

// Current quantizes x with its CurrentScale.
func (r Recipe) Current(b *graph.Builder, x *graph.Value) Tensor {
	return r.Scaled(b, x, r.CurrentScale(b, x))
}

// Along is Current, where only elements that differ in the given axes share a scale.
// Zeros get the least descale, so that theirs never outweighs another.
func (r Recipe) Along(b *graph.Builder, x *graph.Value, axes ...int) Tensor {
	amax := Amax(b, x, axes...)
	return r.Scaled(b, x, r.Scale(b, amax, b.Fill(amax.Type, 1/leastDescale)))
}

// Blocks quantizes x to MXFP8, with blocks along an axis.
func (r Recipe) Blocks(b *graph.Builder, x *graph.Value, axis int) Tensor {
	t := Tensor{Format: r.Format, Axes: []int{axis}}
	t.Descale = b.With(graph.BlockScale, graph.Attrs{Format: r.Format, Axes: t.Axes, RoundDown: r.RoundDown}, b.Op(graph.FiniteAbs, x))
	t.Codes = b.With(graph.Quantize, graph.Attrs{Format: r.Format, Axes: t.Axes, Strict: r.Strict}, x, Inverse(b, t.Descale))
	return t
}

// Record advances the delayed scaling of n tensors by one step. history is
// [n, length], newest first, and scale and amax are [n]. A history starts as
// zeros, and a scale as 1.
func (r Recipe) Record(b *graph.Builder, history, scale, amax *graph.Value) (nextHistory, nextScale *graph.Value) {
	nextHistory = b.Reshape(amax, amax.Len(), 1)
	if length := history.Dim(1); length > 1 {
		nextHistory = b.Concat(1, nextHistory, b.Slice(history, 1, 0, 1, length-1))
	}
	if !r.MostRecent {
		amax = b.Reshape(b.Reduce(graph.ReduceMax, nextHistory, 1), amax.Len())
	}
	return nextHistory, r.Scale(b, amax, scale)
}
