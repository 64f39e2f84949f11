package frontend_test

import (
	"fmt"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

// The seed of a Sum is constant, so only the importer can keep the gradient op after the forward one.
func TestHostGradientsRunAfterTheirOp(t *testing.T) {
	calls := 0
	for name, gradientName := range map[string]func() string{
		"recognized":     func() string { return "back" },
		"not recognized": func() string { calls++; return fmt.Sprint("back", calls) },
	} {
		t.Run(name, func(t *testing.T) {
			k := optest.NewKit(G.Float64)
			x := k.Var(2, 3)
			cost := sumOf(must(G.ApplyOp(optest.Remembering(gradientName), must(G.Tanh(x)))))
			grad(t, cost, x)
			m := interpret(t, k.Graph, frontend.Options{})
			optest.Run(t, m)
			optest.Differences(t, m, cost, x)
		})
	}
}

func TestHostOpsGetCopies(t *testing.T) {
	x := optest.NewKit(G.Float64).Given([]float64{2, 3}, 2)
	y := must(G.ApplyOp(&optest.UserOp{Name: "in place", Operands: 1, Forward: func(in ...G.Value) (G.Value, error) {
		return tensor.Neg(in[0].(tensor.Tensor), tensor.UseUnsafe())
	}}, x))
	sum := must(G.Add(x, y))
	optest.Run(t, interpret(t, x.Graph(), frontend.Options{}))
	optest.Same(t, "x - x", optest.Floats(t, sum.Value()), []float64{0, 0}, 0)
}

func TestHostOpsFailWithErrors(t *testing.T) {
	for want, do := range map[string]func(...G.Value) (G.Value, error){
		"out of range": func(in ...G.Value) (G.Value, error) { return in[len(in)], nil },
		"promise":      func(...G.Value) (G.Value, error) { return G.NewF64(1), nil },
		"no value":     func(...G.Value) (G.Value, error) { return nil, nil },
		"cannot read":  func(in ...G.Value) (G.Value, error) { return pair{Value: in[0]}, nil },
	} {
		k := optest.NewKit(G.Float64)
		y := must(G.Exp(must(G.ApplyOp(&optest.UserOp{Name: "faulty", Operands: 1, Forward: do}, k.Data(3)))))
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
	both := must(G.ApplyOp(&optest.UserOp{Name: "both", Operands: 1, Forward: func(in ...G.Value) (G.Value, error) {
		squares, err := tensor.Mul(in[0], in[0])
		return pair{in[0], squares}, err
	}}, k.Given([]float64{2, 3}, 2)))
	second := &optest.UserOp{Name: "second", Operands: 1, Forward: func(in ...G.Value) (G.Value, error) { return in[0].(pair).second, nil }}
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
	op := &optest.UserOp{Name: "modal", Operands: 1}
	op.Forward = func(in ...G.Value) (G.Value, error) {
		if op.Training {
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
