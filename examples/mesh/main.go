// Mesh trains a small network on several GPUs, with its batch split over the
// mesh axis "dp" and its weights over "tp". It runs as one process for each GPU:
//
//	go build ./examples/mesh
//	torchrun --no-python --nproc-per-node 4 ./mesh -dp 2 -tp 2
//
// With -device cpu and no launcher, one process runs every rank.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"math/rand/v2"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

const batch, width, hidden = 64, 16, 256

func main() {
	dp, tp := flag.Int("dp", 2, "ranks that share the batch"), flag.Int("tp", 1, "ranks that share the weights")
	device, steps := flag.String("device", "auto", "cpu, cuda or auto"), flag.Int("steps", 200, "training steps")
	flag.Parse()
	log.SetFlags(0)
	first, last, err := train(*device, *dp, *tp, *steps)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("the loss fell from %.4f to %.4f\n", first, last)
}

// train fits y = sin(x), and returns the first and the last loss.
func train(device string, dp, tp, steps int) (first, last float32, err error) {
	// Every rank builds the same graph, with the same whole tensors.
	g, r := G.NewGraph(), rand.New(rand.NewPCG(1, 1))
	input := func(name string, rows, cols int) (*G.Node, []float32) {
		data := make([]float32, rows*cols)
		for i := range data {
			data[i] = float32(r.NormFloat64() / math.Sqrt(float64(rows)))
		}
		return G.NodeFromAny(g, tensor.New(tensor.WithShape(rows, cols), tensor.WithBacking(data)), G.WithName(name)), data
	}
	x, xs := input("x", batch, width)
	y, ys := input("y", batch, width)
	up, _ := input("up", width, hidden)
	down, _ := input("down", hidden, width)
	guess := G.Must(G.Mul(G.Must(nn.GELU(G.Must(G.Mul(x, up)))), down))
	loss := G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(guess, y))))))
	if _, err := G.Grad(loss, up, down); err != nil {
		return 0, 0, err
	}

	m, err := fusegraph.NewMachine(g, fusegraph.WithDevice(device), fusegraph.WithResident(up, down),
		fusegraph.WithMeshAxis("dp", dp), fusegraph.WithMeshAxis("tp", tp),
		fusegraph.WithSharding(x, "dp", ""), fusegraph.WithSharding(up, "", "tp"), fusegraph.WithSharding(down, "tp", ""))
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, m.Close()) }() // which brings the whole weights home, on every rank

	solver, weights := fusegraph.NewAdamSolver(G.WithLearnRate(0.01)), G.NodesToValueGrads(G.Nodes{up, down})
	for step := range steps {
		for i := range xs {
			v := r.NormFloat64()
			xs[i], ys[i] = float32(v), float32(math.Sin(v))
		}
		if err := m.RunAll(); err != nil {
			return 0, 0, err
		}
		if last = loss.Value().Data().(float32); step == 0 {
			first = last
		}
		if err := solver.Step(weights); err != nil {
			return 0, 0, err
		}
	}
	return first, last, nil
}
