package rules

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

var elementwise = match.OneOf(graph.Elementwise.Ops()...)

// Constants computes at compile time what no input affects. It never makes a
// constant larger than those it comes from: broadcasts and bands stay as they are.
var Constants = []*match.Rule{
	simplify("fold", match.Either(match.OneOf(graph.View.Ops()...), match.OneOf(graph.ReduceMax, graph.ReduceSum, graph.Concat, graph.Pad)), foldUniform),
	simplify("fold", match.Op(graph.Reshape, match.OneOf(graph.Const).As("x")), func(m *match.Match) *graph.Value {
		return m.B.Const(graph.Tensor{Type: m.Root.Type, Bytes: m.Value("x").Node.Data})
	}),
	simplify("fold", match.Either(elementwise, match.OneOf(graph.Convert, graph.ReduceMax, graph.ReduceSum, graph.Concat)), fold),
}

// foldUniform handles the ops that keep a tensor's elements equal, at any size.
func foldUniform(m *match.Match) *graph.Value {
	n := m.Root.Node
	x, ok := n.In[0].Uniform()
	differs := func(y float64) bool { return math.Float64bits(x) != math.Float64bits(y) }
	if !ok || n.Op == graph.Pad && differs(n.Value) {
		return nil
	}
	for _, v := range n.In[1:] {
		if y, uniform := v.Uniform(); !uniform || differs(y) {
			return nil
		}
	}
	if n.Op == graph.ReduceSum {
		x = held(m.Root.DType, held(m.Root.DType, x)*float64(n.In[0].Len()/m.Root.Len())+0) // no sum is -0
	}
	return m.B.Fill(m.Root.Type, x)
}

// held rounds x to a type, in which it may overflow.
func held(d graph.DType, x float64) float64 {
	return graph.NewTensor(graph.Type{DType: d}, []float64{x}).At(0)
}

// A small constant costs nothing to store, and a large one takes the interpreter too long.
const smallConstant, largeConstant = 64, 1 << 22

func fold(m *match.Match) *graph.Value {
	n := m.Root.Node
	stored := 0
	var uniform [3]float64
	for i, v := range n.In {
		base, _ := view.Peel(v, view.All)
		switch {
		case base.Node.Op == graph.Fill:
			uniform[min(i, 2)] = held(base.DType, base.Node.Value)
		case base.Node.Op == graph.Const && base.Len() <= max(4*v.Len(), smallConstant):
			stored += min(base.Len(), v.Len())
		default:
			return nil
		}
	}
	switch {
	case !m.Root.DType.IsFloat():
		return nil
	case stored == 0 && n.Op == graph.Convert:
		return m.B.Fill(m.Root.Type, held(m.Root.DType, uniform[0]))
	case stored == 0 && n.Op.Class() == graph.Elementwise:
		return m.B.Fill(m.Root.Type, held(m.Root.DType, graph.Apply(n.Op, uniform[0], uniform[1], uniform[2])))
	case max(m.Root.Len(), n.In[0].Len()) > min(max(stored, smallConstant), largeConstant):
		return nil
	}
	out, err := graph.Evaluate(m.Root)
	if err != nil {
		m.B.Fail(err)
	}
	return m.B.Const(out)
}
