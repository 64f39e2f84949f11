package probe

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// Numbers is the set of values of an input that are worth specializing on. It
// is small, so that an input that takes any other values never costs a compile.
type Numbers struct {
	Name     string
	Contains func(x float64) bool
}

// Exactly is the set of the given numbers.
func Exactly(values ...float64) Numbers {
	return Numbers{fmt.Sprint(values), func(x float64) bool { return slices.Contains(values, x) }}
}

// number holds bits, so that a guard tells 0 from -0.
type number struct {
	bits  uint64
	known bool
}

func knownNumber(x float64) number { return number{math.Float64bits(x), true} }
func (n number) value() float64    { return math.Float64frombits(n.bits) }

// maxDepth bounds the expressions that are evaluated, such as sqrt(2/pi).
const maxDepth = 4

// MayBeUniform reports, without reading any input, whether v is a short
// elementwise expression of inputs and of constants with one value.
func MayBeUniform(v *graph.Value) bool {
	_, ok := evaluate(v, maxDepth, func(*graph.Value) (float64, bool) { return 0, true })
	return ok
}

// Uniform returns the one value of all of v's elements, if the inputs that it
// is computed from each hold one of the given numbers throughout.
func (o *Oracle) Uniform(v *graph.Value, among Numbers) (float64, bool) {
	if !MayBeUniform(v) {
		return 0, false
	}
	return evaluate(v, maxDepth, func(input *graph.Value) (float64, bool) {
		n := o.numbers.ask(o, input, among.Name, func(t graph.Tensor) number {
			if x := t.At(0); among.Contains(x) && t.IsUniform() {
				return knownNumber(x)
			}
			return number{}
		})
		return n.value(), n.known
	})
}

func evaluate(v *graph.Value, depth int, input func(*graph.Value) (float64, bool)) (float64, bool) {
	v, _ = view.Peel(v, view.All)
	n := v.Node
	switch {
	case n.Op == graph.Input:
		return input(v)
	case n.Op.Class() != graph.Elementwise || depth == 0 || v.DType.IsInt():
		return v.Uniform()
	}
	var x [3]float64
	for i, operand := range n.In {
		var ok bool
		if x[i], ok = evaluate(operand, depth-1, input); !ok {
			return 0, false
		}
	}
	return graph.Apply(n.Op, x[0], x[1], x[2]), true
}

// AllEqual reports whether v's elements equal one another. Their value may change freely.
func (o *Oracle) AllEqual(v *graph.Value) bool {
	f, ok := o.trace(v)
	return ok && o.flags.ask(o, f.leaf, "uniform", graph.Tensor.IsUniform)
}

// AtLeast reports whether the scalar v is finite and no less than least.
func (o *Oracle) AtLeast(v *graph.Value, least float64) bool {
	f, ok := o.trace(v)
	return ok && o.flags.ask(o, f.leaf, fmt.Sprint(f, " at least ", least), func(t graph.Tensor) bool {
		x := f.apply(t.At(f.Offset))
		return x >= least && !math.IsInf(x, 1)
	})
}
