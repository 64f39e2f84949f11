package fusegraph_test

import (
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
)

// So small a matmul would keep BF16 without ForceFP8. On the CPU, FP8 gives the accuracy that a GPU would.
func ExampleWithPrecision() {
	g := G.NewGraph()
	x, w := matrix(g, "x", 1, -2, 0.3, 4), matrix(g, "w", 1, 0, 0, 1)
	y := G.Must(G.Mul(x, w))

	m, err := fusegraph.NewMachine(g, fusegraph.WithPrecision(fusegraph.FP8), fusegraph.ForceFP8(), fusegraph.WithResident(w))
	check(err)
	check(m.RunAll())
	fmt.Printf("%.3f from %d casts\n", y.Value().Data(), m.Report().Count("quantize"))
	check(m.Close())
	// Output: [1.000 -2.000 0.286 4.000] from 2 casts
}
