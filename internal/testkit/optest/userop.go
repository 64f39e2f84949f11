package optest

import (
	"fmt"
	"hash"
	"hash/fnv"

	"github.com/chewxy/hm"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// UserOp is an op as users write them. Its operands and result have one type.
type UserOp struct {
	Name     string
	Operands int
	Forward  func(in ...G.Value) (G.Value, error)
	Backward func(in G.Nodes, out, grad *G.Node) (G.Nodes, error)
	Training bool
}

func (op *UserOp) Arity() int { return op.Operands }
func (op *UserOp) Type() hm.Type {
	types := make([]hm.Type, op.Operands+1)
	for i := range types {
		types[i] = hm.TypeVariable('a')
	}
	return hm.NewFnType(types...)
}
func (*UserOp) InferShape(in ...G.DimSizer) (tensor.Shape, error) {
	return in[0].(tensor.Shape).Clone(), nil
}
func (op *UserOp) Do(in ...G.Value) (G.Value, error) { return op.Forward(in...) }
func (*UserOp) ReturnsPtr() bool                     { return false }
func (*UserOp) CallsExtern() bool                    { return false }
func (*UserOp) OverwritesInput() int                 { return -1 }
func (op *UserOp) WriteHash(h hash.Hash)             { _, _ = fmt.Fprint(h, op.Name) }
func (op *UserOp) String() string                    { return op.Name }
func (op *UserOp) SetTraining(training bool) error   { op.Training = training; return nil }
func (op *UserOp) DiffWRT(n int) []bool              { return []bool{true, true}[:n] }
func (op *UserOp) Hashcode() uint32 {
	h := fnv.New32a()
	op.WriteHash(h)
	return h.Sum32()
}

func (op *UserOp) SymDiff(in G.Nodes, out, grad *G.Node) (G.Nodes, error) {
	return op.Backward(in, out, grad)
}

// product's gradient has both an op of Gorgonia's and one of the user's.
func product() *UserOp {
	return &UserOp{
		Name: "product", Operands: 2,
		Forward: func(in ...G.Value) (G.Value, error) { return tensor.Mul(in[0], in[1]) },
		Backward: func(in G.Nodes, _, grad *G.Node) (G.Nodes, error) {
			return G.Nodes{must(G.HadamardProd(grad, in[1])), must(G.ApplyOp(product(), grad, in[0]))}, nil
		},
	}
}

// Remembering squares its operand, and keeps it for a gradient op that has no other way to it.
func Remembering(gradientName func() string) *UserOp {
	var kept G.Value
	return &UserOp{
		Name: "remembering", Operands: 1,
		Forward: func(in ...G.Value) (G.Value, error) {
			kept = in[0].(*tensor.Dense).Clone().(*tensor.Dense)
			return tensor.Mul(in[0], in[0])
		},
		Backward: func(_ G.Nodes, _, grad *G.Node) (G.Nodes, error) {
			back := &UserOp{Name: gradientName(), Operands: 1, Forward: func(in ...G.Value) (G.Value, error) {
				half, err := tensor.Mul(in[0], kept)
				if err != nil {
					return nil, err
				}
				return tensor.Add(half, half)
			}}
			return G.Nodes{must(G.ApplyOp(back, grad))}, nil
		},
	}
}

func userCases() []Case {
	inTheMiddle := func(name string, f binary) Case {
		return Case{Name: "ApplyOp " + name, Host: true, Build: func(k *Kit) (node, error) {
			return G.Sin(must(f(must(G.Tanh(k.Var(2, 3))), k.Var(2, 3))))
		}}
	}
	return []Case{
		inTheMiddle("on two operands", func(x, w node) (node, error) { return G.ApplyOp(product(), x, w) }),
		inTheMiddle("on one operand twice", func(x, w node) (node, error) { return G.Sub(must(G.ApplyOp(product(), x, x)), w) }),
		inTheMiddle("with state", func(x, w node) (node, error) {
			return G.ApplyOp(Remembering(func() string { return "back" }), must(G.HadamardProd(x, w)))
		}),
	}
}
