package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/serial"
	"github.com/fusegraph/fusegraph/internal/numerics/exact"
)

// usage is what the rest of the graph wants of a value.
type usage struct {
	users int  // counting through views, which cost nothing themselves
	store bool // some user needs it in memory
	exact bool // it must not be stored in a 16-bit type
	// sensitive values make a mask, a scale or an index, which rounding would
	// change the meaning of; so they and all that they are computed from are exact.
	sensitive bool
	// rounded counts the users that round it to format. If all do, it can be kept that way.
	rounded int
	format  graph.DType
	// ofMoments marks a function of the moments of columns, element by element. A loop computes that once for each of its columns.
	ofMoments bool
	// normalized marks the operand of such moments. Rounding it costs accuracy where its mean is large, so it is stored only to save loads.
	normalized bool
	known      bool // the other fields have their starting values
}

type usages struct {
	serial.Map[*graph.Value, usage]
	analysis *exact.Analysis
}

func (us *usages) of(v *graph.Value) *usage {
	u := us.At(v)
	if !u.known {
		u.known, u.exact = true, v.Len() == 1 || us.analysis.Value(v)
	}
	return u
}

func survey(g *graph.Graph) *usages {
	us := &usages{analysis: exact.Analyze(g)}
	for _, v := range g.Outputs {
		us.of(v).users++
		us.of(v).store = true
	}
	for _, n := range slices.Backward(g.Nodes) {
		result := us.of(n.Out[0])
		for i, v := range n.In {
			if !isElementwise(n) || slices.Index(n.In, v) == i { // in this order, since a concat may have thousands of operands
				us.of(v).note(n, i, result)
			}
		}
	}
	// Row statistics are few, and their rounding error would spread over whole rows.
	var statistic serial.Map[*graph.Value, bool]
	for _, n := range g.Nodes {
		derived := n.Op == graph.Reshape || isElementwise(n) || n.Op.Class() == graph.Collective
		if n.Op == graph.Moments || (n.Op == graph.Reshape || isElementwise(n)) && slices.ContainsFunc(n.In, func(v *graph.Value) bool { return us.At(v).ofMoments }) {
			for _, v := range n.Out {
				us.of(v).ofMoments, us.of(v).exact = true, true
			}
		}
		for _, v := range n.In {
			derived = derived && (statistic.Get(v) || v.Node.Op == graph.Fill)
		}
		if derived || isReduction(n.Op) {
			*statistic.At(n.Out[0]), us.of(n.Out[0]).exact = true, true
		}
	}
	return us
}

func (u *usage) roundedBy(users int, format graph.DType) {
	if users > 0 && (u.format == 0 || u.format == format) {
		u.rounded, u.format = u.rounded+users, format
	}
}

// note records that the value is operand i of n, whose first result is used as given.
func (u *usage) note(n *graph.Node, i int, result *usage) {
	u.users++
	switch class := n.Op.Class(); {
	case n.Origin == graph.ScaleFor:
		u.sensitive, result.exact = true, true
	case n.Op == graph.Moments:
		u.normalized = true
	case n.Op == graph.AbsMax, n.Op == graph.FiniteAbs:
	case n.Op == graph.Dequantize && i == 1 && n.In[1].Node.Op == graph.Broadcast && n.In[1].Node.In[0].Len() > 1:
		// A step can read several descales only from memory.
		u.store, u.exact = true, true
	case n.Op.Rounds() != 0:
		u.roundedBy(1, n.Op.Rounds())
	case class == graph.View:
		u.roundedBy(result.rounded, result.format)
		u.users += result.users - 1
		u.normalized = u.normalized || result.normalized
		u.store = u.store || result.store || n.Op == graph.Unfold
		// A block's scale is beyond the range of F16, and the error of a norm's factor would spread over a whole channel.
		u.exact = u.exact || result.exact && n.Out[0].Len() > 1 || n.Origin == graph.Quantize || n.Op == graph.Broadcast && n.Origin == graph.BatchNorm && n.In[0].Node.Op.Class() == graph.Elementwise
		u.sensitive = u.sensitive || result.sensitive
	case isElementwise(n) || isReduction(n.Op) || n.Op == graph.FirstMax || n.Op == graph.Concat || n.Op == graph.Pad:
		u.sensitive = u.sensitive || result.sensitive
		// Two kernels may round one formula differently, so equality is only
		// meaningful, as between a value and its maximum, for what was computed once.
		if (n.Op == graph.Eq || n.Op == graph.Ne) && n.In[1-i].Node.Op != graph.Fill {
			u.store, u.exact = true, true
		}
	case class == graph.Collective:
		u.store, u.exact, u.sensitive = true, u.exact || result.exact, u.sensitive || result.sensitive
	case n.Op == graph.Convert:
		u.sensitive = true
	case n.Op.Has(graph.Attends):
		x, v := n.Extras(), n.In[i]
		generated := v == x.Score || v == x.Slope // these become code in the kernel
		u.store = u.store || !generated
		u.sensitive = u.sensitive || generated || v == x.Sinks || i == scaleOperand || i == maskOperand
	default:
		u.store = true
	}
	u.exact = u.exact || u.sensitive
}
