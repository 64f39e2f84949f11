package graph

// Seed is the identity. It marks where a backward pass starts, so that FP16 can scale what follows.
const Seed Op = "seed"

func init() {
	defs[Seed] = &def{
		class: Composite, arity: 1, infer: sameFloat,
		decompose: func(_ *Builder, n *Node) []*Value { return n.In },
		grad:      unary(func(_ *Builder, _ *Node, dy *Value) *Value { return dy }),
	}
}
