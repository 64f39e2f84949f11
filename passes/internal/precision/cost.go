package precision

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// minGain, in microseconds, is the least that is worth FP8's error.
const minGain = 1.0

// choose settles which sites keep 16 bits.
func (s *survey) choose() {
	for _, t := range s.sites {
		if t.kept = cmp.Or(t.kept, s.obstacle(t)); t.kept == "" && !s.Force && !t.explicit() {
			t.kept = s.handicap(t)
		}
	}
	s.optOut()
	// Sites share the cost of a cast, so each that drops out raises the others' shares.
	for dropped := !s.Force; dropped; {
		dropped = false
		users := map[*graph.Value]float64{}
		chosen := slices.DeleteFunc(slices.Clone(s.sites), func(t *site) bool { return t.kept != "" })
		for _, t := range chosen {
			for _, o := range t.operands {
				users[o.root]++
			}
		}
		for _, t := range chosen {
			gain, cost := s.gain(t), 0.0
			for _, o := range t.operands {
				cost += s.castTime(o.root, t) / users[o.root]
			}
			switch {
			case t.explicit() || gain >= cost+minGain:
			case gain < 0 && s.inBlocks(t):
				t.kept, dropped = fmt.Sprintf("the %s has no MXFP8 instruction, and would be slower", s.Cost.Card), true
			default:
				t.kept, dropped = fmt.Sprintf("on an %s FP8 would save about %.1f µs, and its casts take %.1f µs", s.Cost.Card, max(gain, 0), cost), true
			}
		}
	}
}

// explicit reports whether the user's graph has quantized all the site's operands.
func (t *site) explicit() bool {
	return len(t.operands) > 0 && !slices.ContainsFunc(t.operands, func(o operand) bool { return !explicit(o.root) })
}

// obstacle says why a site cannot run in FP8.
func (s *survey) obstacle(t *site) string {
	n := t.node
	switch {
	case n.Op.Convolves() || n.Origin.Convolves() || slices.ContainsFunc(t.operands, func(o operand) bool { return o.root.Node.Op == graph.Unfold }):
		return "convolutions have no FP8 kernel"
	case t.explicit():
	case s.exact.MatMul(n):
		return "its result is an angle, or is compared"
	case n.Op != graph.Attention:
		if k := n.In[0].Dim(-1); s.Blocks && k%plan.Block != 0 {
			return fmt.Sprintf("MXFP8 needs a multiple of %d terms in each sum, and it has %d", plan.Block, k)
		}
	case max(n.In[0].Dim(3), n.In[2].Dim(3)) > graph.MaxHeadSize:
		return fmt.Sprintf("its heads are wider than %d", graph.MaxHeadSize)
	case slices.ContainsFunc(t.operands, func(o operand) bool { return explicit(o.root) }):
		return "some of its operands are quantized already, and are read as they are"
	case n.Extra&graph.Packed != 0:
		return "packed sequences would share a head's scale in the kernel"
	case masked(n):
		return "keys that its mask hides would count in a head's scale in the kernel; give lengths instead"
	}
	return ""
}

// masked reports whether an attention has a mask, or a score function that may work as one.
func masked(n *graph.Node) bool {
	seen := map[*graph.Value]bool{}
	var hides func(v *graph.Value) bool
	hides = func(v *graph.Value) bool {
		// What is the same for all keys, as a slope or a length is, cannot hide some of them.
		if seen[v] || v.Node.Op == graph.Broadcast && v.Node.In[0].Dim(-1) == 1 {
			return false
		}
		seen[v] = true
		switch op := v.Node.Op; {
		case op == graph.Score, op == graph.Iota, op == graph.Fill:
			return false
		case op == graph.Broadcast, op.Class() == graph.Elementwise && op != graph.Select:
			return slices.ContainsFunc(v.Node.In, hides)
		}
		return true
	}
	score := n.Extras().Score
	return hides(n.In[4]) || score != nil && hides(score)
}

