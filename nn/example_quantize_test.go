package nn_test

import (
	"errors"
	"fmt"
	"log"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

func ExampleQuantize() {
	g := G.NewGraph()
	x := G.NodeFromAny(g, tensor.New(tensor.WithShape(2, 2), tensor.WithBacking([]float32{1, -2, 0.3, 4})), G.WithName("x"))
	q, _, err := nn.Quantize(x, -1, nn.QuantizeOptions{Format: nn.E4M3, Scaling: nn.CurrentScaling{}})
	if err != nil {
		log.Fatal(err)
	}
	back := G.Must(nn.Dequantize(q))

	m, err := fusegraph.NewMachine(g, fusegraph.WithOutputs(q.Data))
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(m.RunAll(), m.Close()); err != nil {
		log.Fatal(err)
	}
	for i, code := range q.Data.Value().Data().([]float32) {
		fmt.Printf("%#x is %v, and stands for %.3f\n", q.Format.Encode(code), code, back.Value().Data().([]float32)[i])
	}
	// Output:
	// 0x6e is 112, and stands for 1.000
	// 0xf6 is -224, and stands for -2.000
	// 0x60 is 32, and stands for 0.286
	// 0x7e is 448, and stands for 4.000
}
