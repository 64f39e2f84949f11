package graph

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// Ops that slide Attrs.Stencil over images.
const (
	// Conv2D correlates images [N, C, H, W] with filters [F, C, KH, KW], giving [N, F, OH, OW].
	Conv2D Op = "conv2d"
	// MaxPool takes the maximum of each window of [..., H, W], ignoring padding.
	// The first of several equal maxima gets the gradient.
	MaxPool Op = "max_pool"
)

// Windows pads x with fill as the stencil says, and unfolds it.
func (b *Builder) Windows(x *Value, s Stencil, fill float64) *Value {
	if _, err := s.positions(x.Type); err != nil {
		b.Fail(err)
	}
	size := [2]int{x.Dim(-2) + s.Before[0] + s.After[0], x.Dim(-1) + s.Before[1] + s.After[1]}
	x = b.padImage(x, size, s.Before, [2]int{1, 1}, fill)
	s.Before, s.After = [2]int{}, [2]int{}
	return b.With(Unfold, Attrs{Stencil: s}, x)
}

// padImage is a Pad of the last two axes.
func (b *Builder) padImage(x *Value, size, start, step [2]int, fill float64) *Value {
	if size == [2]int{x.Dim(-2), x.Dim(-1)} {
		return x
	}
	lead := x.Rank() - 2
	return b.With(Pad, Attrs{
		Type:  Type{x.DType, slices.Concat(x.Shape[:lead], size[:])},
		Start: append(make([]int, lead), start[:]...),
		Step:  append(slices.Repeat([]int{1}, lead), step[:]...),
		Value: fill,
	}, x)
}

// cropImage is a Slice of the last two axes.
func (b *Builder) cropImage(x *Value, size, start [2]int) *Value {
	return b.Slice(b.Slice(x, x.Rank()-2, start[0], 1, size[0]), x.Rank()-1, start[1], 1, size[1])
}

// fold adds windows [..., OH, OW, KH, KW] back into an image of the given size.
func (b *Builder) fold(windows *Value, s Stencil, size [2]int) *Value {
	lead := windows.Rank() - 4
	if s.Stride == s.Size && s.Dilation == [2]int{1, 1} { // the windows tile the image
		tiles := b.Transpose(windows, append(lists.Iota(lead), lead, lead+2, lead+1, lead+3)...)
		image := b.Reshape(tiles, slices.Concat(windows.Shape[:lead], Shape{windows.Dim(-4) * s.Size[0], windows.Dim(-3) * s.Size[1]})...)
		return b.padImage(image, size, [2]int{}, [2]int{1, 1}, 0)
	}
	var sum *Value
	for i := range s.Size[0] {
		for j := range s.Size[1] {
			tap := b.Reshape(b.Slice(b.Slice(windows, lead+2, i, 1, 1), lead+3, j, 1, 1), windows.Shape[:lead+2]...)
			sum = b.accumulate(sum, b.padImage(tap, size, [2]int{i * s.Dilation[0], j * s.Dilation[1]}, s.Stride, 0))
		}
	}
	return sum
}

