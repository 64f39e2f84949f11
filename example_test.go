package fusegraph_test

import (
	"fmt"
	"log"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

func matrix(g *G.ExprGraph, name string, data ...float32) *G.Node {
	return G.NodeFromAny(g, tensor.New(tensor.WithShape(2, 2), tensor.WithBacking(data)), G.WithName(name))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleNewMachine() {
	g := G.NewGraph()
	x, w := matrix(g, "x", 1, 2, 3, 4), matrix(g, "w", 1, 0, 0, -1)
	y := G.Must(G.Add(x, G.Must(G.Dropout(G.Must(G.Mul(x, w)), 0.1))))

	m, err := fusegraph.NewMachine(g, fusegraph.EvalMode())
	check(err)
	check(m.RunAll())
	fmt.Println(y.Value().Data(), m.Report().Count("residual_dropout_bias"))
	check(m.Close())
	// Output: [2 0 6 0] 1
}

// Weights, gradients and the solver's state stay on the device. Download brings a checkpoint home.
func ExampleSolver() {
	g := G.NewGraph()
	w, goal := matrix(g, "w", 0, 0, 0, 0), matrix(g, "goal", 4, 8, 12, 16)
	_, err := G.Grad(G.Must(G.Sum(G.Must(G.Square(G.Must(G.Sub(w, goal)))))), w)
	check(err)

	m, err := fusegraph.NewMachine(g, fusegraph.WithResident(w))
	check(err)
	solver := fusegraph.NewVanillaSolver(G.WithLearnRate(0.25))
	for step := range 2 {
		check(m.RunAll())
		check(solver.Step([]G.ValueGrad{w}))
		if step == 0 {
			check(m.Download(w))
			fmt.Println("checkpoint:", w.Value().Data())
		}
	}
	check(m.Close())
	fmt.Println("after Close:", w.Value().Data())
	// Output:
	// checkpoint: [2 4 6 8]
	// after Close: [3 6 9 12]
}

// With a target, Explain plans for a GPU that is not there.
func ExampleExplain() {
	g := G.NewGraph()
	x := G.NewMatrix(g, tensor.Float32, G.WithShape(4096, 1024), G.WithName("x"))
	G.Must(G.SoftMax(G.Must(G.Tanh(x))))

	r, err := fusegraph.Explain(g, fusegraph.WithTarget("sm_90a"), fusegraph.WithPrecision(fusegraph.BF16))
	check(err)
	fmt.Println(r.Device, r.Launches, r.HostOps)
	// Output: cuda:0 1 0
}

// The fused graph runs on Gorgonia's own machine.
func ExampleOptimize() {
	g := G.NewGraph()
	x := matrix(g, "x", 1, 2, 3, 4)
	gate, up := G.Must(G.Mul(x, matrix(g, "gate", 1, 0, 0, -1))), G.Must(G.Mul(x, matrix(g, "up", 2, 0, 0, 2)))
	y := G.Must(G.HadamardProd(G.Must(G.Rectify(gate)), up))

	o, err := fusegraph.Optimize(g)
	check(err)
	vm := G.NewTapeMachine(o.Graph)
	check(vm.RunAll())
	fmt.Println(o.Node(y).Value().Data(), o.Report.Count("dual_gemm_glu"))
	check(vm.Close())
	check(o.Close())
	// Output: [2 -0 18 -0] 1
}
