package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// role is what a node does with a classifier's logits, or with what is computed from them.
type role uint8

const (
	outside role = iota

	// The results of these have the rows of the logits.
	wide       // with an element for each logit
	narrow     // with one element for each row
	transposed // wide, as a matmul's operand

	// The results of these are assembled from those of all blocks.
	byRows    // a matmul or a TopK along each row
	byColumns // a matmul whose columns are the rows
	summed    // a matmul that sums over the rows, such as the weight's gradient
	perClass  // a reduction of each column, such as the bias's gradient
	perRow    // a reduction of whole rows, and of several at once
	largest   // an AbsMax

	whole // it needs all rows at once
)

func (r role) inside() bool { return r >= wide && r <= transposed }

// maxStages bounds the times that logits are computed. A second time is for
// a gradient that needs the losses of all rows, as that of their sum's square does.
const maxStages = 2

// logits is the result of a matmul, with all that can be computed from it a block of rows at a time.
type logits struct {
	root       *graph.Node
	rows, cols int
	roles      map[*graph.Node]role
	// A member's stage is the pass over the blocks that computes it. Any
	// other node's is the number of passes that must end before it.
	stage   map[*graph.Node]int
	members [maxStages][]*graph.Node
}

// findLogits returns nil unless the result of the matmul g.Nodes[at] goes into a loss, and no node needs it whole.
func findLogits(g *graph.Graph, at int) *logits {
	root := g.Nodes[at]
	l := &logits{root: root, rows: root.Out[0].Dim(0), cols: root.Out[0].Dim(1), roles: map[*graph.Node]role{root: wide}, stage: map[*graph.Node]int{}}
	l.members[0] = []*graph.Node{root}
	classifies := false
	for _, n := range g.Nodes[at+1:] {
		r := l.roleOf(n)
		own, others := 0, 0 // the stages of its operands
		for _, v := range n.In {
			if from := l.roles[v.Node]; from.inside() {
				own = max(own, l.stage[v.Node])
			} else if from == outside {
				others = max(others, l.stage[v.Node])
			} else {
				others = max(others, l.stage[v.Node]+1)
			}
		}
		stage := max(own, others)
		if r == narrow && others > own && !l.reads(n, wide) {
			r = outside
		}
		switch {
		case r == whole, r != outside && stage >= maxStages:
			return nil
		case r != outside:
			l.roles[n], l.members[stage] = r, append(l.members[stage], n)
		case l.reads(n, narrow):
			stage = max(stage, own+1)
		}
		if stage > 0 {
			l.stage[n] = stage
		}
		classifies = classifies || r != outside && (n.Op == graph.Log || n.Op == graph.TopK || isLoss(n))
	}
	if !classifies || slices.ContainsFunc(g.Outputs, l.isWide) {
		return nil
	}
	return l
}

func (l *logits) isWide(v *graph.Value) bool {
	return l.roles[v.Node] == wide || l.roles[v.Node] == transposed
}

// reads reports whether an operand of n has the role.
func (l *logits) reads(n *graph.Node, r role) bool {
	return slices.ContainsFunc(n.In, func(v *graph.Value) bool { return l.roles[v.Node] == r })
}

func (l *logits) roleOf(n *graph.Node) role {
	out, pointwise := n.Out[0], n.Op.Class() == graph.Elementwise || n.Op == graph.Convert || n.Op == graph.Reshape
	switch {
	case !slices.ContainsFunc(n.In, l.isWide):
		return l.roleOfNarrow(n, pointwise)
	case n.Op == graph.MatMul:
		return l.roleOfMatMul(n)
	case n.Op == graph.AbsMax:
		return largest
	case l.reads(n, transposed), quantizes(n): // a scale may need every row
		return whole
	case pointwise:
		return wide
	case n.In[0].Rank() < 2 || n.In[0].Dim(-1) != l.cols:
		if isReduction(n.Op) && out.Len() == 1 {
			return perRow
		}
		return whole
	}
	switch last := n.In[0].Rank() - 1; {
	case n.Op == graph.CrossEntropy:
		return narrow
	case n.Op == graph.CrossEntropyGrad:
		return wide
	case n.Op == graph.TopK:
		return byRows
	case n.Op == graph.Transpose && last == 1:
		return transposed
	case !isReduction(n.Op):
		return whole
	case slices.Contains(n.Axes, last) && out.Len() == l.rows:
		return narrow
	case slices.Contains(n.Axes, last):
		return perRow
	case out.Len() == l.cols:
		return perClass
	}
	return whole
}

// roleOfNarrow is that of a node with no wide operand.
func (l *logits) roleOfNarrow(n *graph.Node, pointwise bool) role {
	switch out := n.Out[0]; {
	case !l.reads(n, narrow):
	case pointwise:
		return narrow
	case n.Op == graph.Broadcast && n.In[0].Dim(-1) == 1 && out.Dim(-1) == l.cols && out.Len() == l.rows*l.cols:
		return wide
	}
	return outside
}

func (l *logits) roleOfMatMul(n *graph.Node) role {
	x, y := n.In[0], n.In[1]
	left, right := l.roles[x.Node], l.roles[y.Node]
	switch {
	case x.Rank() != 2 || left.inside() && right.inside():
		return whole
	case left == wide && x.Dim(1) == l.cols:
		return byRows
	case right == transposed:
		return byColumns
	case left == transposed, right == wide && y.Dim(1) == l.cols:
		return summed
	}
	return whole
}