func init() {
	defs[Unfold] = &def{
		class: View, arity: 1, attrs: "stencil",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			shape, err := a.Stencil.positions(in[0])
			if err == nil && (a.Stencil.Before != [2]int{} || a.Stencil.After != [2]int{}) {
				err = errors.New("want a stencil with no padding")
			}
			return []Type{{in[0].DType, slices.Concat(shape, a.Stencil.Size[:])}}, err
		},
		walk: func(n *Node) layout.Walk {
			r, s := n.In[0].Rank(), n.Stencil
			w := layout.Slice(n.In[0].Shape, n.Out[0].Shape, nil, slices.Concat(slices.Repeat([]int{1}, r-2), s.Stride[:]))
			w.Along = append(w.Along, layout.Along{Axis: r - 2, Step: s.Dilation[0]}, layout.Along{Axis: r - 1, Step: s.Dilation[1]})
			return w
		},
		grad: unary(func(b *Builder, n *Node, dy *Value) *Value {
			return b.fold(dy, n.Stencil, [2]int{n.In[0].Dim(-2), n.In[0].Dim(-1)})
		}),
		shard: func(n *Node) *mesh.Rule {
			r := n.In[0].Rank()
			return ruleOf(byAxis(n.Out[0], r-2, r-1, r, r+1), byAxis(n.In[0], r-2, r-1))
		},
	}
	defs[Conv2D] = &def{
		class: Composite, traits: Multiplies, arity: 2, attrs: "stencil",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			x, w := in[0], in[1]
			if x.Rank() != 4 || w.Rank() != 4 || !w.Equal(Type{x.DType, Shape{w.Dim(0), x.Dim(1), a.Stencil.Size[0], a.Stencil.Size[1]}}) {
				return nil, fmt.Errorf("images %v do not match filters %v of size %v", x, w, a.Stencil.Size)
			}
			shape, err := a.Stencil.positions(x)
			if err != nil {
				return nil, err
			}
			return []Type{{x.DType, shape.With(1, w.Dim(0))}}, nil
		},
		decompose: func(b *Builder, n *Node) []*Value {
			x, w, out := n.In[0], n.In[1], n.Out[0].Shape
			batch, filters, taps := out[0], out[1], w.Shape[1:].Len()
			patches := b.Reshape(b.Transpose(b.Windows(x, n.Stencil, 0), 0, 1, 4, 5, 2, 3), batch, taps, out[2]*out[3])
			each := b.Broadcast(b.Reshape(w, 1, filters, taps), Shape{batch, filters, taps})
			return []*Value{b.Reshape(b.Op(MatMul, each, patches), out...)}
		},
		grad: func(b *Builder, n *Node, dy []*Value, _ []bool) []*Value {
			return []*Value{b.convImageGrad(n, dy[0]), b.convFilterGrad(n, dy[0])}
		},
	}
	defs[MaxPool] = &def{
		class: Composite, traits: Nonlinear, arity: 1, attrs: "stencil",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			shape, err := a.Stencil.positions(in[0])
			return []Type{{in[0].DType, shape}}, err
		},
		decompose: func(b *Builder, n *Node) []*Value {
			w := b.Windows(n.In[0], n.Stencil, math.Inf(-1))
			return []*Value{b.Reshape(b.Reduce(ReduceMax, w, w.Rank()-2, w.Rank()-1), n.Out[0].Shape...)}
		},
		grad: unary((*Builder).maxPoolGrad),
	}
}

// convImageGrad is itself a convolution: of dy, spread out by the stride, with the flipped filters.
func (b *Builder) convImageGrad(n *Node, dy *Value) *Value {
	x, w, s := n.In[0], n.In[1], n.Stencil
	var size, start, wanted [2]int
	for i := range 2 {
		start[i] = s.reach(i) - 1
		wanted[i] = x.Dim(i-2) + start[i]
		size[i] = wanted[i] + s.Before[i] + s.After[i]
		w = b.Slice(w, 2+i, s.Size[i]-1, -1, s.Size[i])
	}
	spread := b.cropImage(b.padImage(dy, size, start, s.Stride, 0), wanted, s.Before)
	back := Stencil{Size: s.Size, Stride: [2]int{1, 1}, Dilation: s.Dilation}
	return b.With(Conv2D, Attrs{Stencil: back}, spread, b.Transpose(w, 1, 0, 2, 3))
}

func (b *Builder) convFilterGrad(n *Node, dy *Value) *Value {
	x, w := n.In[0], n.In[1]
	filters := w.Dim(0)
	pixels := dy.Len() / filters
	patches := b.Reshape(b.Transpose(b.Windows(x, n.Stencil, 0), 0, 2, 3, 1, 4, 5), pixels, w.Len()/filters)
	return b.Reshape(b.Op(MatMul, b.Reshape(b.Transpose(dy, 1, 0, 2, 3), filters, pixels), patches), w.Shape...)
}

func (b *Builder) maxPoolGrad(n *Node, dy *Value) *Value {
	x, s := n.In[0], n.Stencil
	w := b.Windows(x, s, math.Inf(-1))
	r := w.Rank()
	each := func(v *Value) *Value {
		return b.Broadcast(b.Reshape(v, slices.Concat(v.Shape, Shape{1, 1})...), w.Shape)
	}
	taps := Type{x.DType, Shape{s.Size[0] * s.Size[1]}}
	// Earlier taps rank higher, and all rank above 0.
	rank := b.Broadcast(b.Reshape(b.Op(Sub, b.Fill(taps, float64(taps.Len())), b.Iota(taps, 0)), s.Size[:]...), w.Shape)
	winner := b.spread(ReduceMax, b.where(b.Op(Eq, w, each(n.Out[0])), rank), r-2, r-1)
	padded := w.Node.In[0]
	grad := b.fold(b.where(b.Op(Eq, rank, winner), each(dy)), s, [2]int{padded.Dim(-2), padded.Dim(-1)})
	return b.cropImage(grad, [2]int{x.Dim(-2), x.Dim(-1)}, s.Before)
}
