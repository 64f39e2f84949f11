package gvalue

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// addingEngine is Gorgonia's engine, but adds in place on all cores.
type addingEngine struct{ G.StandardEngine }

// SpeedUpAdds makes a TapeMachine add to a large sum of gradients on all cores. On one, that takes longer than a GPU needs for the step.
// An engine of the user's stays.
func SpeedUpAdds(sum G.Value) {
	const large = 128 << 10
	if d, ok := sum.(*tensor.Dense); ok && len(d.Raw) >= large {
		switch d.Engine().(type) {
		case G.StandardEngine, tensor.StdEng:
			tensor.WithEngine(addingEngine{})(d)
		}
	}
}

// Add implements tensor.Adder.
func (e addingEngine) Add(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	x, y := plainBytes(a), plainBytes(b)
	inPlace := len(opts) == 1 && !tensor.ParseFuncOpts(opts...).Safe()
	if inPlace && x != nil && len(x) == len(y) && a.Dtype() == b.Dtype() && a.Shape().Eq(b.Shape()) &&
		!SpanOf(a).Overlaps(SpanOf(b)) && AddBytes(a.Dtype(), x, y) {
		return a, nil
	}
	return e.StandardEngine.Add(a, b, opts...)
}

// plainBytes returns nil unless t's memory is all of its elements, in row-major order.
func plainBytes(t tensor.Tensor) []byte {
	if d, ok := t.(*tensor.Dense); ok && !d.IsMasked() {
		if l, err := LayoutOf(d); err == nil {
			return l.Packed()
		}
	}
	return nil
}
