package rules

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

var (
	lookup     = match.Op(graph.Gather, match.Any("table"), match.Any("indices")).As("lookup")
	normalizer = match.Any("normalizer")
	weighted   = match.Reshaped(match.Op(graph.Mul, match.Any("table"), match.Any("targets")))
)

// CrossEntropy recognizes the choice of one log-probability in each row. Log-probabilities
// that have other users stay for those, since the gradient of the choice then still needs no matrix of its own.
var CrossEntropy = []*match.Rule{
	lossRule(lookup, lookedUpLoss),
	lossRule(match.Op(graph.Sub, normalizer, match.Reshaped(lookup)), normalizedLoss),
	lossRule(match.Op(graph.Sub, match.Reshaped(lookup), normalizer), func(m *match.Match) *graph.Value {
		return negated(m.B, normalizedLoss(m))
	}),
	lossRule(match.Op(graph.ReduceSum, weighted), oneHotLoss),
	lossRule(match.Op(graph.ReduceSum, match.Op(graph.Neg, weighted)), func(m *match.Match) *graph.Value {
		return negated(m.B, oneHotLoss(m))
	}),
	// The logarithm was taken after the choice.
	simplify(string(graph.CrossEntropy),
		match.Op(graph.Log, match.Reshaped(match.Op(graph.Exp, match.Op(graph.Neg, match.OneOf(graph.CrossEntropy)).As("x")))),
		func(m *match.Match) *graph.Value { return m.B.Reshape(m.Value("x"), m.Root.Shape...) }),
}

func lossRule(p match.Pattern, rewrite func(*match.Match) *graph.Value) *match.Rule {
	return &match.Rule{Name: string(graph.CrossEntropy), Match: p, Rewrite: rewrite, Shared: true, Explains: true}
}

func negated(b *graph.Builder, x *graph.Value) *graph.Value {
	if x == nil {
		return nil
	}
	return b.Op(graph.Neg, x)
}

// scores is a function of each of the log-probabilities of some logits.
type scores struct {
	logits *graph.Value // with the classes on their last axis
	ops    []graph.Op   // that turn a row's loss into its label's score, in order
}

func (s scores) rows() int { return s.logits.Len() / s.cols() }
func (s scores) cols() int { return s.logits.Dim(-1) }

// at gives each row's score at its label.
func (s scores) at(m *match.Match, labels *graph.Value) *graph.Value {
	v := m.Fuse(m.B.Node(graph.CrossEntropy, graph.Attrs{}, m.B.Reshape(s.logits, s.rows(), s.cols()), labels), "")
	for _, op := range s.ops {
		v = m.B.Op(op, v)
	}
	return v
}

// scoresOf recognizes probabilities and their logarithms, perhaps negated.
func scoresOf(v *graph.Value) (s scores, ok bool) {
	v, _ = view.Peel(v, view.Reshapes)
	switch n := v.Node; n.Op {
	case graph.LogSoftmax, graph.Softmax:
		rows, _ := rowsOf(n)
		s = scores{n.In[0], []graph.Op{graph.Neg}}
		if n.Op == graph.Softmax {
			s.ops = append(s.ops, graph.Exp)
		}
		return s, rows[1] == v.Dim(-1) && rows[2] == 1
	case graph.Neg, graph.Log:
		if base, _ := view.Peel(n.In[0], view.Reshapes); base.Node.Op == graph.Neg {
			return s, false // which keeps the work for each node constant
		}
		s, ok = scoresOf(n.In[0])
		if n.Op == graph.Neg {
			return scores{s.logits, append(s.ops, graph.Neg)}, ok
		}
		ok = ok && slices.Contains(s.ops, graph.Exp)
		return scores{s.logits, []graph.Op{graph.Neg}}, ok
	case graph.Sub:
		x := logSumExpOf(columnOf(n.In[1], v.Dim(-1)), true)
		if x == nil || x.Dim(-1) != v.Dim(-1) || !sameElements(x, n.In[0]) {
			return s, false
		}
		return scores{uncentered(x), []graph.Op{graph.Neg}}, true
	}
	return s, false
}

