package exact

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// origin tells a network's activations from other values.
type origin struct {
	mixed     bool // it depends on a matmul
	hidden    bool // it depends on a nonlinear function of a matmul
	rectified bool // a ReLU, a Max or an Abs takes it, so its sign only picks one of two pieces that meet
}

// trace finds the origin of n's results.
func (a *Analysis) trace(n *graph.Node) {
	var o origin
	for _, v := range n.In {
		f := a.facts.At(v)
		o.mixed, o.hidden = o.mixed || f.mixed, o.hidden || f.hidden
	}
	o.mixed = o.mixed || n.Op.Has(graph.Multiplies)
	o.hidden = o.hidden || o.mixed && n.Op.Has(graph.Compares|graph.Nonlinear)
	for _, v := range n.Out {
		a.facts.At(v).origin = o
	}
	switch n.Op {
	case graph.Activate, graph.Abs, graph.Max:
		a.facts.At(n.In[0]).rectified = true
	case graph.Mul, graph.Select:
		for _, v := range n.In {
			if z := signTested(v.Node); z != nil && slices.Contains(n.In, z) {
				a.facts.At(z).rectified = true
			}
		}
	}
}

// signTested returns the value whose sign is all that n asks for, or nil.
func signTested(n *graph.Node) *graph.Value {
	if n.Op == graph.Sign {
		return n.In[0]
	}
	if !n.Op.Has(graph.Compares) {
		return nil
	}
	for i, v := range n.In {
		if x, ok := v.Uniform(); ok && x == 0 {
			return n.In[1-i]
		}
	}
	return nil
}

// toleratesRounding reports whether a comparison only tests for NaN or Inf, or belongs to
// an activation function, a maximum of activations or the gradient of either.
func (a *Analysis) toleratesRounding(n *graph.Node) bool {
	if z := signTested(n); z != nil {
		return a.facts.At(z).mixed && a.facts.At(z).rectified
	}
	return n.In[0] == n.In[1] || slices.ContainsFunc(n.In, func(v *graph.Value) bool {
		x, constant := v.Uniform()
		extreme := slices.Contains([]graph.Op{graph.Max, graph.Min, graph.ReduceMax, graph.MaxPool}, viewed(v).Node.Op)
		return constant && math.Abs(x) >= math.MaxFloat32 || extreme && a.facts.At(v).mixed && (n.Op == graph.Eq || n.Op == graph.Ne)
	})
}

// maxViews keeps the work for each node constant.
const maxViews = 24

func viewed(v *graph.Value) *graph.Value {
	for i := 0; i < maxViews && v.Node.Op.Class() == graph.View; i++ {
		v = v.Node.In[0]
	}
	return v
}
