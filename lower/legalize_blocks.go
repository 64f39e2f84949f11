package lower

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// maxBlocks bounds the steps, and so the time to compile them.
	maxBlocks = 32
	// Blocks have whole tiles of a GEMM's rows, if they have several.
	tileRows = 128
)

// cutLogits computes each large matrix of logits a block of rows at a time, with its loss and
// its gradients. It knows no spelling of a loss: only which ops keep rows apart.
func cutLogits(g *graph.Graph, opts plan.Options) (_ *graph.Graph, err error) {
	least := opts.Target.Traits().Block
	if least == (plan.RowBlock{}) || !has(g, graph.Log, graph.CrossEntropy, graph.CrossEntropyGrad, graph.TopK) {
		return g, nil
	}
	made := map[*graph.Node]bool{} // the matmuls of blocks
	for at := 0; err == nil && at < len(g.Nodes); at++ {
		n := g.Nodes[at]
		x := n.Out[0]
		if n.Op != graph.MatMul || x.Rank() != 2 || x.Dim(1) <= n.In[0].Dim(1) || made[n] {
			continue
		}
		size := x.DType.Size()
		if x.DType == graph.F32 {
			size = cmp.Or(opts.Storage, x.DType).Size()
		}
		if x.Len()*size <= least.Bytes {
			continue
		}
		if l := findLogits(g, at); l != nil && l.blockRows(least, size) < l.rows {
			g, err = l.cut(g, l.blockRows(least, size), made)
		}
	}
	return g, err
}

// blockRows shares the rows evenly among blocks that are about as large as the target wants.
func (l *logits) blockRows(least plan.RowBlock, size int) int {
	rows := least.Rows * graph.BF16.Size() / size // wider elements multiply more slowly
	if !slices.ContainsFunc(slices.Concat(l.members[:]...), func(n *graph.Node) bool { return l.roles[n] == summed }) {
		rows /= 2
	}
	ceil := func(a, b int) int { return (a + b - 1) / b }
	rows = ceil(l.rows, min(ceil(l.rows, max(rows, ceil(least.Bytes, l.cols*size))), maxBlocks))
	if rows > tileRows {
		rows = ceil(rows, tileRows) * tileRows
	}
	return rows
}

// blocks builds the graph in which logits are cut.
type blocks struct {
	*logits
	*graph.Builder
	image serial.Map[*graph.Value, *graph.Value] // of what exists whole
	made  map[*graph.Node]bool
}

func (l *logits) cut(g *graph.Graph, rows int, made map[*graph.Node]bool) (*graph.Graph, error) {
	// A stage runs where its first member stands, so all that it reads must come before that.
	follows := map[*graph.Node][]*graph.Node{}
	for stage, members := range l.members {
		for _, n := range members {
			for _, v := range n.In {
				if l.roles[v.Node] == outside || l.stage[v.Node] < stage {
					follows[members[0]] = append(follows[members[0]], v.Node)
				}
			}
		}
		for _, n := range members[min(1, len(members)):] {
			follows[n] = members[:1]
		}
	}
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		s, inputs := &blocks{logits: l, Builder: b, made: made}, b.InputsLike(g)
		for i, v := range g.Inputs {
			s.image.Set(v, inputs[i])
		}
		return b.Inline(reordered(g, follows), inputs, func(n *graph.Node, in []*graph.Value) (out []*graph.Value) {
			if stage := l.stage[n]; l.roles[n] == outside {
				copied := b.Copy(n, in)
				for i, v := range copied.Out {
					s.image.Set(n.Out[i], v)
				}
				if made[n] {
					made[copied] = true
				}
			} else if n == l.members[stage][0] {
				s.run(stage, rows)
			}
			for _, v := range n.Out {
				if l.isWide(v) { // nothing uses it
					out = append(out, b.Fill(v.Type, 0))
				} else {
					out = append(out, s.image.Get(v))
				}
			}
			return out
		})
	})
}

// run adds one pass over the blocks, and assembles its results.
func (s *blocks) run(stage, rows int) {
	parts := map[*graph.Value][]*graph.Value{}
	for first := 0; first < s.rows; first += rows {
		k := &block{s, stage, first, min(rows, s.rows-first), map[*graph.Value]*graph.Value{}}
		for _, n := range s.members[stage] {
			for _, v := range n.Out {
				if s.isWide(v) {
					continue
				}
				part := k.of(v)
				if sum := parts[v]; s.roles[n] == summed && sum != nil { // at once, so that the block's memory is free for the next
					s.Names = n.Names
					sum[0] = s.Op(graph.Accumulate, sum[0], part)
				} else {
					parts[v] = append(sum, part)
				}
			}
		}
	}
	for _, n := range s.members[stage] {
		for _, v := range n.Out {
			if s.Names = n.Names; !s.isWide(v) {
				s.image.Set(v, s.Reshape(s.assemble(n, parts[v]), v.Shape...))
			}
		}
	}
}

