package passes

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// tester is what *testing.T and *rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// program is a graph with a value for each input.
type program struct {
	*graph.Graph
	inputs  [][]float64
	fixed   map[int]bool // inputs that get no gradient
	unbound map[int]bool // inputs whose values the passes do not see
}

func (p program) tensor(i int) graph.Tensor { return graph.NewTensor(p.Inputs[i].Type, p.inputs[i]) }

func (p program) optimize(t tester, without ...string) *Result {
	t.Helper()
	r, err := Run(p.Graph, Options{Without: without, Verify: true, Value: func(i int) (graph.Tensor, bool) {
		return p.tensor(i), !p.unbound[i]
	}})
	if err != nil {
		t.Fatalf("%v\n%v", err, p.Graph)
	}
	return r
}

// accepts reports whether every guard of r holds for p's inputs.
func (p program) accepts(r *Result) bool {
	return !slices.ContainsFunc(r.Guards, func(g Guard) bool { return !g.Holds(p.tensor(g.Input)) })
}

// agrees fails unless r's graph gives p's outputs. NaN and infinities must match too.
func (p program) agrees(t tester, r *Result, tolerance float64) {
	t.Helper()
	eval := func(g *graph.Graph) [][]float64 {
		out, err := graph.Eval(g, p.inputs, 7, 3)
		if err != nil {
			t.Fatalf("%v\n%v", err, g)
		}
		return out
	}
	want, got := eval(p.Graph), eval(r.Graph)
	if len(got) != len(want) {
		t.Fatalf("got %d outputs, want %d", len(got), len(want))
	}
	for k := range want {
		if !r.Graph.Outputs[k].Equal(p.Outputs[k].Type) {
			t.Fatalf("output %d has type %v, want %v", k, r.Graph.Outputs[k].Type, p.Outputs[k].Type)
		}
		for i, x := range want[k] {
			y := got[k][i]
			if x != y && (!math.IsNaN(x) || !math.IsNaN(y)) && (math.IsInf(x, 0) || !(math.Abs(x-y) <= tolerance*(1+math.Abs(x)))) {
				t.Fatalf("output %d, element %d: got %v, want %v\nbefore:\n%v\nafter:\n%v", k, i, y, x, p.Graph, r.Graph)
			}
		}
	}
}

// withGradients adds the gradients of the inputs that are not fixed, for random seeds on all outputs.
func (p program) withGradients(t tester) program {
	t.Helper()
	p.inputs = slices.Clone(p.inputs)
	g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		var seeds, xs []*graph.Value
		inputs := b.InputsLike(p.Graph)
		for i, x := range inputs {
			if !p.fixed[i] && x.DType.IsFloat() {
				xs = append(xs, x)
			}
		}
		ys := b.Inline(p.Graph, inputs, nil)
		if len(xs) == 0 {
			return ys
		}
		for _, y := range ys {
			seeds, p.inputs = append(seeds, b.Input(y.Type)), append(p.inputs, noise(len(p.inputs), y.Len()))
		}
		return slices.Concat(ys, b.Node(graph.Grad, graph.Attrs{Count: len(ys)}, slices.Concat(ys, seeds, xs)...).Out)
	})
	if err != nil {
		t.Fatalf("%v", err)
	}
	p.Graph = g
	return p
}

// check optimizes p with and without gradients, and wants the same values, and the same fusions in both.
func (p program) check(t tester, tolerance float64, without ...string) *Result {
	t.Helper()
	r := p.optimize(t, without...)
	p.agrees(t, r, tolerance)
	if len(p.unbound) == 0 && !p.accepts(r) {
		t.Fatalf("a guard does not hold for the value that it was made from")
	}
	trained := p.withGradients(t)
	back := trained.optimize(t, without...)
	trained.agrees(t, back, tolerance)
	if got, want := fusions(back), fusions(r); got != want {
		t.Fatalf("with gradients the fusions are %s, and without %s\n%v\n%v", got, want, back.Remarks, p.Graph)
	}
	return r
}

func fusions(r *Result) string {
	return fmt.Sprintf("residual=%d glu=%d attention=%d",
		r.Counts[graph.ResidualDropoutBias], r.Counts[graph.DualGemmGLU], r.Counts[graph.Attention])
}

// noise returns seeded values in (-1, 1) that are exact in float32.
func noise(seed, n int) []float64 {
	r := rand.New(rand.NewPCG(uint64(seed), 9))
	values := make([]float64, n)
	for i := range values {
		values[i] = float64(float32(2*r.Float64() - 1))
	}
	return values
}
