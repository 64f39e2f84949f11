package graph

import (
	"fmt"

	"github.com/fusegraph/fusegraph/internal/philox"
)

type evaluator struct{ random philox.State }

// Eval runs g in float64, whatever its element types, with the random numbers
// of the given seed and run. It defines what a graph means, and is not fast.
// The results may share memory with the inputs and with each other.
func Eval(g *Graph, inputs [][]float64, seed, run uint64) ([][]float64, error) {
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
		if len(inputs[i]) != v.Len() {
			return nil, fmt.Errorf("input %d %q of type %v got %d elements", i, v.Node.Names, v.Type, len(inputs[i]))
		}
		values[v] = inputs[i]
	}
	lookup := func(vs []*Value) [][]float64 {
		out := make([][]float64, len(vs))
		for i, v := range vs {
			out[i] = values[v]
		}
		return out
	}
	e := &evaluator{philox.State{Seed: seed, Run: run}}
	for _, n := range g.Nodes {
		out, err := e.node(n, lookup(n.In))
		if err != nil {
			return nil, fmt.Errorf("node %q: %s: %w", n.Names, n.Op, err)
		}
		for i, v := range n.Out {
			values[v] = out[i]
		}
	}
	return lookup(g.Outputs), nil
}

func (e *evaluator) node(n *Node, in [][]float64) ([][]float64, error) {
	switch d := defs[n.Op]; {
	case d.scalar != nil:
		x, y, z := in[0], in[min(1, len(in)-1)], in[len(in)-1]
		return [][]float64{tabulate(len(x), func(i int) float64 { return d.scalar(x[i], y[i], z[i]) })}, nil
	case d.walk != nil:
		out := make([]float64, n.Out[0].Len())
		start, along := d.walk(n)
		eachWalked(n.Out[0].Shape, n.In[0].Shape, start, along, func(i, at int) { out[i] = in[0][at] })
		return [][]float64{out}, nil
	default:
		return d.eval(e, n, in)
	}
}

func passThrough(_ *evaluator, _ *Node, in [][]float64) ([][]float64, error) { return in, nil }

func tabulate(n int, at func(i int) float64) []float64 {
	out := make([]float64, n)
	for i := range out {
		out[i] = at(i)
	}
	return out
}

// eachWalked calls f with the position of each element of a view, and its position in the base.
func eachWalked(view, base Shape, start []int, along []Along, f func(i, at int)) {
	strides, at := base.Strides(), 0
	for axis, index := range start {
		at += index * strides[axis]
	}
	index := make([]int, len(view))
	for i := range view.Len() {
		f(i, at)
		for axis := len(view) - 1; axis >= 0; axis-- {
			step := along[axis].Step * strides[along[axis].Axis]
			at += step
			if index[axis]++; index[axis] < view[axis] {
				break
			}
			index[axis] = 0
			at -= step * view[axis]
		}
	}
}
