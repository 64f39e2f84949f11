// Package net has what the models share: a Gorgonia graph whose weights come from a checkpoint.
package net

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/nn"
)

// Net is a graph under construction. Its methods panic as gorgonia.Must does, and Build turns that into an error.
type Net struct {
	*G.ExprGraph
	from     *checkpoint.Checkpoint
	weights  G.Nodes
	resident G.Nodes
}

// Build returns an evaluation machine for the graph that define makes. No weight
// is read until all of them have been checked against the config.
func Build(from *checkpoint.Checkpoint, opts []fusegraph.Option, define func(n *Net) (outputs G.Nodes)) (*fusegraph.Machine, error) {
	n := &Net{ExprGraph: G.NewGraph(), from: from}
	outputs, err := n.try(define)
	if err != nil {
		return nil, err
	}
	names := make([]string, len(n.weights))
	for i, w := range n.weights {
		names[i] = w.Name()
	}
	values, err := from.Load(names)
	if err != nil {
		return nil, err
	}
	for i, w := range n.weights {
		if err := G.Let(w, values[i]); err != nil {
			return nil, err
		}
	}
	m, err := fusegraph.NewMachine(n.ExprGraph, slices.Concat(opts, []fusegraph.Option{
		fusegraph.EvalMode(), fusegraph.WithOutputs(outputs...), fusegraph.WithResident(slices.Concat(n.weights, n.resident)...),
	})...)
	if err == nil && from.Reports != nil {
		_, _ = fmt.Fprintln(from.Reports, m.Report()) // as with progress, a closed stream stops nothing
	}
	return m, err
}

func (n *Net) try(define func(*Net) G.Nodes) (outputs G.Nodes, err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%v", r)
		}
	}()
	return define(n), nil
}

// Keep makes more inputs resident.
func (n *Net) Keep(nodes ...*G.Node) { n.resident = append(n.resident, nodes...) }

// Input adds a float32 input with no value.
func (n *Net) Input(name string, shape ...int) *G.Node {
	return G.NewTensor(n.ExprGraph, tensor.Float32, len(shape), G.WithName(name), G.WithShape(shape...))
}

// Ints adds an input that reads data afresh on each run.
func (n *Net) Ints(name string, data []int) *G.Node {
	return G.NewVector(n.ExprGraph, tensor.Int, G.WithName(name), G.WithShape(len(data)), G.WithValue(tensor.New(tensor.WithShape(len(data)), tensor.WithBacking(data))))
}

// Weight adds the checkpoint's tensor of that name.
func (n *Net) Weight(name string, shape ...int) *G.Node {
	if err := n.from.Check(name, shape); err != nil {
		panic(err)
	}
	w := n.Input(name, shape...)
	if !slices.Contains(n.weights, w) {
		n.weights = append(n.weights, w)
	}
	return w
}

// Tied returns the name of a layer's own weight, or of the one that it may share. As in transformers, its own is used if it is there.
func (n *Net) Tied(tied bool, own, shared string) string {
	if tied && !n.from.Has(own+".weight") {
		return shared
	}
	return own
}

// Table adds a resident input with a value.
func (n *Net) Table(name string, data []float32, shape ...int) *G.Node {
	x := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(data)), G.WithName(name))
	n.Keep(x)
	return x
}

// Lookup returns the rows of an embedding table.
func (n *Net) Lookup(name string, rows, width int, indices *G.Node) *G.Node {
	return Reshape(G.Must(G.ByIndices(n.Weight(name+".weight", rows, width), indices, 0)), indices.Shape()[0], width)
}

// Linear applies a weight that is stored as [outputs, inputs].
func (n *Net) Linear(name string, x *G.Node, outputs int) *G.Node {
	return G.Must(G.Mul(x, G.Must(G.Transpose(n.Weight(name+".weight", outputs, x.Shape()[1])))))
}

// Bias adds a layer's bias to each row.
func (n *Net) Bias(name string, x *G.Node) *G.Node {
	return G.Must(G.BroadcastAdd(x, n.Weight(name+".bias", x.Shape()[1]), nil, []byte{0}))
}

// Affine is Linear with a bias, if the layer has one.
func (n *Net) Affine(name string, x *G.Node, outputs int, biased bool) *G.Node {
	if x = n.Linear(name, x, outputs); biased {
		return n.Bias(name, x)
	}
	return x
}

// Reshape gives x another shape.
func Reshape(x *G.Node, shape ...int) *G.Node { return G.Must(G.Reshape(x, shape)) }

// Heads turns [batch·length, heads·size] into nn.BSHD.
func Heads(x *G.Node, batch, size int) *G.Node {
	return Reshape(x, batch, x.Shape()[0]/batch, x.Shape()[1]/size, size)
}

// Rows undoes Heads.
func Rows(x *G.Node) *G.Node {
	s := x.Shape()
	return Reshape(x, s[0]*s[1], s[2]*s[3])
}

// Split cuts the columns of x into equal parts.
func Split(x *G.Node, parts int) G.Nodes {
	out, err := nn.Split(x, 1, slices.Repeat([]int{x.Shape()[1] / parts}, parts)...)
	if err != nil {
		panic(err)
	}
	return out
}

// Add returns x + y.
func Add(x, y *G.Node) *G.Node { return G.Must(G.Add(x, y)) }

// Times multiplies x by a constant.
func Times(x *G.Node, c float64) *G.Node { return G.Must(G.Mul(x, G.NewConstant(float32(c)))) }

// Floats returns the value of an output.
func Floats(output *G.Node) []float32 { return output.Value().Data().([]float32) }