// uncentered is x, or what x is a shift of, since the loss subtracts each row's maximum by itself.
func uncentered(x *graph.Value) *graph.Value {
	if y := unshifted(x, graph.Shape{x.Len() / x.Dim(-1), x.Dim(-1), 1}); y.Equal(x.Type) {
		return y
	}
	return x
}

func sameElements(x, y *graph.Value) bool {
	x, _ = view.Peel(x, view.Reshapes)
	y, _ = view.Peel(y, view.Reshapes)
	return x == y
}

// columnOf returns the value of which v repeats each element cols times, or nil.
func columnOf(v *graph.Value, cols int) *graph.Value {
	base, l := view.Of(v, view.Repetitions)
	if base.Len()*cols != v.Len() || !l.Equal(layout.Join(0, layout.Of(base.Len(), 1), layout.Of(cols, 0))) {
		return nil
	}
	return base
}

// logSumExpOf returns x if v, which may be nil, is log Σ exp(x) along x's last axis.
// If shifted, it may be so written: shift + log Σ exp(x - shift).
func logSumExpOf(v *graph.Value, shifted bool) *graph.Value {
	if v == nil {
		return nil
	}
	v, _ = view.Peel(v, view.Reshapes)
	if n := v.Node; n.Op == graph.Add && shifted {
		for i, shift := range n.In {
			d := logSumExpOf(n.In[1-i], false)
			if d == nil || d.Node.Op != graph.Sub {
				continue
			}
			if column := columnOf(d.Node.In[1], d.Dim(-1)); column != nil && sameElements(column, shift) {
				return d.Node.In[0]
			}
		}
	}
	if v.Node.Op != graph.Log {
		return nil
	}
	sum, _ := view.Peel(v.Node.In[0], view.Reshapes)
	if n := sum.Node; n.Op == graph.ReduceSum && n.In[0].Node.Op == graph.Exp && slices.Equal(n.Axes, []int{n.In[0].Rank() - 1}) {
		return n.In[0].Node.In[0]
	}
	return nil
}

func lookedUpLoss(m *match.Match) *graph.Value {
	s, ok := scoresOf(m.Value("table"))
	if !ok {
		return nil
	}
	return s.lookedUp(m)
}

// normalizedLoss is log Σ exp(x) less the label's logit.
func normalizedLoss(m *match.Match) *graph.Value {
	x := logSumExpOf(m.Value("normalizer"), true)
	if x == nil || !sameElements(x, m.Value("table")) {
		return nil
	}
	return scores{logits: uncentered(x)}.lookedUp(m)
}

func (s scores) lookedUp(m *match.Match) *graph.Value {
	table, indices := m.Value("table"), m.Value("indices")
	switch {
	case table.Shape[m.Value("lookup").Node.Axes[0]] != table.Len():
		return nil // whole rows or columns
	case indices.Len() != s.rows():
		return m.Decline("%d elements are taken from %d rows", indices.Len(), s.rows())
	}
	labels := labelsOfIndices(m, indices, s.cols())
	if labels == nil {
		return m.Decline("the indices are not known to take one element from each row, in order")
	}
	return m.B.Reshape(s.at(m, labels), m.Root.Shape...)
}

// oneHotLoss is a sum of scores, each times a target that is 1 at its row's label.
func oneHotLoss(m *match.Match) *graph.Value {
	n := m.Root.Node
	summed := n.In[0]
	s, ok := scoresOf(m.Value("table"))
	if !ok || slices.Contains(s.ops, graph.Exp) {
		return nil
	}
	last := summed.Rank() - 1
	along := summed.Dim(-1) == s.cols() && slices.Contains(n.Axes, last)
	if !along && m.Root.Len() > 1 {
		return nil
	}
	labels := labelsOfOneHot(m, m.Value("targets"), s.cols())
	if labels == nil {
		return nil
	}
	if !along {
		return m.B.Reshape(m.B.Reduce(graph.ReduceSum, s.at(m, labels), 0), m.Root.Shape...)
	}
	return m.B.Reduce(graph.ReduceSum, m.B.Reshape(s.at(m, labels), summed.Shape.With(last, 1)...), n.Axes...)
}
