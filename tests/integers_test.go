package tests

import (
	"fmt"
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

type integer interface {
	int | int32 | int64 | uint8 | int16 | uint64
}

func inputOf[T integer | float64](g *G.ExprGraph, data []T, shape ...int) *G.Node {
	t := tensor.New(tensor.WithShape(shape...), tensor.WithBacking(slices.Clone(data)))
	return G.NewTensor(g, t.Dtype(), len(shape), G.WithShape(shape...), G.WithName(fmt.Sprint("in", len(g.AllNodes()))), G.WithValue(t))
}

func wantElements[T integer | float32](t *testing.T, what string, n *G.Node, want ...T) {
	t.Helper()
	got, ok := n.Value().Data().([]T)
	if !ok {
		got = []T{n.Value().Data().(T)}
	}
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func oneIf[T integer](b bool) T {
	if b {
		return 1
	}
	return 0
}

// checkArithmetic applies each op to every pair of some values, and wants what Go gives.
func checkArithmetic[T integer](t *testing.T, device fusegraph.Option, values ...T) {
	var xs, ys []T
	for _, x := range values {
		for _, y := range slices.DeleteFunc(slices.Clone(values), func(y T) bool { return y == 0 }) {
			xs, ys = append(xs, x), append(ys, y)
		}
	}
	g := G.NewGraph()
	x, y := inputOf(g, xs, len(xs)), inputOf(g, ys, len(ys))
	constant := func(c T) *G.Node {
		return g.AddNode(G.NewConstant(tensor.New(tensor.WithBacking(slices.Repeat([]T{c}, len(xs))))))
	}
	cases := map[string]struct {
		node *G.Node
		want func(x, y T) T
	}{
		"x+y":     {must(G.Add(x, y)), func(x, y T) T { return x + y }},
		"x-y":     {must(G.Sub(x, y)), func(x, y T) T { return x - y }},
		"x/y":     {must(G.HadamardDiv(x, y)), func(x, y T) T { return x / y }},
		"x*y/4":   {must(G.HadamardDiv(must(G.HadamardProd(x, y)), constant(4))), func(x, y T) T { return x * y / 4 }},
		"x+y<x":   {must(G.Lt(must(G.Add(x, y)), x, true)), func(x, y T) T { return oneIf[T](x+y < x) }},
		"x==y":    {must(G.Eq(x, y, true)), func(x, y T) T { return oneIf[T](x == y) }},
		"x+limit": {must(G.Add(x, constant(values[0]))), func(x, _ T) T { return x + values[0] }},
		"x cubed": {must(G.HadamardProd(must(G.HadamardProd(x, x)), x)), func(x, _ T) T { return x * x * x }},
	}
	var outputs G.Nodes
	for _, c := range cases {
		outputs = append(outputs, c.node)
	}
	runOnce(t, g, device, fusegraph.WithOutputs(outputs...))
	for name, c := range cases {
		want := make([]T, len(xs))
		for i := range want {
			want[i] = c.want(xs[i], ys[i])
		}
		wantElements(t, fmt.Sprintf("%s in %T", name, xs), c.node, want...)
	}
}

func TestIntegersWrapAsInGo(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		checkArithmetic(t, device, math.MaxInt, math.MinInt, 1<<53+1, 1<<53, -7, -1, 0, 3)
		checkArithmetic[int64](t, device, math.MinInt64+1, math.MaxInt64, -1, 5)
		checkArithmetic[int32](t, device, math.MaxInt32, math.MinInt32, 1<<24+1, -7, -1, 0, 3)
		checkArithmetic[uint8](t, device, 255, 128, 0, 3)
		checkArithmetic[int16](t, device, math.MaxInt16, math.MinInt16, -1, 3)
		checkArithmetic[uint64](t, device, math.MaxUint64, 1<<63+1, 0, 3)
	})
}

func TestIntegersAreExact(t *testing.T) {
	const big, most, least = 1<<53 + 1, math.MaxInt, math.MinInt
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		g := G.NewGraph()
		x := inputOf(g, []int{most, big, -big, least + 1, 2, -3}, 2, 3)
		tall := inputOf(g, slices.Repeat([]int{big, -big}, 5000), 5000, 2)
		cases := map[*G.Node][]int{
			must(G.Concat(0, x, x)):                             slices.Repeat([]int{most, big, -big, least + 1, 2, -3}, 2),
			must(G.Transpose(x)):                                {most, least + 1, big, 2, -big, -3},
			must(G.ByIndices(x, inputOf(g, []int{1, 0}, 2), 1)): {big, most, 2, least + 1},
			must(G.Sum(x, 1)):                                   {most, least},
			must(G.Sum(x, 0)):                                   {0, big + 2, -big - 3},
			must(G.Sum(tall, 0)):                                {(5000*big+1<<63)%(1<<64) - 1<<63, 1<<63 - (5000*big+1<<63)%(1<<64)},
			must(G.Max(tall, 0)):                                {big, -big},
			must(G.Max(x, 1)):                                   {most, 2},
			must(G.Mul(x, inputOf(g, []int{1, 1, 0}, 3, 1))):    {least + big - 1, least + 3},
			must(G.Pow(inputOf(g, []int{3, -1}, 2), inputOf(g, []int{39, -3}, 2))):          {4052555153018976267, -1},
			must(G.ConvType(inputOf(g, list{-2.9, math.NaN(), 1e19}, 3), G.Float64, G.Int)): {-2, least, least},
		}
		narrowed := must(G.ConvType(x, G.Int, G.Int32))
		rounded := must(G.ConvType(inputOf(g, []int{1<<60 + 1<<36 + 1, 1}, 2), G.Int, G.Float32))
		runOnce(t, g, device)
		for n, want := range cases {
			wantElements(t, n.Name(), n, want...)
		}
		wantElements[int32](t, "narrowed", narrowed, -1, 1, -1, 1, 2, -3)
		wantElements[float32](t, "rounded once", rounded, 1<<60+1<<37, 1)
	})
}

func TestIntegerDivisionByZeroFailsTheRun(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		g := G.NewGraph()
		y := inputOf(g, []int{2, 0}, 2)
		quotient := must(G.HadamardDiv(inputOf(g, []int{7, 7}, 2), y))
		G.WithName("quotient")(quotient)
		m := machine(t, g, device)
		wantError(t, m.RunAll(), "quotient", "integer division by zero")
		y.Value().Data().([]int)[1] = -2
		check(t, m.RunAll())
		wantElements(t, "the next run", quotient, 3, -3)
	})
}
