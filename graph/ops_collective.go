package graph

import (
	"errors"
	"fmt"
	"slices"
)

// Collectives appear only in one rank's part of a graph that was partitioned
// over a mesh. Each joins the group of ranks that differ on the mesh axes in
// Attrs.Axes, taken in ascending order, and reads Attrs.Comm.
const (
	AllReduce Op = "all_reduce" // the sum of the group's operands, or with Comm.Max their maximum
	AllGather Op = "all_gather" // stacks the group's operands on a new first axis
	// ReduceScatter sums operands [Comm.Ranks, ...], and gives each member its own entry of the first axis.
	ReduceScatter Op = "reduce_scatter"
	// Exchange gives the operand of the member Comm.Shift places earlier, or zeros if there is none.
	Exchange Op = "exchange"
)

// Comm describes a collective.
type Comm struct {
	Ranks int // in the group
	Order int // every rank must run every collective, by ascending Order
	Shift int
	Max   bool
}

func collective(attrs string, result func(t Type, ranks int) (Type, error)) *def {
	return &def{
		class: Collective, arity: 1, attrs: "axes ranks order " + attrs,
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if a.Comm.Ranks < 2 || len(a.Axes) == 0 {
				return nil, fmt.Errorf("want mesh axes with 2 or more ranks, got %d on %v", a.Comm.Ranks, a.Axes)
			}
			t, err := result(in[0], a.Comm.Ranks)
			return []Type{t}, err
		},
		eval: func(*evaluator, *Node, [][]float64) ([][]float64, error) {
			return nil, errors.New("a collective has a value only on a mesh")
		},
		grad: unary(func(b *Builder, n *Node, _ *Value) *Value {
			b.Fail(fmt.Errorf("%s: a graph must be differentiated before it is partitioned", n.Op))
			return nil
		}),
	}
}

func init() {
	same := func(t Type, _ int) (Type, error) { return t, nil }
	defs[AllReduce] = collective("max", same)
	defs[Exchange] = collective("shift", same)
	defs[AllGather] = collective("", func(t Type, ranks int) (Type, error) {
		return Type{t.DType, slices.Concat(Shape{ranks}, t.Shape)}, nil
	})
	defs[ReduceScatter] = collective("", func(t Type, ranks int) (Type, error) {
		if t.Rank() == 0 || t.Dim(0) != ranks {
			return t, fmt.Errorf("want a first axis of size %d, got %v", ranks, t)
		}
		return Type{t.DType, t.Shape[1:]}, nil
	})
}
