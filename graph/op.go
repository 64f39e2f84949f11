package graph

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Op names an operation.
type Op string

// Class is the family of an op. Passes ask for it, so none keeps a list of ops.
type Class uint8

const (
	Source      Class = iota + 1 // has no operands
	Elementwise                  // see Apply
	View                         // picks elements of its operand; see Node.Walk
	Composite                    // means its decomposition
	Other
	Collective // joins the ranks of a mesh
)

// Trait is a property that an op's definition declares. Passes ask for it, so a new op need not be added to their lists.
type Trait uint8

const (
	Fused      Trait = 1 << iota // a fusion rule makes it, and reports count it
	Multiplies                   // it holds a matmul, whose operands low precision rounds
	Attends                      // it has the operands and attributes of Attention
	Nonlinear                    // activation functions are made of it, or it holds one
	Compares                     // it tells how its operands are ordered, or their sign
	Quantizes                    // it casts to or from FP8, or finds the scale for that
	Fails                        // some values of its operands fail the run
)

// def is all that there is to know of an op.
type def struct {
	class  Class
	traits Trait
	arity  int    // -1 for one or more
	attrs  string // the names of the attributes that it may carry
	infer  func(in []Type, a *Attrs) ([]Type, error)

	// One of these gives the meaning. The interpreter prefers an eval to a decomposition.
	scalar    func(x, y, z float64) float64
	walk      func(n *Node) layout.Walk
	decompose func(b *Builder, n *Node) []*Value
	eval      func(e *evaluator, n *Node, in [][]float64) ([][]float64, error)

	// grad maps the results' gradients to the operands', with nil for zero. It
	// may skip what is not needed. Without it the decomposition is
	// differentiated, and an op that has neither has zero gradients.
	grad func(b *Builder, n *Node, dy []*Value, need []bool) []*Value

	shard  func(n *Node) *mesh.Rule // see Node.Sharding
	rounds DType                    // see Op.Rounds
}

// defs is filled by init functions: ops name each other in their gradients, so
// a literal would form an initialization cycle.
var defs = map[Op]*def{}

// def returns the op's definition, which is empty if there is no such op.
func (op Op) def() *def { return cmp.Or(defs[op], &undefined) }

var undefined def

// Class returns the op's family, or 0 if there is no such op.
func (op Op) Class() Class { return op.def().class }

// Has reports whether the op has a trait, or any of several.
func (op Op) Has(t Trait) bool { return op.def().traits&t != 0 }

// give adds a trait to ops that share the function which defined them.
func (t Trait) give(ops ...Op) {
	for _, op := range ops {
		defs[op].traits |= t
	}
}

// Ops lists the ops of a class, sorted by name.
func (c Class) Ops() []Op { return opsWhere(func(op Op) bool { return op.Class() == c }) }

// Ops lists the ops that have a trait, sorted by name.
func (t Trait) Ops() []Op { return opsWhere(func(op Op) bool { return op.Has(t) }) }

func opsWhere(keep func(Op) bool) []Op {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(defs)), func(op Op) bool { return !keep(op) })
}

// infer checks a use of op, and returns the types of its results.
func (op Op) infer(in []*Value, a *Attrs) ([]Type, error) {
	d := defs[op]
	switch {
	case d == nil:
		return nil, fmt.Errorf("there is no op %q", string(op))
	case d.arity >= 0 && len(in) != d.arity:
		return nil, fmt.Errorf("%s: want %d operands, got %d", op, d.arity, len(in))
	case d.arity < 0 && len(in) == 0 && op != Host:
		return nil, fmt.Errorf("%s: want at least one operand", op)
	case slices.Contains(in, nil):
		return nil, fmt.Errorf("%s: an operand is nil", op)
	}
	if err := a.only(d.attrs); err != nil {
		return nil, fmt.Errorf("%s: %w", op, err)
	}
	out, err := d.infer(typesOf(in), a)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", op, err)
	}
	for _, t := range out {
		if err := t.check(); err != nil {
			return nil, fmt.Errorf("%s: %w", op, err)
		}
	}
	return out, nil
}

// maxLen bounds a tensor's length, so that offsets in bytes cannot overflow.
const maxLen = 1 << 56

// maxRank keeps the work for each node constant.
const maxRank = 64

func (t Type) check() error {
	if !t.DType.valid() || t.DType.IsFloat() && t.DType.Size() < F32.Size() {
		return fmt.Errorf("a value cannot have the element type %v", t.DType)
	}
	if t.Rank() > maxRank {
		return fmt.Errorf("a tensor has at most %d axes, got %d", maxRank, t.Rank())
	}
	n := int64(1)
	for _, d := range t.Shape {
		if d < 1 || int64(d) > maxLen/n {
			return fmt.Errorf("the shape %v is empty or too large", t.Shape)
		}
		n *= int64(d)
	}
	return nil
}

func typesOf(values []*Value) []Type { return lists.Map(values, func(v *Value) Type { return v.Type }) }

// sameFloat is the shape rule of ops whose operands and result share one type.
func sameFloat(in []Type, _ *Attrs) ([]Type, error) {
	for _, t := range in {
		if !t.DType.IsFloat() || !t.Equal(in[0]) {
			return nil, fmt.Errorf("want floating-point operands of one type, got %v", in)
		}
	}
	return in[:1], nil
}

// checkAxes wants distinct axes of t, in ascending order; n of them if n is positive.
func checkAxes(t Type, axes []int, n int) error {
	if len(axes) == 0 || n > 0 && len(axes) != n {
		return fmt.Errorf("got %d axes", len(axes))
	}
	for i, axis := range axes {
		if axis < 0 || axis >= t.Rank() || i > 0 && axis <= axes[i-1] {
			return fmt.Errorf("want ascending axes of %v, got %v", t, axes)
		}
	}
	return nil
}

// unary adapts the gradient of an op with one result and one differentiable operand, its first.
func unary(f func(b *Builder, n *Node, dy *Value) *Value) func(*Builder, *Node, []*Value, []bool) []*Value {
	return func(b *Builder, n *Node, dy []*Value, _ []bool) []*Value { return []*Value{f(b, n, dy[0])} }
}

// passGradient is the gradient of an op that counts as the identity.
func passGradient(_ *Builder, _ *Node, dy []*Value, _ []bool) []*Value { return dy }
