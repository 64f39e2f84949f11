// Package nn has layers that Gorgonia lacks or gets wrong, as Gorgonia nodes.
//
// Under a fusegraph machine they compile and fuse like the rest of the graph.
// They also run and differentiate on the TapeMachine and the LispMachine, through
// a reference interpreter that is exact but slow.
//
// All take float32 or float64 nodes, and report bad arguments as errors.
package nn

import (
	"errors"
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// GELU is the Gaussian error linear unit in its tanh form.
func GELU(x *G.Node) (*G.Node, error) { return activate("nn.GELU", graph.GELUTanh, x) }

// GELUErf is the exact GELU, x/2·(1 + erf(x/√2)).
func GELUErf(x *G.Node) (*G.Node, error) { return activate("nn.GELUErf", graph.GELUErf, x) }

// SiLU is x·sigmoid(x).
func SiLU(x *G.Node) (*G.Node, error) { return activate("nn.SiLU", graph.SiLU, x) }

func activate(name string, kind graph.ActKind, x *G.Node) (*G.Node, error) {
	return apply(name, func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		return b.With(graph.Activate, graph.Attrs{Act: kind.Standard()}, in[0])
	}, x)
}

// LogSoftMax is the logarithm of the softmax along an axis; a negative one
// counts from the end. Gorgonia's own becomes one node with a SoftMax of the same operand.
func LogSoftMax(x *G.Node, axis int) (*G.Node, error) {
	return apply(fmt.Sprintf("nn.LogSoftMax(%d)", axis), func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		return b.With(graph.LogSoftmax, graph.Attrs{Axes: []int{resolve(b, in[0], axis)}}, in[0])
	}, x)
}

// Dropout zeroes each element with probability p and divides the rest by 1-p.
// In evaluation it changes nothing. Each call makes a node with a mask of its own.
func Dropout(x *G.Node, p float64) (*G.Node, error) {
	return dropout("nn.Dropout", x, graph.Drop{P: p})
}

// DropoutDowngrade zeroes each element with probability p and leaves the rest
// as they are. In evaluation it multiplies by 1-p.
func DropoutDowngrade(x *G.Node, p float64) (*G.Node, error) {
	return dropout("nn.DropoutDowngrade", x, graph.Drop{P: p, Downgrade: true})
}

func dropout(name string, x *G.Node, d graph.Drop) (*G.Node, error) {
	return irop.Apply(nil, irop.Func{
		Name: fmt.Sprintf("%s(%v)", name, d.P), Random: 1,
		Body: func(b *graph.Builder, in []*graph.Value, env irop.Env) *graph.Value {
			drop := d
			drop.Ordinal, drop.Training = env.Ordinal, env.Training
			return b.With(graph.Dropout, graph.Attrs{Drop: drop}, in[0])
		},
	}, x)
}

// Split cuts x along an axis into parts of the given sizes, which must add up to
// that of the axis. A negative axis counts from the end, and every part keeps x's rank.
//
// Use it in place of Slice and Unconcat: Gorgonia makes one node of slices whose
// bounds agree modulo 256.
func Split(x *G.Node, axis int, sizes ...int) (G.Nodes, error) {
	if len(sizes) == 0 {
		return nil, errors.New("nn.Split: no sizes were given; give the size of each part")
	}
	starts, total := make([]int, len(sizes)), 0
	for i, size := range sizes {
		if size < 1 {
			return nil, fmt.Errorf("nn.Split: the sizes must be positive, got %v", sizes)
		}
		starts[i] = total
		total += size
	}
	parts := make(G.Nodes, len(sizes))
	for i, start := range starts {
		size := sizes[i]
		var err error
		parts[i], err = apply(fmt.Sprintf("nn.Split(%d, %d:%d)", axis, start, start+size),
			func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
				along := resolve(b, in[0], axis)
				if in[0].Shape[along] != total {
					b.Fail(fmt.Errorf("the sizes add up to %d, but axis %d of %v has %d", total, axis, in[0].Type, in[0].Shape[along]))
				}
				return b.Slice(in[0], along, start, 1, size)
			}, x)
		if err != nil {
			return nil, err
		}
	}
	return parts, nil
}

func apply(name string, body irop.Body, in ...*G.Node) (*G.Node, error) {
	return irop.Apply(nil, irop.Func{Name: name, Body: body}, in...)
}

// resolve checks an axis of x; a negative one counts from the end.
func resolve(b *graph.Builder, x *graph.Value, axis int) int {
	if axis < -x.Rank() || axis >= x.Rank() {
		b.Fail(fmt.Errorf("a value of type %v has no axis %d", x.Type, axis))
	}
	return (axis + x.Rank()) % x.Rank()
}
