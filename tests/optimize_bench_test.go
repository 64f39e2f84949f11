package tests

import (
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

// BenchmarkOptimize compares Optimize on the TapeMachine with NewMachine, on a model of B2's size. Neither has an option but the device.
func BenchmarkOptimize(b *testing.B) {
	for _, device := range []string{"cpu", "cuda"} {
		for _, mode := range []string{"forward", "gradients", "step", "summed-step"} {
			for _, route := range []string{"Optimize", "NewMachine"} {
				b.Run(device+"/"+mode+"/"+route, func(b *testing.B) {
					if device == "cuda" {
						needGPU(b)
					}
					for step := stepOf(b, device, mode, route); b.Loop(); {
						step()
					}
				})
			}
		}
	}
}

// stepOf returns a warm step. It ends with our Adam in the modes that say so, and "summed-step" adds BindDualValues.
func stepOf(b testing.TB, on, mode, route string) func() {
	d := dims{batch: 8, length: 256, heads: 4, kvHeads: 4, head: 64, ffn: 1024, window: 63, layers: 4, dropout: 0.1}
	m, device := newTransformer(G.Float32, d, mode != "forward"), fusegraph.WithDevice(on)
	var vm G.VM
	switch summed := mode == "summed-step"; {
	case route == "Optimize":
		o := optimized(b, m.ExprGraph, device)
		if m.weights, vm = mapped(o, m.weights), G.NewTapeMachine(o.Graph); summed {
			vm = G.NewTapeMachine(o.Graph, G.BindDualValues(m.weights...))
		}
	case summed:
		vm = machine(b, m.ExprGraph, device, fusegraph.BindDualValues(m.weights...))
	default:
		vm = machine(b, m.ExprGraph, device)
	}
	solver := fusegraph.NewAdamSolver()
	b.Cleanup(func() { check(b, solver.Close()) })
	step := func() {
		if optest.Run(b, vm); mode == "step" || mode == "summed-step" {
			check(b, solver.Step(G.NodesToValueGrads(m.weights)))
		}
	}
	for range 8 { // compiles, and pins host memory
		step()
	}
	return step
}

// BenchmarkOptimizeAgainstStock runs perceptrons on Gorgonia's machines, as given and optimized.
func BenchmarkOptimizeAgainstStock(b *testing.B) {
	for _, size := range []struct {
		name         string
		batch, width int
	}{{"1x32", 1, 32}, {"1x1024", 1, 1024}, {"64x256", 64, 256}} {
		for _, mode := range []string{"forward", "TapeMachine", "LispMachine"} {
			for _, route := range []string{"given", "optimized"} {
				b.Run(size.name+"/"+mode+"/"+route, func(b *testing.B) {
					y, weights := smallPerceptron(size.batch, size.width)
					for run := stockRunOf(b, y, weights, mode, route); b.Loop(); {
						run()
					}
				})
			}
		}
	}
}

func stockRunOf(b testing.TB, y *G.Node, weights G.Nodes, mode, route string) func() {
	g, cost := y.Graph(), must(G.Mean(y))
	if mode == "TapeMachine" {
		_, err := G.Grad(cost, weights...)
		check(b, err)
	}
	if route == "optimized" {
		g = optimized(b, g).Graph
	}
	tape := G.NewTapeMachine(g)
	run := func() { optest.Run(b, tape) }
	if mode == "LispMachine" {
		run = func() { check(b, G.NewLispMachine(g).RunAll()) }
	}
	run()
	return run
}

// BenchmarkOptimizeSingleOps runs single ops on 32 elements between ops of the user's, as given and optimized.
func BenchmarkOptimizeSingleOps(b *testing.B) {
	for _, mode := range []string{"forward", "TapeMachine", "LispMachine"} {
		for _, route := range []string{"given", "optimized"} {
			b.Run(mode+"/"+route, func(b *testing.B) {
				w := newNet(G.Float32).random(1, 32)
				y := w
				for range 8 {
					y = doubling(must(G.Tanh(y)))
				}
				for run := stockRunOf(b, y, G.Nodes{w}, mode, route); b.Loop(); {
					run()
				}
			})
		}
	}
}