// handicap says why a site would miss the fast FP8 kernels.
func (s *survey) handicap(t *site) string {
	n := t.node
	if s.Cost.Emulated {
		return "FP8 is no faster on this card"
	}
	if n.Op != graph.Attention {
		return ""
	}
	q, keys := n.In[0], n.In[1].Dim(2)
	lo, hi := n.Window.Bounds(q.Dim(2), keys)
	switch seen := min(hi-lo+1, keys); {
	case seen < s.Cost.MinKeys:
		return fmt.Sprintf("a query sees at most %d keys, and FP8 is faster only from %d", seen, s.Cost.MinKeys)
	case q.Dim(2) < s.Cost.MinQueries:
		return fmt.Sprintf("it has %d queries, and FP8 is faster only from %d", q.Dim(2), s.Cost.MinQueries)
	case q.Dim(3) < s.Cost.MinHead || q.Dim(3)%s.Cost.RowAlignment != 0 || n.In[2].Dim(3)%s.Cost.RowAlignment != 0:
		return fmt.Sprintf("FP8 is faster only for head sizes from %d that are multiples of %d", s.Cost.MinHead, s.Cost.RowAlignment)
	case n.Drop.Random():
		return "with dropout the random draws set its speed, not the matmuls"
	}
	return ""
}

// gain is the time that FP8 operands save a site, in microseconds.
func (s *survey) gain(t *site) float64 {
	n := t.node
	work, wide, narrow := 2*float64(n.Out[0].Len())*float64(n.In[0].Dim(-1)*(len(t.operands)-1)), s.Cost.GEMM16, s.Cost.GEMM8
	extra := 0.0
	if s.inBlocks(t) {
		narrow = s.Cost.GEMMInBlocks
	} else if n.Op == graph.Attention {
		q, v := n.In[0], n.In[2]
		work, wide, narrow = 2*float64(q.Dim(0)*q.Dim(1)*(q.Dim(3)+v.Dim(3)))*visiblePairs(n.Window, q.Dim(2), v.Dim(2)), s.Cost.Attention16, s.Cost.Attention8
		// The kernel has a launch that shifts K and V to one scale a head, one that transposes V, and one for heads that span too much.
		extra = 3*s.Cost.Launch + 2*float64(n.In[1].Len()+2*v.Len())/s.Cost.Bandwidth
	}
	read, written := 0.0, 2*float64(n.Out[0].Len())
	for i, o := range t.operands {
		read += float64(min(o.root.Len(), n.In[i].Len()))
	}
	return max(work/wide, (2*read+written)/s.Cost.Bandwidth) - max(work/narrow, (read+written)/s.Cost.Bandwidth) - extra
}

func visiblePairs(w *graph.Window, queries, keys int) (pairs float64) {
	lo, hi := w.Bounds(queries, keys)
	for i := range queries {
		pairs += float64(max(0, min(i+hi, keys-1)-max(i+lo, 0)+1))
	}
	return pairs
}

// castTime is what quantizing v for a site adds to a run, in microseconds.
func (s *survey) castTime(v *graph.Value, t *site) float64 {
	pass := func(bytesEach int) float64 {
		return s.Cost.Launch + float64(v.Len())*float64(bytesEach)/s.Cost.Bandwidth
	}
	time := 0.0
	if s.training && t.node.Op == graph.Attention { // the backward kernel reads a dequantized copy
		time += pass(3)
	}
	if s.mixesRows(t) {
		if v == t.operands[1].root { // two passes find the balance
			time += 2 * pass(2)
		}
	} else if i, _ := s.input(v); explicit(v) || s.invariant(v) && !s.trained[i] && !s.Recasts {
		return time
	}
	if t.node.Op == graph.Attention {
		return time + pass(3)
	}
	if s.training { // a transposed copy
		time += pass(1) - s.Cost.Launch
	}
	// A gradient that a loop or an epilogue computes gets its maximum on the way, and rows and blocks need no pass for theirs.
	source := viewed(v).Node.Op
	fuses := source.Class() != graph.Source && !source.Has(graph.Attends) && source != graph.Gather && source != graph.Concat
	if backward := s.backward(t); backward && fuses || !backward && v == t.operands[0].root || s.inBlocks(t) {
		return time + pass(3)
	}
	return time + pass(2) + pass(3)
}
