// Convnet trains a small convolutional network to tell generated shapes apart.
// It is an ordinary Gorgonia program, in float64 and with a stock solver: only
// the lines that make the machines name fusegraph.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

const batch = 32

func main() {
	steps := flag.Int("steps", 400, "training steps")
	flag.Parse()
	log.SetFlags(0)
	accuracy, err := train(*steps)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("accuracy on new shapes: %.1f%%\n", 100*accuracy)
}

type convnet struct {
	g              *G.ExprGraph
	images, labels []float64
	weights        G.Nodes
	loss, scores   G.Value
}

func newConvnet(r *rand.Rand) (*convnet, error) {
	m := &convnet{g: G.NewGraph(), images: make([]float64, batch*side*side), labels: make([]float64, batch*len(outlines))}
	input := func(name string, data []float64, shape ...int) *G.Node {
		return G.NodeFromAny(m.g, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(data)), G.WithName(name))
	}
	weight := func(inputs int, shape ...int) *G.Node {
		data := make([]float64, tensor.Shape(shape).TotalSize())
		for i := range data {
			data[i] = r.NormFloat64() / math.Sqrt(float64(inputs))
		}
		m.weights = append(m.weights, input(fmt.Sprint("w", len(m.weights)), data, shape...))
		return m.weights[len(m.weights)-1]
	}

	x := input("images", m.images, batch, 1, side, side)
	for _, channels := range []int{8, 16} {
		before := x.Shape()[1]
		x = G.Must(G.Conv2d(x, weight(9*before, channels, before, 3, 3), tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
		x = G.Must(G.MaxPool2D(G.Must(G.Rectify(x)), tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2}))
	}
	features := x.Shape().TotalSize() / batch
	x = G.Must(G.Dropout(G.Must(G.Reshape(x, tensor.Shape{batch, features})), 0.1))
	scores := G.Must(G.LogSoftMax(G.Must(G.Mul(x, weight(features, features, len(outlines))))))
	loss := G.Must(G.Neg(G.Must(G.Mean(G.Must(G.Sum(G.Must(G.HadamardProd(scores, input("labels", m.labels, batch, len(outlines)))), 1))))))
	G.Read(loss, &m.loss)
	G.Read(scores, &m.scores)
	_, err := G.Grad(loss, m.weights...)
	return m, err
}

// train returns the share of new shapes that the trained network gets right.
func train(steps int) (accuracy float64, err error) {
	r := rand.New(rand.NewPCG(1, 1))
	m, err := newConvnet(r)
	if err != nil {
		return 0, err
	}
	vm, err := fusegraph.NewMachine(m.g, fusegraph.BindDualValues(m.weights...), fusegraph.WithSeed(1))
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, vm.Close()) }()
	solver := G.NewAdamSolver(G.WithLearnRate(0.005))
	for step := range steps {
		draw(r, m.images, m.labels)
		if err := vm.RunAll(); err != nil {
			return 0, err
		}
		if err := solver.Step(G.NodesToValueGrads(m.weights)); err != nil {
			return 0, err
		}
		if vm.Reset(); step%50 == 0 {
			fmt.Printf("step %3d  loss %.3f\n", step, m.loss)
		}
	}
	return m.test(r)
}

func (m *convnet) test(r *rand.Rand) (accuracy float64, err error) {
	vm, err := fusegraph.NewMachine(m.g, fusegraph.EvalMode())
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, vm.Close()) }()
	const batches = 16
	for range batches {
		draw(r, m.images, m.labels)
		if err := vm.RunAll(); err != nil {
			return 0, err
		}
		for n := range batch {
			scores := m.scores.Data().([]float64)[n*len(outlines):][:len(outlines)]
			accuracy += m.labels[n*len(outlines)+slices.Index(scores, slices.Max(scores))] / (batches * batch)
		}
	}
	return accuracy, nil
}
