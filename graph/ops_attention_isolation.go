package graph

import "math"

// isolation keeps sequences apart in a decomposed attention, where a weight of 0 times NaN would be NaN.
type isolation struct {
	*Builder
	seen *Value // nil without sequences
}

func (b *Builder) isolate(n *Node) isolation {
	if x := n.Extras(); x.Queries != nil {
		return isolation{b, b.Seen(n.In[4].Type, n.Attrs, x)}
	}
	return isolation{b, nil}
}

// hide zeroes the pairs that are not seen.
func (s isolation) hide(pairs *Value) *Value {
	if s.seen == nil {
		return pairs
	}
	return s.where(s.seen, pairs)
}

// overKeys is pairs·x, which each query sums over the keys that it sees.
func (s isolation) overKeys(pairs, x *Value) *Value {
	return s.sum(pairs, x, func(v *Value) *Value { return v })
}

// overQueries is pairsᵀ·x, which each key sums over the queries that see it.
func (s isolation) overQueries(pairs, x *Value) *Value {
	return s.sum(pairs, x, func(v *Value) *Value { return s.Transpose(v) })
}

// sum multiplies only the finite elements of x, and gives NaN where it should have taken another.
func (s isolation) sum(pairs, x *Value, orient func(*Value) *Value) *Value {
	if s.seen == nil {
		return s.Op(MatMul, orient(pairs), x)
	}
	finite := s.Scalar(Lt, s.Op(Abs, x), math.Inf(1))
	sums := s.Op(MatMul, orient(s.hide(pairs)), s.where(finite, x))
	return s.Op(Select, s.Op(MatMul, orient(s.seen), s.oneMinus(finite)), s.Fill(sums.Type, math.NaN()), sums)
}
