package tests

import (
	"fmt"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

func TestGradientsKeepTheSignOfZero(t *testing.T) {
	seeds := list{0, minusZero, -1, 2}
	slopes := []struct {
		of    func(*G.Node) (*G.Node, error)
		slope float64 // at -1
	}{{G.Neg, -1}, {G.Square, -2}, {G.Abs, -1}, {G.Rectify, 0}, {G.Inverse, -1}}
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		for _, sums := range []bool{false, true} {
			n := newNet(tensor.Float32)
			var xs G.Nodes
			loss := n.constant(0)
			for _, s := range slopes {
				xs = append(xs, n.input(list{-1}, len(seeds)))
				loss = must(G.Add(loss, must(G.Sum(must(G.HadamardProd(must(s.of(xs[len(xs)-1])), n.input(seeds, len(seeds))))))))
			}
			differentiate(t, loss, xs...)
			options, start := placed(xs...), minusZero // which changes no term
			if sums {
				options, start = append(options, fusegraph.BindDualValues()), 0
			}
			m := machine(t, n.ExprGraph, options...)
			for run := 1.0; run <= 3; run++ {
				check(t, m.RunAll())
				terms := 1.0
				if sums {
					terms = run
				}
				for k, x := range xs {
					want := generate(len(seeds), func(i int) float64 { return start + seeds[i]*slopes[k].slope*terms })
					if got := gradient(t, x); fmt.Sprint(got) != fmt.Sprint(want) {
						t.Errorf("run %v, with sums %t: gradient %d is %v, want %v", run, sums, k, got, want)
					}
				}
			}
		}
	})
}
