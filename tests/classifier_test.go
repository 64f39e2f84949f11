package tests

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

// ints adds a vector of Ints.
func (n *net) ints(values ...int) *G.Node {
	name := fmt.Sprint("in", len(n.AllNodes()))
	return G.NewVector(n.ExprGraph, G.Int, G.WithShape(len(values)), G.WithName(name), G.WithValue(tensor.New(tensor.WithBacking(values))))
}

func TestSelectionOrdersSpecialValues(t *testing.T) {
	nan, inf := math.NaN(), math.Inf(1)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, dt := range []tensor.Dtype{tensor.Float32, tensor.Float64} {
			n := newNet(dt)
			x := n.input(list{1, inf, nan, -nan, -inf, -inf, -inf, -inf, -1, math.Copysign(0, -1), 0, -2}, 3, 4)
			_, top, err := nn.TopK(x, 3)
			check(t, err)
			first := must(nn.ArgMax(x, 1))
			runOnce(t, n.ExprGraph, device, fusegraph.WithOutputs(top, first))
			if got, want := top.Value().Data().([]int), []int{2, 3, 1, 0, 1, 2, 1, 2, 0}; !slices.Equal(got, want) {
				t.Errorf("%v: TopK gave %v, want %v", dt, got, want)
			}
			if got, want := first.Value().Data().([]int), []int{2, 0, 1}; !slices.Equal(got, want) {
				t.Errorf("%v: ArgMax gave %v, want %v", dt, got, want)
			}
		}
	})
}

func TestClassifierOnAMesh(t *testing.T) {
	run := func(sharding func(x, w *G.Node) []fusegraph.Option) (all []float64) {
		n := newNet(tensor.Float64)
		x, w := n.random(1, 4, 3), n.random(1, 3, 6)
		logits := must(G.Mul(x, w))
		loss := must(nn.CrossEntropy(logits, n.ints(5, -1, 0, 3), nn.CrossEntropyOptions{Smoothing: 0.1}))
		best := must(nn.ArgMax(logits, 1))
		_, err := G.Grad(loss, x, w)
		check(t, err)
		runOnce(t, n.ExprGraph, append(sharding(x, w), onCPU, fusegraph.WithOutputs(loss, best))...)
		for _, class := range best.Value().Data().([]int) {
			all = append(all, float64(class))
		}
		return slices.Concat(all, floats(t, loss.Value()), gradient(t, x), gradient(t, w))
	}
	want := run(func(_, _ *G.Node) []fusegraph.Option { return nil })
	wantClose(t, "by rows", run(func(x, _ *G.Node) []fusegraph.Option {
		return []fusegraph.Option{twoRanks, fusegraph.WithSharding(x, "x")}
	}), want, 1e-12)
	wantClose(t, "by classes", run(func(_, w *G.Node) []fusegraph.Option {
		return []fusegraph.Option{twoRanks, fusegraph.WithSharding(w, "", "x")}
	}), want, 1e-12)
}

func TestRanksNeverGatherLogits(t *testing.T) {
	const rows, classes = 64, 8192
	for _, byRows := range []bool{true, false} {
		n := newNet(tensor.Float32)
		x, w := n.unbound("x", rows, 16), n.unbound("w", 16, classes)
		loss := must(nn.CrossEntropy(must(G.Mul(x, w)), n.ints(make([]int, rows)...), nn.CrossEntropyOptions{}))
		_, err := G.Grad(loss, w)
		check(t, err)
		sharding := fusegraph.WithSharding(w, "", "x")
		if byRows {
			sharding = fusegraph.WithSharding(x, "x")
		}
		r, err := fusegraph.Explain(n.ExprGraph, twoRanks, sharding, fusegraph.WithResident(x, w), fusegraph.WithTarget("sm_90a"), fusegraph.WithOutputs(loss))
		check(t, err)
		if r.Count("all_gather") > 0 || strings.Contains(r.Plan(), "kernel: cross_entropy") != byRows {
			t.Errorf("want no gather, and the loss's kernel if ranks have whole rows (%t); got\n%s", byRows, r.Plan())
		}
	}
}
