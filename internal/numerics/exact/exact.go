// Package exact finds the float32 values that low precision must leave alone.
//
// Rounding a weight or an activation is a small relative error. Rounding an angle,
// an id or a position gives another one. A value is known for one of those by what
// it feeds: a sine, a comparison, a rounding to whole numbers, code on the host, a
// difference or power of inputs, or an output that it reaches unchanged.
package exact

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// need is how far back from a value float32 must be kept.
type need uint8

const (
	none need = iota
	// toHiddenLayers reaches back through all but the matmuls that read a hidden
	// layer. Those are the network itself, whose error the user has accepted.
	toHiddenLayers
	// throughMatMul also takes in the nearest matmuls, whatever they read. An angle's
	// error is absolute, so even that of a hidden layer's last rounding counts.
	throughMatMul
)

type fact struct {
	origin
	need  need
	moved bool // see moves
	whole bool // it is computed from ids or positions by arithmetic that keeps whole numbers whole
	column
	sum    bool // it is a running sum, or a term of one
	matmul bool // it is the result of a matmul that must multiply in float32
}

// Analysis is what must stay float32 in one graph, which may hold composite ops.
type Analysis struct {
	facts serial.Map[*graph.Value, fact]
}

// Value reports whether v must be stored in float32.
func (a *Analysis) Value(v *graph.Value) bool {
	f := a.facts.At(v)
	return f.need != none || f.whole || f.loss || f.sum
}

// MatMul reports whether n must multiply in true float32: not in TF32, 16 or 8 bits.
func (a *Analysis) MatMul(n *graph.Node) bool { return a.facts.At(n.Out[0]).matmul }

// Analyze takes linear time.
func Analyze(g *graph.Graph) *Analysis {
	a := &Analysis{}
	for _, v := range g.Inputs {
		a.facts.At(v).moved = true
	}
	for _, n := range g.Nodes {
		a.trace(n)
		a.markSums(n)
		a.facts.At(n.Out[0]).moved = a.moves(n)
	}
	for _, v := range g.Outputs {
		if f := a.facts.At(v); f.moved && v.DType.IsFloat() {
			f.need = throughMatMul
		}
	}
	for _, n := range slices.Backward(g.Nodes) {
		wanted := a.operandsNeed(n)
		for _, v := range n.In {
			if f := a.facts.At(v); v.DType.IsFloat() {
				f.need = max(f.need, wanted)
			}
		}
	}
	for _, v := range g.Inputs {
		a.facts.At(v).whole = a.Value(v)
	}
	for _, n := range g.Nodes {
		a.facts.At(n.Out[0]).whole = a.givesWhole(n)
	}
	for _, v := range g.Outputs { // the same numbers, in another shape
		a.facts.At(v).whole = a.Value(v) || a.Value(viewed(v))
	}
	return a
}

func (a *Analysis) operandsNeed(n *graph.Node) need {
	result := a.facts.At(n.Out[0])
	switch {
	case quantizes(n), n.Op.Has(graph.Attends):
		return none
	case n.Op == graph.Sin, n.Op == graph.Cos:
		return throughMatMul
	case n.Op.Has(graph.Compares) && a.toleratesRounding(n):
		return none
	case n.Op.Has(graph.Compares), n.Op == graph.Floor, n.Op == graph.Ceil, n.Op == graph.Host, n.Op == graph.TopK,
		n.Op == graph.Convert && !n.Out[0].DType.IsFloat():
		return toHiddenLayers
	case a.magnifies(n):
		return toHiddenLayers
	case n.Op.Has(graph.Multiplies):
		hidden := slices.ContainsFunc(n.In, func(v *graph.Value) bool { return a.facts.At(v).hidden })
		if result.matmul = result.need == throughMatMul || result.need != none && !hidden; !result.matmul {
			return none
		}
		return toHiddenLayers
	}
	return result.need
}

// quantizes reports whether n is part of a cast to FP8, whose operand is rounded on purpose.
func quantizes(n *graph.Node) bool {
	return n.Op.Rounds() != 0 || n.Op.Has(graph.Quantizes) || n.Origin.Has(graph.Quantizes)
}

// givesWhole lets the next ids or positions, which may only be an output, stay as exact as those they come from.
func (a *Analysis) givesWhole(n *graph.Node) bool {
	switch n.Op {
	case graph.Iota, graph.Floor, graph.Ceil:
		return true
	case graph.Convert:
		return n.In[0].DType.IsInt() || a.facts.At(n.In[0]).whole
	case graph.Gather:
		return a.facts.At(n.In[0]).whole
	case graph.Add, graph.Sub, graph.Mul, graph.Neg, graph.Abs, graph.Max, graph.Min, graph.Select,
		graph.ReduceSum, graph.ReduceMax, graph.Concat, graph.Pad:
	default:
		if class := n.Op.Class(); class != graph.View && class != graph.Collective {
			return false
		}
	}
	found := false
	for _, v := range n.In {
		switch op := viewed(v).Node.Op; {
		case a.facts.At(v).whole:
			found = true
		case op != graph.Fill && op != graph.Const && !op.Has(graph.Compares):
			return false
		}
	}
	return found
}
