package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// RoPEOptions are the settings of RoPE. The zero value is the form of Llama and Gemma.
type RoPEOptions struct {
	Layout Layout
	// Interleaved pairs element 2i of a head with 2i+1, as GPT-J does. Otherwise
	// element i is paired with i + size/2.
	Interleaved bool
	// Base makes pair i rotate by position·Base^(-2i/size). 0 stands for 10000.
	Base float64
	// Positions, an Int node of shape [length] or [batch, length], gives each row's position.
	Positions *G.Node
	// Start, an Int node of shape [batch], gives the first row's, and the others
	// follow it. With neither, rows count from 0.
	Start *G.Node
	// Cos and Sin replace Base by tables of shape [positions, size/2], for scaled forms of RoPE.
	Cos, Sin *G.Node
}

// RoPE rotates the pairs of elements in each head of x by angles that grow with the position.
func RoPE(x *G.Node, opts RoPEOptions) (*G.Node, error) {
	err := opts.Layout.check()
	switch {
	case !(opts.Base >= 0) || math.IsInf(opts.Base, 0):
		err = fmt.Errorf("the base is %v; it must be positive and finite", opts.Base)
	case opts.Positions != nil && opts.Start != nil:
		err = errors.New("give Positions or Start, not both")
	case (opts.Cos == nil) != (opts.Sin == nil) || opts.Cos != nil && opts.Base != 0:
		err = errors.New("give either a base or both tables")
	}
	if err != nil {
		return nil, fmt.Errorf("nn.RoPE: %w", err)
	}
	in := G.Nodes{x}
	r := rope{
		opts.Layout, opts.Interleaved, cmp.Or(opts.Base, 10000),
		optional(&in, opts.Positions), optional(&in, opts.Start), optional(&in, opts.Cos), optional(&in, opts.Sin),
	}
	return irop.Apply(nil, irop.Func{Name: "nn.RoPE", Key: fmt.Sprint(r), Body: r.build}, in...)
}

type rope struct {
	layout                     Layout
	interleaved                bool
	base                       float64
	positions, start, cos, sin operand
}

// build writes the rotation as x·cos + partner·(∓sin), where partner is a view
// of x. In that form it folds into the epilogue of the matmul that makes x.
func (r rope) build(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
	x := in[0]
	dims := r.layout.swap(b, x).Shape
	batch, length, size := dims[0], dims[2], dims[3]
	if size%2 != 0 {
		b.Fail(fmt.Errorf("the head size is %d; it must be even", size))
	}
	pairs, side := graph.Shape{2, size / 2}, 0
	if r.interleaved {
		pairs, side = graph.Shape{size / 2, 2}, 1
	}
	partner := b.Reshape(b.Slice(b.Reshape(x, slices.Concat(x.Shape[:3], pairs)...), 3+side, 1, -1, 2), x.Shape...)

	var cos, sin *graph.Value
	if positions := r.rows(b, in, batch, length); r.cos.of(in) == nil {
		cos, sin = r.computed(b, positions, pairs, side)
	} else {
		cos, sin = lookUp(b, x, r.cos.of(in), positions, pairs, side), lookUp(b, x, r.sin.of(in), positions, pairs, side)
		sin = b.Op(graph.Mul, sin, b.Scalar(graph.Sub, b.Scalar(graph.Mul, b.Iota(sin.Type, 2+side), 2), 1))
	}
	eachHead := func(table *graph.Value) *graph.Value {
		shape := graph.Shape{table.Dim(0), 1, length, size}
		if r.layout == BSHD {
			shape[1], shape[2] = length, 1
		}
		return b.Broadcast(b.Reshape(b.Convert(table, x.DType), shape...), x.Shape)
	}
	return b.Op(graph.Add, b.Op(graph.Mul, x, eachHead(cos)), b.Op(graph.Mul, partner, eachHead(sin)))
}

// rows returns the positions in float64, as [batch, length] or [1, length].
func (r rope) rows(b *graph.Builder, in []*graph.Value, batch, length int) *graph.Value {
	if given := r.positions.of(in); given != nil {
		if given.Len() != length && !slices.Equal(given.Shape, graph.Shape{batch, length}) {
			b.Fail(fmt.Errorf("want positions of shape [%d] or [%d, %d], got %v", length, batch, length, given.Type))
		}
		return b.Reshape(b.Convert(integers(b, "positions", given), graph.F64), given.Len()/length, length)
	}
	if start := r.start.of(in); start != nil {
		return positionsFrom(b, starts(b, start, batch), length)
	}
	return b.Iota(graph.Type{DType: graph.F64, Shape: graph.Shape{1, length}}, 1)
}

// starts returns each batch entry's first position in float64, as [batch, 1].
func starts(b *graph.Builder, start *graph.Value, batch int) *graph.Value {
	if start.Len() != batch {
		b.Fail(fmt.Errorf("want a start for each of %d batch entries, got %v", batch, start.Type))
	}
	return b.Reshape(b.Convert(integers(b, "starts", start), graph.F64), batch, 1)
}

// positionsFrom counts on from each element of a column.
func positionsFrom(b *graph.Builder, first *graph.Value, count int) *graph.Value {
	first = b.Broadcast(first, first.Shape.With(1, count))
	return b.Op(graph.Add, first, b.Iota(first.Type, 1))
}

// computed returns the cosines and the signed sines, with the axes of the positions
// and then those of pairs. The angles are in float64: at position 100,000, float32 is off by 0.004.
func (r rope) computed(b *graph.Builder, positions *graph.Value, pairs graph.Shape, side int) (cos, sin *graph.Value) {
	rates := graph.NewTensor(graph.Type{DType: graph.F64, Shape: pairs}, nil)
	for i := range pairs.Len() {
		index := [2]int{i / pairs[1], i % pairs[1]}
		rates.Set(i, float64(2*index[side]-1)*math.Pow(r.base, -float64(index[1-side])/float64(pairs[1-side])))
	}
	shape := slices.Concat(positions.Shape, pairs)
	angles := b.Op(graph.Mul, b.Broadcast(b.Reshape(positions, shape[0], shape[1], 1, 1), shape), b.Broadcast(b.Const(rates), shape))
	return b.Op(graph.Cos, angles), b.Op(graph.Sin, angles)
}

// lookUp gives both elements of each pair their entry in a table, in the shape that computed gives.
func lookUp(b *graph.Builder, x, table, positions *graph.Value, pairs graph.Shape, side int) *graph.Value {
	if table.Rank() != 2 || table.Dim(1) != pairs[1-side] || table.DType != x.DType {
		b.Fail(fmt.Errorf("want %v tables of shape [positions, %d], got %v", x.DType, pairs[1-side], table.Type))
	}
	rows := b.With(graph.Gather, graph.Attrs{Axes: []int{0}}, table, b.Convert(b.Reshape(positions, positions.Len()), graph.I64))
	return b.Broadcast(b.Reshape(rows, slices.Concat(positions.Shape, pairs.With(side, 1))...), slices.Concat(positions.Shape, pairs))
}