func (s *blocks) assemble(n *graph.Node, parts []*graph.Value) *graph.Value {
	switch s.roles[n] {
	case byColumns:
		return s.Concat(1, parts...)
	case perRow:
		x := n.In[0]
		if n.Out[0].Len() == 1 {
			return s.Reduce(n.Op, s.Concat(0, parts...), 0)
		}
		return s.Reduce(n.Op, s.Reshape(s.Concat(0, parts...), x.Shape.With(x.Rank()-1, 1)...), n.Axes...)
	case perClass, largest:
		combine, all := graph.Max, parts[0]
		if n.Op == graph.ReduceSum {
			combine = graph.Add
		}
		for _, part := range parts[1:] {
			all = s.Op(combine, all, part)
		}
		return all
	default:
		return s.Concat(0, parts...)
	}
}

// block is some rows in one pass. In it a wide value is a matrix, and a narrow one a column.
type block struct {
	*blocks
	pass, first, count int
	known              map[*graph.Value]*graph.Value
}

// of returns the block's part of a value of the original graph.
func (k *block) of(v *graph.Value) *graph.Value {
	if k.known[v] != nil {
		return k.known[v]
	}
	n, r := v.Node, k.roles[v.Node]
	part := graph.Type{DType: v.DType, Shape: graph.Shape{k.count, v.Len() / k.rows}}
	switch foreign := r == outside || !k.isWide(v) && k.stage[n] < k.pass; {
	case n.Op == graph.Fill:
		return k.Fill(part, n.Value)
	case foreign && (r != outside || !k.keepsRows(n)):
		return k.slice(k.Reshape(k.image.Get(v), k.rows, part.Dim(1)), 0)
	}
	for i, out := range k.compute(n) {
		k.known[n.Out[i]] = out
	}
	return k.known[v]
}

// keepsRows reports whether a node that does not depend on the logits works on values of their size, a row
// at a time, as the sum of a row's targets does. It is computed by blocks too, and so in the loss's own loop.
func (l *logits) keepsRows(n *graph.Node) bool {
	isMatrix := func(v *graph.Value) bool { return v.Len() == l.rows*l.cols && v.Dim(-1) == l.cols }
	switch out := n.Out[0]; {
	case n.Op.Class() == graph.Elementwise:
		return out.Len() == l.rows*l.cols && !quantizes(n)
	case n.Op == graph.Broadcast:
		return isMatrix(out) && n.In[0].Len() == l.rows && n.In[0].Dim(-1) == 1
	case isReduction(n.Op):
		return isMatrix(n.In[0]) && out.Len() == l.rows && out.Dim(-1) == 1
	}
	return n.Op == graph.Reshape
}

func (k *block) slice(v *graph.Value, axis int) *graph.Value {
	return k.Slice(v, axis, k.first, 1, k.count)
}

func (k *block) compute(n *graph.Node) []*graph.Value {
	in, attrs := k.operands(n), *n.Attrs
	switch r := k.roles[n]; {
	case n.Op == graph.Reshape:
		return in
	case n.Op == graph.Broadcast:
		attrs.Type.Shape = graph.Shape{k.count, k.cols}
	case n.Op == graph.Convert:
		attrs.Type.Shape = in[0].Shape
	case isReduction(n.Op) && r == perClass:
		attrs.Axes = []int{0}
	case isReduction(n.Op):
		attrs.Axes = []int{1}
	case isLoss(n):
		for i := 1; i < len(in); i++ {
			in[i] = k.Reshape(in[i], k.count)
		}
	}
	k.Names = n.Names
	node := k.Node(n.Op, attrs, in...)
	node.Origin, k.made[node] = n.Origin, true
	if n.Op == graph.CrossEntropy {
		return []*graph.Value{k.Reshape(node.Out[0], k.count, 1)}
	}
	return node.Out
}

func (k *block) operands(n *graph.Node) []*graph.Value {
	in := make([]*graph.Value, len(n.In))
	for i, v := range n.In {
		switch r := k.roles[n]; {
		case n.Op != graph.MatMul || k.isWide(v):
			in[i] = k.of(v)
		case r == summed:
			in[i] = k.slice(k.image.Get(v), 1-i)
		case n == k.root && i == 0:
			if in[i] = k.slice(k.image.Get(v), 0); k.pass > 0 {
				in[i] = k.With(graph.Again, graph.Attrs{Count: k.pass}, in[i])
			}
		default:
			in[i] = k.image.Get(v)
		}
	}
	return in
}
