package graph

import (
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/layout"
)

type evaluator struct{ random philox.State }

// Interpret runs g with the random numbers of the given seed and run. It defines
// what a graph means, and is not fast. Integers are exact. Floating-point values are
// float64 whatever their type, so such an input may be F64, and such a result is.
func Interpret(g *Graph, inputs []Tensor, seed, run uint64) ([]Tensor, error) {
	if len(inputs) != len(g.Inputs) {
		return nil, fmt.Errorf("want %d inputs, got %d", len(g.Inputs), len(inputs))
	}
	g, err := Differentiate(g)
	if err == nil {
		g, err = Expand(g, func(n *Node) bool { return defs[n.Op].eval != nil })
	}
	if err != nil {
		return nil, err
	}
	values := map[*Value][]float64{}
	for i, v := range g.Inputs {
		t := inputs[i]
		if t.Len() != v.Len() {
			return nil, fmt.Errorf("input %d %q of type %v got %d elements", i, v.Node.Names, v.Type, t.Len())
		}
		values[v] = wordsOf(t.Convert(interpreted(v.Type).DType))
	}
	e := &evaluator{philox.State{Seed: seed, Run: run}}
	for _, n := range g.Nodes {
		out, err := e.node(n, lists.Map(n.In, func(v *Value) []float64 { return values[v] }))
		if err != nil {
			return nil, fmt.Errorf("node %q: %s: %w", n.Names, n.Op, err)
		}
		for i, v := range n.Out {
			values[v] = out[i]
		}
	}
	return lists.Map(g.Outputs, func(v *Value) Tensor { return tensorOf(interpreted(v.Type), values[v]) }), nil
}

// Eval is Interpret for inputs and results that float64 holds.
func Eval(g *Graph, inputs [][]float64, seed, run uint64) ([][]float64, error) {
	tensors := lists.Map(inputs, func(in []float64) Tensor { return Tensor{Type{F64, Shape{len(in)}}, mem.Bytes(in)} })
	tensors, err := Interpret(g, tensors, seed, run)
	if err != nil {
		return nil, err
	}
	return lists.Map(tensors, Tensor.Float64s), nil
}

// Evaluate returns the elements of v, which depends on no input and draws no random number.
func Evaluate(v *Value) (Tensor, error) {
	out, err := Interpret(&Graph{Nodes: Ancestors(v), Outputs: []*Value{v}}, nil, 0, 0)
	if err != nil {
		return Tensor{}, err
	}
	return out[0].Convert(v.DType), nil
}

func interpreted(t Type) Type {
	if t.DType.IsFloat() {
		t.DType = F64
	}
	return t
}

// The interpreter keeps each element in a float64 word. That of an integer holds the
// bits of its int64, so the ops that only move elements need not know their type.

func intWord(x int64) float64 { return math.Float64frombits(uint64(x)) }
func wordInt(w float64) int64 { return int64(math.Float64bits(w)) }

// word returns the word of a number that d holds.
func word(d DType, x float64) float64 {
	if d.IsInt() {
		return intWord(int64(x))
	}
	return x
}

func wordsOf(t Tensor) []float64 {
	if t.DType.IsInt() {
		return lists.Tabulate(t.Len(), func(i int) float64 { return intWord(t.Int(i)) })
	}
	return t.Float64s()
}

func tensorOf(t Type, words []float64) Tensor {
	if !t.DType.IsInt() {
		return NewTensor(t, words)
	}
	out := NewTensor(t, nil)
	for i, w := range words {
		out.SetInt(i, wordInt(w))
	}
	return out
}

// onWords returns the meaning of an elementwise op on words of the type d.
func (op Op) onWords(d DType) func(x, y, z float64) float64 {
	if !d.IsInt() {
		return op.Scalar()
	}
	f, unused := op.Integer(), 64-8*d.Size()
	return func(x, y, z float64) float64 {
		return intWord(f(wordInt(x), wordInt(y), wordInt(z)) << unused >> unused)
	}
}

func (e *evaluator) node(n *Node, in [][]float64) ([][]float64, error) {
	switch d := defs[n.Op]; {
	case d.scalar != nil:
		x, y, z := in[0], in[min(1, len(in)-1)], in[len(in)-1]
		for i := 0; n.Out[0].DType.IsInt() && i < len(x); i++ {
			if n.Op == Div && wordInt(y[i]) == 0 || n.Op == Pow && wordInt(x[i]) == 0 && wordInt(y[i]) < 0 {
				return nil, ErrDivisionByZero
			}
		}
		f := n.Op.onWords(n.Out[0].DType)
		return [][]float64{lists.Tabulate(len(x), func(i int) float64 { return f(x[i], y[i], z[i]) })}, nil
	case d.walk != nil:
		w := d.walk(n)
		if w.Identity() {
			return in, nil
		}
		out := make([]float64, n.Out[0].Len())
		eachWalked(w, func(i, at int) { out[i] = in[0][at] })
		return [][]float64{out}, nil
	default:
		return d.eval(e, n, in)
	}
}

// eachWalked calls f with the position of each element of a view, and its position in the base.
// It counts indices and composes no layouts, since the interpreter is the judge of code that does.
func eachWalked(w layout.Walk, f func(i, at int)) {
	strides, at := Shape(w.From).Strides(), 0
	for axis, index := range w.Start {
		at += index * strides[axis]
	}
	index := make([]int, len(w.To))
	for i := range Shape(w.To).Len() {
		f(i, at)
		for axis := len(w.To) - 1; axis >= 0; axis-- {
			step := w.Along[axis].Step * strides[w.Along[axis].Axis]
			at += step
			if index[axis]++; index[axis] < w.To[axis] {
				break
			}
			index[axis] = 0
			at -= step * w.To[axis]
		}
	}
}
