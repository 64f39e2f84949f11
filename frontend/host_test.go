package frontend_test

import (
	"fmt"
	"hash"
	"hash/fnv"
	"testing"

	"github.com/chewxy/hm"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/frontend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/optest"
)

// userOp is an op whose operands and result have one type.
type userOp struct {
	name     string
	arity    int
	do       func(in ...G.Value) (G.Value, error)
	symDiff  func(in G.Nodes, out, grad *G.Node) (G.Nodes, error)
	training bool
}

func (op *userOp) Arity() int { return op.arity }
func (op *userOp) Type() hm.Type {
	types := make([]hm.Type, op.arity+1)
	for i := range types {
		types[i] = hm.TypeVariable('a')
	}
	return hm.NewFnType(types...)
}
func (*userOp) InferShape(in ...G.DimSizer) (tensor.Shape, error) {
	return in[0].(tensor.Shape).Clone(), nil
}
func (op *userOp) Do(in ...G.Value) (G.Value, error) { return op.do(in...) }
func (*userOp) ReturnsPtr() bool                     { return false }
func (*userOp) CallsExtern() bool                    { return false }
func (*userOp) OverwritesInput() int                 { return -1 }
func (op *userOp) WriteHash(h hash.Hash)             { _, _ = fmt.Fprint(h, op.name) }
func (op *userOp) String() string                    { return op.name }
func (op *userOp) SetTraining(training bool) error   { op.training = training; return nil }
func (op *userOp) DiffWRT(n int) []bool              { return []bool{true, true}[:n] }
func (op *userOp) Hashcode() uint32 {
	h := fnv.New32a()
	op.WriteHash(h)
	return h.Sum32()
}

func (op *userOp) SymDiff(in G.Nodes, out, grad *G.Node) (G.Nodes, error) {
	return op.symDiff(in, out, grad)
}

// product multiplies into its first operand, which must therefore be a copy.
func product() *userOp {
	return &userOp{
		name: "product", arity: 2,
		do: func(in ...G.Value) (G.Value, error) { return tensor.Mul(in[0], in[1], tensor.UseUnsafe()) },
		symDiff: func(in G.Nodes, _, grad *G.Node) (G.Nodes, error) {
			return G.Nodes{must(G.HadamardProd(grad, in[1])), must(G.ApplyOp(product(), grad, in[0]))}, nil
		},
	}
}

// remembering squares its operand, and keeps it for a gradient op that has no other way to it.
func remembering(gradientName func() string) *userOp {
	var kept G.Value
	return &userOp{
		name: "remembering", arity: 1,
		do: func(in ...G.Value) (G.Value, error) {
			kept = in[0]
			return tensor.Mul(in[0], in[0])
		},
		symDiff: func(_ G.Nodes, _, grad *G.Node) (G.Nodes, error) {
			back := &userOp{name: gradientName(), arity: 1, do: func(in ...G.Value) (G.Value, error) {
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

func TestHostOpsDifferentiate(t *testing.T) {
	calls := 0
	for name, build := range map[string]func(x, w *G.Node) (*G.Node, error){
		"two operands":      func(x, w *G.Node) (*G.Node, error) { return G.ApplyOp(product(), x, w) },
		"one operand twice": func(x, w *G.Node) (*G.Node, error) { return G.Sub(must(G.ApplyOp(product(), x, x)), w) },
		"state in the op": func(x, w *G.Node) (*G.Node, error) {
			return G.ApplyOp(remembering(func() string { return "back" }), must(G.HadamardProd(x, w)))
		},
		"a gradient that replay cannot recognize": func(x, w *G.Node) (*G.Node, error) {
			return G.ApplyOp(remembering(func() string { calls++; return fmt.Sprint("back", calls) }), must(G.HadamardProd(x, w)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			k := optest.NewKit(G.Float64)
			x, w := k.Var(2, 3), k.Var(2, 3)
			cost := sumOf(must(build(must(G.Tanh(x)), w)))
			grad(t, cost, x, w)
			m := interpret(t, k.Graph, frontend.Options{})
			optest.Run(t, m)
			optest.Differences(t, m, cost, x, w)
		})
	}
}

func TestHostOpsFailWithErrors(t *testing.T) {
	for want, do := range map[string]func(...G.Value) (G.Value, error){
		"out of range": func(in ...G.Value) (G.Value, error) { return in[len(in)], nil },
		"promise":      func(...G.Value) (G.Value, error) { return G.NewF64(1), nil },
		"no value":     func(...G.Value) (G.Value, error) { return nil, nil },
		"cannot read":  func(in ...G.Value) (G.Value, error) { return pair{Value: in[0]}, nil },
	} {
		k := optest.NewKit(G.Float64)
		y := must(G.Exp(must(G.ApplyOp(&userOp{name: "faulty", arity: 1, do: do}, k.Data(3)))))
		wantError(t, interpret(t, k.Graph, frontend.Options{}).RunAll(), "faulty", want)
		if y.Value() != nil {
			t.Error("a failed run set a value")
		}
	}
}

// pair is how an op returns several results.
type pair struct {
	G.Value
	second G.Value
}

func TestHostOpsPassValuesOfTheirOwn(t *testing.T) {
	k := optest.NewKit(G.Float64)
	both := must(G.ApplyOp(&userOp{name: "both", arity: 1, do: func(in ...G.Value) (G.Value, error) {
		squares, err := tensor.Mul(in[0], in[0])
		return pair{in[0], squares}, err
	}}, k.Given([]float64{2, 3}, 2)))
	second := &userOp{name: "second", arity: 1, do: func(in ...G.Value) (G.Value, error) { return in[0].(pair).second, nil }}
	y := must(G.Neg(must(G.ApplyOp(second, both))))

	bytes := G.NodeFromAny(k.Graph, tensor.New(tensor.WithBacking([]uint8{1, 2})), G.WithName("bytes"))
	doubled := must(G.Add(bytes, bytes))

	m := interpret(t, k.Graph, frontend.Options{})
	optest.Run(t, m)
	optest.Same(t, "second", optest.Floats(t, y.Value()), []float64{-4, -9}, 0)
	if got := fmt.Sprint(doubled.Value().Data()); got != "[2 4]" || m.Count(graph.Host) != 4 {
		t.Errorf("got %s from %d host ops", got, m.Count(graph.Host))
	}
}

func TestHostOpsFollowEachMachine(t *testing.T) {
	k := optest.NewKit(G.Float64)
	op := &userOp{name: "modal", arity: 1}
	op.do = func(in ...G.Value) (G.Value, error) {
		if op.training {
			return tensor.Neg(in[0].(tensor.Tensor))
		}
		return in[0], nil
	}
	y := must(G.ApplyOp(op, k.Given([]float64{1, 2}, 2)))
	train, eval := interpret(t, k.Graph, frontend.Options{}), interpret(t, k.Graph, frontend.Options{Eval: true})
	check := func(m G.VM, sign float64) {
		t.Helper()
		optest.Run(t, m)
		optest.Same(t, "value", optest.Floats(t, y.Value()), []float64{sign, 2 * sign}, 0)
	}
	check(train, -1)
	check(eval, 1)
	check(train, -1)
	optest.Must(t, op.SetTraining(false))
	check(train, 1)
}
