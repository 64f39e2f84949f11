package graph

// StopGradient is the identity, and passes no gradient.
const StopGradient Op = "stop_gradient"

func init() {
	defs[StopGradient] = &def{
		class: Composite, arity: 1, infer: sameFloat,
		decompose: func(_ *Builder, n *Node) []*Value { return n.In },
		grad:      func(*Builder, *Node, []*Value, []bool) []*Value { return nil },
	}
}
