package graph

import "github.com/fusegraph/fusegraph/internal/layout"

// Ops that mean no more than others do, but say how memory is to be used. Lowering makes them.
const (
	// Accumulate is an Add whose result takes the place of its first operand, and is never stored in 16 bits.
	Accumulate Op = "accumulate"
	// ScatterAdd takes a table and then the operands of a Scatter, and is the Accumulate of the table and that.
	ScatterAdd Op = "scatter_add"
	// Again is the identity. What follows it is computed anew for each Count, and not kept from an earlier time.
	Again Op = "again"
)

func init() {
	defs[Accumulate] = &def{
		class: Composite, arity: 2, infer: sameFloat,
		decompose: func(b *Builder, n *Node) []*Value { return []*Value{b.Op(Add, n.In...)} },
	}
	defs[ScatterAdd] = &def{
		class: Composite, traits: Fails, arity: 3, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) { return defs[Overwrite].infer(in, a) },
		decompose: func(b *Builder, n *Node) []*Value {
			return []*Value{b.Op(Add, n.In[0], b.With(Scatter, Attrs{Type: n.In[0].Type, Axes: n.Axes}, n.In[1:]...))}
		},
	}
	defs[Again] = &def{
		class: View, arity: 1, attrs: "count", shard: byPosition, grad: passGradient,
		infer: func(in []Type, _ *Attrs) ([]Type, error) { return in, nil },
		walk:  func(*Node) layout.Walk { return layout.Walk{} },
	}
}
