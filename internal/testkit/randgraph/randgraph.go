// Package randgraph makes seeded random graphs for differential tests. They mix
// every kind of op with views, shared values and axes of size 1, and keep their
// values small, so that results can be compared with a fixed tolerance.
package randgraph

import (
	"math/rand/v2"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// Case is a graph with values for its inputs.
type Case struct {
	Graph  *graph.Graph
	Inputs [][]float64
}

// Options shape the graphs.
type Options struct {
	DType graph.DType
	Sizes []int // the sizes that axes are drawn from
	// Smooth leaves out ops whose gradients jump, which rounding could tip either way.
	Smooth bool
}

const maxLen = 1 << 14

type generator struct {
	*graph.Builder
	*rand.Rand
	Options
	values  []*graph.Value
	floats  []*graph.Value // the floating-point inputs
	inputs  [][]float64
	ordinal int
}

// New returns the case for a seed. Half of the cases also ask for gradients.
func New(seed uint64, opts Options) (Case, error) {
	r := &generator{Rand: rand.New(rand.NewPCG(seed, 1)), Options: opts}
	g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		r.Builder = b
		r.values = append(r.values, r.input(r.shape(1+r.IntN(4))...))
		for range 2 + r.IntN(14) {
			// An op that does not fit its operand is simply left out.
			_ = b.Try(func() {
				if v := r.step(r.recent()); v != nil && v.Len() <= maxLen {
					r.values = append(r.values, v)
				}
			})
		}
		outputs := []*graph.Value{r.values[len(r.values)-1]}
		for range r.IntN(3) {
			outputs = append(outputs, pick(r, r.values))
		}
		if r.IntN(2) == 0 {
			xs := slices.Clone(r.floats)
			operands := append([]*graph.Value{outputs[0], r.input(outputs[0].Shape...)}, xs...)
			outputs = append(outputs, b.Node(graph.Grad, graph.Attrs{Count: 1}, operands...).Out...)
		}
		return outputs
	})
	return Case{g, r.inputs}, err
}

func pick[T int | graph.Op | graph.ActKind | *graph.Value](r *generator, from []T) T {
	return from[r.IntN(len(from))]
}

func (r *generator) recent() *graph.Value {
	return pick(r, r.values[max(0, len(r.values)-1-r.IntN(4)):])
}

func (r *generator) shape(rank int) graph.Shape {
	s := make(graph.Shape, rank)
	for i := range s {
		if s[i] = pick(r, r.Sizes); s[:i+1].Len() > maxLen/4 {
			s[i] = 1
		}
	}
	return s
}

func (r *generator) input(shape ...int) *graph.Value {
	v := r.Input(graph.Type{DType: r.DType, Shape: shape})
	data := make([]float64, v.Len())
	for i := range data {
		data[i] = float64(float32(2*r.Float64() - 1))
	}
	r.inputs, r.floats = append(r.inputs, data), append(r.floats, v)
	return v
}

// like returns another value of x's shape: an earlier one, or an input that may be broadcast.
func (r *generator) like(x *graph.Value) *graph.Value {
	if other := pick(r, r.values); other.Len() == x.Len() {
		return r.Reshape(other, x.Shape...)
	}
	shape := slices.Clone(x.Shape)
	for i := range shape {
		if r.IntN(3) == 0 {
			shape[i] = 1
		}
	}
	return r.Broadcast(r.input(shape...), x.Shape)
}

// weights returns an input of the given shape, scaled so that sums of k products stay small.
func (r *generator) weights(k int, shape ...int) *graph.Value {
	var w *graph.Value
	if n := len(shape); r.IntN(2) == 0 {
		w = r.Transpose(r.input(slices.Concat(shape[:n-2], []int{shape[n-1], shape[n-2]})...))
	} else {
		w = r.input(shape...)
	}
	for i := range r.inputs[len(r.inputs)-1] {
		r.inputs[len(r.inputs)-1][i] = float64(float32(r.inputs[len(r.inputs)-1][i] * 2 / float64(1+k/4)))
	}
	return w
}

func (r *generator) drop() graph.Drop {
	r.ordinal++
	return graph.Drop{P: 0.25 * float64(r.IntN(3)), Ordinal: r.ordinal, Training: r.IntN(4) > 0, Downgrade: r.IntN(4) == 0}
}

func (r *generator) act() graph.Act {
	kinds := []graph.ActKind{graph.SiLU, graph.GELUTanh, graph.GELUErf, graph.ReLU}
	if r.Smooth {
		kinds = kinds[:3]
	}
	return pick(r, kinds).Standard()
}

