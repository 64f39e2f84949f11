package fusegraph_test

import (
	"fmt"
	"log"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// Each of two ranks takes one row of x, and the gradient of w is summed over
// them. On the CPU both run in this process. For two GPUs, drop WithDevice and
// start the program with torchrun, mpirun or srun.
func ExampleWithMeshAxis() {
	g := G.NewGraph()
	x := G.NodeFromAny(g, tensor.New(tensor.WithShape(2, 2), tensor.WithBacking([]float32{1, 2, 3, 4})), G.WithName("x"))
	w := G.NodeFromAny(g, tensor.New(tensor.WithShape(2, 2), tensor.WithBacking([]float32{1, 0, 0, 1})), G.WithName("w"))
	cost := G.Must(G.Sum(G.Must(G.Mul(x, w))))
	if _, err := G.Grad(cost, w); err != nil {
		log.Fatal(err)
	}

	m, err := fusegraph.NewMachine(g, fusegraph.WithDevice("cpu"), fusegraph.WithMeshAxis("dp", 2), fusegraph.WithSharding(x, "dp", ""))
	if err != nil {
		log.Fatal(err)
	}
	defer m.Close()
	if err := m.RunAll(); err != nil {
		fmt.Println(err)
		return
	}
	dw, err := w.Grad()
	fmt.Println(cost.Value(), dw.Data(), err)
	// Output: 10 [4 4 6 6] <nil>
}
