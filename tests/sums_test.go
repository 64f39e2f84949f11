package tests

import (
	"fmt"
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// Equal terms are the worst case for a long sum, since their rounding errors share a sign.
const tenth = 0.1

var sumTolerance = map[tensor.Dtype]float64{G.Float32: 1e-5, G.Float64: 2e-14}

func TestLongScatteredSumsDoNotDrift(t *testing.T) {
	const hits = 1 << 20
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for dt, tolerance := range sumTolerance {
			for _, opts := range [][]fusegraph.Option{{device}, {device, fusegraph.WithDeterministic()}} {
				n, ids := newNet(dt), make([]int, hits)
				ids[5], ids[77], ids[900] = 2, 3, 3
				table := n.input(list{0}, 4, 2)
				terms := n.input(list{tenth}, hits, 2)
				cost := must(G.Sum(must(G.HadamardProd(must(G.ByIndices(table, inputOf(n.ExprGraph, ids, hits), 0)), terms))))
				_, err := G.Grad(cost, table)
				check(t, err)
				runOnce(t, n.ExprGraph, opts...)
				got := gradient(t, table)
				wantClose(t, fmt.Sprint("the hot row in ", dt), got[:2], rowsOf(2, list{(hits - 3) * tenth}), tolerance)
				wantClose(t, fmt.Sprint("the others in ", dt), got[2:], rowsOf(2, list{0, tenth, 2 * tenth}), tolerance)
			}
		}
	})
}

func TestScatteredSumsKeepInfinities(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, opts := range [][]fusegraph.Option{{device}, {device, fusegraph.WithDeterministic()}} {
			n := newNet(G.Float64)
			table := n.input(list{1}, 2, 2)
			rows := must(G.ByIndices(table, inputOf(n.ExprGraph, make([]int, 600), 600), 0))
			_, err := G.Grad(must(G.Sum(must(G.HadamardProd(rows, n.input(list{math.Inf(1), 1, 1, 1}, 600, 2))))), table)
			check(t, err)
			runOnce(t, n.ExprGraph, opts...)
			wantSameBits(t, "the gradient", gradient(t, table), list{math.Inf(1), 600, 0, 0})
		}
	})
}

func TestScatteredSumsKeepSubnormals(t *testing.T) {
	const tiny, hits = 0x1p-140, 20
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(G.Float32)
		table := n.input(list{1}, 1, 8)
		rows := must(G.ByIndices(table, inputOf(n.ExprGraph, make([]int, hits), hits), 0))
		terms := n.input(list{tiny, 1, -tiny, 0, 1, 1, 1, tiny, 0, 1, -tiny, 0, 1, 1, 1, 0}, hits, 8)
		_, err := G.Grad(must(G.Sum(must(G.HadamardProd(rows, terms)))), table)
		check(t, err)
		runOnce(t, n.ExprGraph, device)
		wantSameBits(t, "the gradient", gradient(t, table), list{hits / 2 * tiny, hits, -hits * tiny, 0, hits, hits, hits, hits / 2 * tiny})
	})
}

func TestLongSumsDoNotDrift(t *testing.T) {
	const long, prime = 1 << 20, 2_000_003
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(G.Float32)
		sums := map[*G.Node]int{
			must(G.Sum(n.input(list{tenth}, 4*long, 2), 0)):   4 * long,
			must(G.Sum(n.input(list{tenth}, long/8, 48), 0)):  long / 8,
			must(G.Sum(n.input(list{tenth}, prime))):          prime,
			must(G.Sum(n.input(list{tenth}, 2, prime, 2), 1)): prime,
		}
		runOnce(t, n.ExprGraph, device)
		for sum, terms := range sums {
			got := floats(t, sum.Value())
			wantClose(t, fmt.Sprint(terms, " terms"), got, rowsOf(len(got), list{float64(terms) * tenth}), sumTolerance[n.dt])
		}
	})
}

func TestDeepMatMulsDoNotDriftOnTheCPU(t *testing.T) {
	const depth = 1 << 20
	for _, width := range []int{1, 4} {
		n := newNet(G.Float32)
		y := must(G.Mul(n.input(list{1}, 3, depth), n.input(list{tenth}, depth, width)))
		runOnce(t, n.ExprGraph, fusegraph.WithDevice("cpu"))
		wantClose(t, "the matmul", floats(t, y.Value()), rowsOf(3*width, list{depth * tenth}), sumTolerance[n.dt])
	}
}

// wantSameBits tells the two zeros apart, and takes any NaN for another.
func wantSameBits(t *testing.T, what string, got, want list) {
	t.Helper()
	if g, w := fmt.Sprint(got), fmt.Sprint(want); g != w {
		t.Errorf("%s: got %s, want %s", what, g, w)
	}
}
