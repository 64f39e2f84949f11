package graph_test

import (
	"math"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
)

func mustEval(t *testing.T, g *graph.Graph, inputs ...[]float64) [][]float64 {
	t.Helper()
	out, err := graph.Eval(g, inputs, 7, 3)
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func mustParse(t *testing.T, body string) *graph.Graph {
	t.Helper()
	g, err := graph.Parse("fusegraph 1\n" + body)
	if err != nil {
		t.Fatal(err)
	}
	return g
}

// checkGradients compares the gradient of a weighted sum of g's first output
// with a central difference, along one direction for each input.
func checkGradients(t *testing.T, g *graph.Graph, inputs [][]float64) {
	t.Helper()
	wave := func(i int) float64 { return math.Sin(float64(3*i + 1)) }
	withGrads, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		xs := b.InputsLike(g)
		y := b.Inline(g, xs, nil)[0]
		weights := make([]float64, y.Len())
		for i := range weights {
			weights[i] = wave(i)
		}
		seed := b.Const(graph.NewTensor(y.Type, weights))
		sum := b.Reduce(graph.ReduceSum, b.Reshape(b.Op(graph.Mul, y, seed), y.Len()), 0)
		return append([]*graph.Value{sum}, b.Node(graph.Grad, graph.Attrs{Count: 1}, append([]*graph.Value{y, seed}, xs...)...).Out...)
	})
	if err != nil {
		t.Fatal(err)
	}
	const h = 1e-6
	for k, grad := range mustEval(t, withGrads, inputs...)[1:] {
		at := func(step float64) float64 {
			moved := slices.Clone(inputs)
			moved[k] = slices.Clone(moved[k])
			for i := range moved[k] {
				moved[k][i] += step * wave(i+k)
			}
			return mustEval(t, withGrads, moved...)[0][0]
		}
		got := 0.0
		for i, x := range grad {
			got += x * wave(i+k)
		}
		if want := (at(h) - at(-h)) / (2 * h); !(math.Abs(got-want) <= 1e-6*(1+math.Abs(want))) {
			t.Fatalf("input %d: the gradient gives %v, and differences %v, in\n%v", k, got, want, g)
		}
	}
}

func TestRandomGraphsMatchFiniteDifferences(t *testing.T) {
	for seed := range uint64(150) {
		c, err := randgraph.New(seed, randgraph.Options{DType: graph.F64, Sizes: []int{1, 2, 3, 4}})
		if err != nil {
			t.Fatal(err)
		}
		checkGradients(t, c.Graph, c.Inputs)
	}
}

func TestElementwiseGradients(t *testing.T) {
	for _, call := range []string{
		"neg(x)", "abs(sub(x, y))", "sin(x)", "cos(x)", "exp(x)", "expm1(x)", "log(x)", "log2(x)", "log1p(x)", "sqrt(x)",
		"rsqrt(x)", "tanh(x)", "sigmoid(x)", "softplus(x)", "erf(x)", "div(x, y)", "pow(x, y)", "max(x, y)", "min(x, y)",
		"select(lt(x, y), x, mul(y, y))", "mul(floor(x), y)",
	} {
		t.Run(call, func(t *testing.T) {
			g := mustParse(t, "x = input() type=f64[3]\ny = input() type=f64[3]\nreturn "+call)
			checkGradients(t, g, [][]float64{{0.3, 1.7, 4.2}, {1.1, 0.6, 2.5}})
		})
	}
}

func TestSecondDerivativeOfAttention(t *testing.T) {
	g := mustParse(t, `q = input() type=f64[1,2,3,2]
		k = input() type=f64[1,1,3,2]
		o, lse = attention(q, k, k, fill(type=f64[] value=0.7), fill(type=f64[1,2,3,3])) window=(1,0)
		dq, dk = grad(o, sin(o), q, k) count=1
		return dk`)
	checkGradients(t, g, [][]float64{{.1, .5, -.3, .8, .2, -.7, .9, .4, -.6, .3, .0, .5}, {.4, -.2, .7, .1, -.5, .6}})
}

func TestWatchGivesAnIntermediateItsOwnGradient(t *testing.T) {
	g := mustParse(t, `x = input() type=f64[2]
		h = watch(mul(x, x))
		y = add(mul(h, x), mul(x, x))
		dh, dx = grad(y, fill(type=f64[2] value=1), h, x) count=1
		return dh, dx`)
	got := mustEval(t, g, []float64{2, 3})
	if !slices.Equal(got[0], []float64{2, 3}) || !slices.Equal(got[1], []float64{16, 33}) {
		t.Fatalf("got %v, want x and 3x²+2x", got)
	}
}