func (r *generator) step(x *graph.Value) *graph.Value {
	if x.Rank() == 0 {
		return r.Broadcast(x, r.shape(2))
	}
	axis := r.IntN(x.Rank())
	switch r.IntN(16) {
	case 0:
		return r.Op(pick(r, []graph.Op{graph.Neg, graph.Sin, graph.Tanh, graph.Sigmoid, graph.Softplus, graph.Erf}), x)
	case 1, 2, 3:
		return r.Op(pick(r, []graph.Op{graph.Add, graph.Sub, graph.Mul}), x, r.like(x))
	case 4:
		return r.Transpose(x, r.Perm(x.Rank())...)
	case 5:
		return r.Reshape(x, r.factors(x.Len())...)
	case 6:
		size, step := 1+r.IntN(x.Shape[axis]), pick(r, []int{1, 1, 2, -1})
		return r.Slice(x, axis, r.IntN(x.Shape[axis]), step, size)
	case 7:
		return r.reduce(x)
	case 8:
		return r.Concat(axis, x, r.like(x))
	case 9:
		return r.With(pick(r, []graph.Op{graph.Softmax, graph.LogSoftmax}), graph.Attrs{Axes: []int{axis}}, x)
	case 10:
		return r.With(graph.ResidualDropoutBias, graph.Attrs{Drop: r.drop()}, x, r.like(x), r.like(x))
	case 11, 12:
		return r.matmul(x)
	case 13:
		return r.attention(x)
	case 14:
		return r.stencil(x)
	default:
		indices := make([]float64, pick(r, r.Sizes))
		for i := range indices {
			indices[i] = float64(r.IntN(x.Shape[axis]))
		}
		at := r.Const(graph.NewTensor(graph.Type{DType: graph.I64, Shape: graph.Shape{len(indices)}}, indices))
		return r.With(graph.Gather, graph.Attrs{Axes: []int{axis}}, x, at)
	}
}

func (r *generator) factors(n int) graph.Shape {
	var shape graph.Shape
	for range r.IntN(4) {
		if size := pick(r, r.Sizes); n%size == 0 {
			shape, n = append(shape, size), n/size
		}
	}
	return slices.Insert(shape, r.IntN(len(shape)+1), n)
}

func (r *generator) reduce(x *graph.Value) *graph.Value {
	axes := r.Perm(x.Rank())[:1+r.IntN(x.Rank())]
	y := r.Reduce(graph.ReduceSum, x, axes...)
	if y = r.Scalar(graph.Mul, y, float64(y.Len())/float64(x.Len())); !r.Smooth && r.IntN(3) == 0 {
		y = r.Reduce(graph.ReduceMax, r.Op(graph.Add, x, r.input(x.Shape...)), axes...) // the noise breaks ties
	}
	if r.IntN(2) == 0 {
		return y
	}
	return r.Op(graph.Sub, x, r.Broadcast(r.Op(graph.Tanh, y), x.Shape))
}

func (r *generator) matmul(x *graph.Value) *graph.Value {
	if x.Rank() < 2 {
		x = r.Reshape(x, 1, x.Len())
	}
	k, n := x.Dim(-1), pick(r, r.Sizes)
	shape := slices.Concat(x.Shape[:x.Rank()-2], []int{k, n})
	if r.IntN(2) == 0 {
		return r.Op(graph.MatMul, x, r.weights(k, shape...))
	}
	out := r.Fill(graph.Type{DType: r.DType, Shape: x.Shape.With(x.Rank()-1, n)}, 0)
	return r.With(graph.DualGemmGLU, graph.Attrs{Act: r.act()}, x, r.weights(k, shape...), r.weights(k, shape...), r.like(out), out)
}

func (r *generator) attention(q *graph.Value) *graph.Value {
	if q.Rank() != 4 {
		q = r.Reshape(q, slices.Concat(graph.Shape{1, 1, 1}, q.Shape)[q.Rank()-1:]...)
	}
	k, v := q, r.like(q)
	if r.IntN(2) == 0 {
		shape := graph.Shape{q.Dim(0), pick(r, []int{1, q.Dim(1)}), pick(r, r.Sizes), q.Dim(3)}
		k, v = r.input(shape...), r.input(shape.With(3, pick(r, r.Sizes))...)
	}
	scale, mask := r.Fill(graph.Type{DType: r.DType}, 1/float64(q.Dim(3))), r.Fill(graph.Type{DType: r.DType, Shape: q.Shape.With(3, k.Dim(2))}, 0)
	if mask.Len() > maxLen {
		return nil
	}
	a := graph.Attrs{Drop: r.drop()}
	switch r.IntN(5) {
	case 0:
		mask = r.like(mask)
	case 1:
		scale = r.Op(graph.Mul, scale, r.input())
	case 2, 3:
		a.Window = &graph.Window{Left: r.IntN(6) - 1, Right: r.IntN(3) - 1, Offset: r.IntN(3) - 1}
	}
	return r.With(graph.Attention, a, q, k, v, scale, mask)
}

func (r *generator) stencil(x *graph.Value) *graph.Value {
	if x.Rank() != 4 {
		return nil
	}
	var s graph.Stencil
	for i := range 2 {
		s.Size[i], s.Stride[i], s.Dilation[i] = 1+r.IntN(3), 1+r.IntN(2), 1
		s.Before[i], s.After[i] = r.IntN(s.Size[i]), r.IntN(s.Size[i])
	}
	if !r.Smooth && r.IntN(2) == 0 {
		return r.With(graph.MaxPool, graph.Attrs{Stencil: s}, r.Op(graph.Add, x, r.input(x.Shape...)))
	}
	s.Dilation[r.IntN(2)] += r.IntN(2)
	w := r.weights(x.Dim(1)*s.Size[0]*s.Size[1], pick(r, r.Sizes), x.Dim(1), s.Size[0], s.Size[1])
	return r.With(graph.Conv2D, graph.Attrs{Stencil: s}, x, w)
}
