package probe

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

// field describes a value as a function of each element of a view of one leaf,
// such as (1 - keep) * -1e9 repeated over heads.
type field struct {
	leaf *graph.Value
	layout.Affine
	steps []step // outermost first
}

// step is an elementwise op whose operands are constants or the value so far.
type step struct {
	op        graph.Op
	constants [3]float64
	varies    [3]bool
}

func (f field) String() string { return fmt.Sprint(f.Affine, f.steps) }

func (f field) apply(x float64) float64 {
	for _, s := range slices.Backward(f.steps) {
		in := s.constants
		for i := range in {
			if s.varies[i] {
				in[i] = x
			}
		}
		x = graph.Apply(s.op, in[0], in[1], in[2])
	}
	return x
}

// maskNumbers are those that turn a tensor of ones and zeros into a mask.
var maskNumbers = Numbers{"mask", func(x float64) bool { return x == 0 || math.Abs(x) == 1 || math.Abs(x) >= -Underflows }}

// trace follows v back to the first value that is neither a view nor a function of a single tensor.
func (o *Oracle) trace(v *graph.Value) (f field, ok bool) {
	var views view.Chain
	for range 2 * maxDepth {
		base, chain := view.Peel(v, view.All)
		v, views = base, views.After(chain...)
		if n := v.Node; n.Op == graph.Convert && v.DType.IsFloat() && n.In[0].DType != graph.F64 {
			v = n.In[0]
			continue
		}
		s, operand := o.unwrap(v.Node)
		if operand == nil {
			break
		}
		v, f.steps = operand, append(f.steps, s)
	}
	f.leaf = v
	f.Affine, ok = views.Layout(v)
	return f, ok
}

// unwrap returns n as a step, and the operand that varies, if it has just one.
func (o *Oracle) unwrap(n *graph.Node) (s step, varying *graph.Value) {
	if n.Op.Class() != graph.Elementwise || n.Out[0].DType.IsInt() {
		return s, nil
	}
	spread := -1
	for _, v := range n.In {
		if size := view.Extent(v).Len(); size > spread && v.Node.Op != graph.Fill {
			varying, spread = v, size
		}
	}
	s.op = n.Op
	for i, v := range n.In {
		if s.varies[i] = v == varying; s.varies[i] {
			continue
		}
		known := view.Extent(v).Len() == 1
		if known {
			s.constants[i], known = o.Uniform(v, maskNumbers)
		}
		if !known {
			return s, nil
		}
	}
	return s, varying
}

// Limits on a constant expression that is computed only to be looked at.
const (
	maxConstantNodes    = 32
	maxConstantElements = 1 << 22
)

// computed returns the value of an expression of constants, such as a mask that
// compares positions. Folding leaves those alone, as they repeat their operands.
func computed(v *graph.Value) (graph.Tensor, bool) {
	seen := map[*graph.Node]bool{}
	var unfit func(*graph.Value) bool
	unfit = func(v *graph.Value) bool {
		n := v.Node
		if seen[n] {
			return false
		}
		seen[n] = true
		class := n.Op.Class()
		pure := class == graph.Elementwise || class == graph.View || slices.Contains([]graph.Op{graph.Const, graph.Fill, graph.Iota, graph.Convert}, n.Op)
		return !pure || len(seen) > maxConstantNodes || v.Len() > maxConstantElements || slices.ContainsFunc(n.In, unfit)
	}
	if unfit(v) {
		return graph.Tensor{}, false
	}
	t, err := graph.Evaluate(v)
	return t, err == nil
}
