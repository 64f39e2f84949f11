package recurrence

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// rewriter copies a graph. Unlike graph.Rewrite, it lets a replacement use values that come
// later, which it brings forward. None of those may depend on what is replaced.
type rewriter struct {
	*graph.Builder
	g       *graph.Graph
	images  serial.Map[*graph.Value, *graph.Value]
	users   serial.Map[*graph.Value, []*graph.Node] // an output's own node counts as one
	replace func(n *graph.Node) *graph.Value
}

func newRewriter(g *graph.Graph) *rewriter {
	r := &rewriter{g: g}
	for _, n := range g.Nodes {
		for _, v := range n.In {
			r.users.Set(v, append(r.users.Get(v), n))
		}
	}
	for _, v := range g.Outputs {
		r.users.Set(v, append(r.users.Get(v), v.Node))
	}
	return r
}

// run makes the copy. replace gives the new value of a node that has one result, or nil to keep the node.
func (r *rewriter) run(replace func(n *graph.Node) *graph.Value) (*graph.Graph, error) {
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		r.Builder, r.replace = b, replace
		for i, v := range b.InputsLike(r.g) {
			r.images.Set(r.g.Inputs[i], v)
		}
		for _, n := range r.g.Nodes {
			r.image(n.Out[0])
		}
		return lists.Map(r.g.Outputs, r.image)
	})
}

// image returns the copy of v.
func (r *rewriter) image(v *graph.Value) *graph.Value {
	if w := r.images.Get(v); w != nil {
		return w
	}
	n := v.Node
	defer r.named(n)()
	if w := r.replace(n); w != nil {
		r.images.Set(v, w)
		return w
	}
	copied := r.Copy(n, lists.Map(n.In, r.image))
	copied.Origin = n.Origin
	for i, w := range copied.Out {
		r.images.Set(n.Out[i], w)
	}
	return copied.Out[v.Index]
}

// named gives new nodes the names of the given ones, until its result is called.
func (r *rewriter) named(nodes ...*graph.Node) (restore func()) {
	before := r.Names
	if r.Names = nodes[0].Names; len(nodes) > 1 {
		r.Names = lists.Unique(slices.Concat(lists.Map(nodes, func(n *graph.Node) []string { return n.Names })...))
	}
	return func() { r.Names = before }
}

func (r *rewriter) private(v *graph.Value) bool { return len(r.users.Get(v)) == 1 }

// terms returns the operands of the tree of sums that ends in n. It returns nil below the top of a tree, so that each is walked once.
func (r *rewriter) terms(n *graph.Node) []*graph.Value {
	if users := r.users.Get(n.Out[0]); n.Op != graph.Add || !n.Out[0].DType.IsFloat() || len(users) == 1 && users[0].Op == graph.Add && users[0] != n {
		return nil
	}
	var found []*graph.Value
	var walk func(n *graph.Node)
	walk = func(n *graph.Node) {
		for _, v := range n.In {
			if v.Node.Op == graph.Add && r.private(v) {
				walk(v.Node)
			} else {
				found = append(found, v)
			}
		}
	}
	walk(n)
	return found
}

// regrouped returns the sum of the groups, of which join may give each as one value, or nil if it gives none.
func (r *rewriter) regrouped(groups [][]*graph.Value, join func(group []*graph.Value) *graph.Value) *graph.Value {
	var joined, rest []*graph.Value
	for _, group := range groups {
		var v *graph.Value
		if len(group) >= MinSteps {
			v = join(group)
		}
		if v != nil {
			joined = append(joined, v)
		} else {
			rest = append(rest, group...)
		}
	}
	if joined == nil {
		return nil
	}
	sum := joined[0]
	for _, v := range slices.Concat(joined[1:], lists.Map(rest, r.image)) {
		sum = r.Op(graph.Add, sum, v)
	}
	return sum
}

// concat stacks new values of one length along a first axis.
func (r *rewriter) concat(values []*graph.Value, shape graph.Shape) *graph.Value {
	// Each step's copy has the concatenation's names, so those must be few.
	defer func(names []string) { r.Names = names }(r.Names)
	r.Names = r.Names[:min(len(r.Names), 1)]
	part := shape
	if len(shape) == 0 {
		part = graph.Shape{1}
	}
	parts := lists.Map(values, func(v *graph.Value) *graph.Value { return r.Reshape(v, part...) })
	return r.Reshape(r.Concat(0, parts...), stacked(len(values), shape)...)
}

// stacked is the shape of n tensors in one.
func stacked(n int, shape graph.Shape) graph.Shape { return slices.Concat(graph.Shape{n}, shape) }

// merged makes one axis of x's first two.
func merged(b *graph.Builder, x *graph.Value) *graph.Value {
	return b.Reshape(x, stacked(x.Dim(0)*x.Dim(1), x.Shape[2:])...)
}

func nodesOf(values []*graph.Value) []*graph.Node {
	return lists.Map(values, func(v *graph.Value) *graph.Node { return v.Node })
}

// operandsOf lists the i-th operand of each node.
func operandsOf(nodes []*graph.Node, i int) []*graph.Value {
	return lists.Map(nodes, func(n *graph.Node) *graph.Value { return n.In[i] })
}

func older(v, w *graph.Value) int { return v.Compare(w) }
