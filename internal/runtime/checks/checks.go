// Package checks says how a run of a graph can fail, and what that would leave behind.
package checks

import (
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Range is what a node demands of a vector of I64.
type Range struct {
	Indices     *graph.Value
	Least, Most int64
	Ascending   bool
}

// Holds reports whether those indices pass.
func (r Range) Holds(indices []int64) bool {
	return !slices.ContainsFunc(indices, func(i int64) bool { return i < r.Least || i > r.Most }) && (!r.Ascending || slices.IsSorted(indices))
}

// rangesOf lists a node's demands, if they are all that can make it fail.
func rangesOf(n *graph.Node) (_ []Range, complete bool) {
	rows := func(table *graph.Value) int64 { return int64(table.Dim(n.Axes[0])) }
	switch {
	case n.Op == graph.Gather:
		return []Range{{Indices: n.In[1], Most: rows(n.In[0]) - 1}}, true
	case n.Op == graph.Scatter:
		return []Range{{Indices: n.In[1], Most: rows(n.Out[0]) - 1}}, true
	case n.Op == graph.Overwrite:
		return []Range{{Indices: n.In[2], Least: -1, Most: rows(n.In[0]) - 1}}, true
	case n.Op == graph.CheckLabels && n.Strict:
		return []Range{{Indices: n.In[0], Most: int64(n.Count) - 1}}, true
	case n.Op == graph.CheckLabels:
		return []Range{{Indices: n.In[0], Least: math.MinInt64, Most: int64(n.Count) - 1}}, true
	case n.Op.Has(graph.Attends) && n.Extras().Queries != nil:
		x, packed := n.Extras(), n.Extra&graph.Packed != 0
		return []Range{{x.Queries, 0, int64(n.In[0].Dim(2)), packed}, {x.Keys, 0, int64(n.In[1].Dim(2)), packed}}, true
	case (n.Op == graph.Div || n.Op == graph.Pow) && n.Out[0].DType.IsInt():
		y, constant := n.In[1].Uniform()
		return nil, constant && y > 0
	}
	return nil, !n.Op.Has(graph.Fails)
}

// MayFail reports whether some values of a node's operands fail the run.
func MayFail(n *graph.Node) bool {
	ranges, complete := rangesOf(n)
	return len(ranges) > 0 || !complete
}

// Forecast returns a graph with g's inputs that computes all the indices which g checks, and a Range for each
// output. A run of g succeeds if those hold. The graph is nil if no little work on the host can tell.
func Forecast(g *graph.Graph) (*graph.Graph, []Range, error) {
	var ranges []Range
	for _, n := range g.Nodes {
		more, complete := rangesOf(n)
		if !complete {
			return nil, nil, nil
		}
		ranges = append(ranges, more...)
	}
	ranges = lists.Unique(ranges)
	indices := lists.Map(ranges, func(r Range) *graph.Value { return r.Indices })
	if slices.ContainsFunc(graph.Ancestors(indices...), func(n *graph.Node) bool { return !isPlain(n) }) {
		return nil, nil, nil
	}
	forecast, err := graph.Build(func(b *graph.Builder) []*graph.Value { return part(b, g, indices) })
	return forecast, ranges, err
}

// mostForecast bounds the elements of each value in a forecast. Beyond it they are activations, not indices.
const mostForecast = 1 << 20

// isPlain reports whether a node is cheap, and gives the same on every device and in every run.
func isPlain(n *graph.Node) bool {
	switch n.Op {
	case graph.Input, graph.Fill, graph.Const, graph.Iota, graph.Concat, graph.Convert, graph.CheckLabels:
	default:
		if class := n.Op.Class(); class != graph.View && (class != graph.Elementwise || n.Out[0].DType == graph.F32) {
			return false
		}
	}
	return n.Out[0].Len() <= mostForecast
}

// part gives b the inputs of g, and returns its copies of some of g's values.
func part(b *graph.Builder, g *graph.Graph, values []*graph.Value) []*graph.Value {
	return b.Inline(&graph.Graph{Inputs: g.Inputs, Nodes: g.Nodes, Outputs: values}, b.InputsLike(g), nil)
}
