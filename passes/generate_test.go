package passes

import (
	"math"
	"slices"

	"pgregory.net/rapid"

	"github.com/fusegraph/fusegraph/graph"
)

// maker builds a graph from rapid's choices.
type maker struct {
	*graph.Builder
	t       *rapid.T
	p       program
	outputs []*graph.Value
}

func generate(t *rapid.T, build func(g *maker) *graph.Value) program {
	g := &maker{t: t, p: program{fixed: map[int]bool{}}}
	var err error
	g.p.Graph, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		g.Builder = b
		last := build(g)
		return append(g.outputs, last)
	})
	if err != nil {
		t.Fatal(err)
	}
	return g.p
}

func (g *maker) between(lo, hi int) int { return rapid.IntRange(lo, hi).Draw(g.t, "int") }
func (g *maker) flip() bool             { return rapid.Bool().Draw(g.t, "bool") }

func oneOf[T int | float64 | graph.Op](g *maker, options ...T) T {
	return options[g.between(0, len(options)-1)]
}

func typeOf(shape ...int) graph.Type { return graph.Type{DType: graph.F64, Shape: shape} }

func (g *maker) input(shape ...int) *graph.Value {
	v := g.Input(typeOf(shape...))
	g.p.inputs = append(g.p.inputs, noise(len(g.p.inputs), v.Len()))
	return v
}

// given returns the values as a constant, or as an input that gets no gradient.
func (g *maker) given(values []float64, shape ...int) *graph.Value {
	if g.flip() {
		return g.Const(graph.NewTensor(typeOf(shape...), values))
	}
	g.p.fixed[len(g.p.inputs)], g.p.inputs = true, append(g.p.inputs, values)
	return g.Input(typeOf(shape...))
}

// number is x in the shape of like.
func (g *maker) number(x float64, like *graph.Value) *graph.Value {
	return g.Broadcast(g.given([]float64{x}), like.Shape)
}

// join applies a commutative op to the operands, in any order and with any brackets.
func (g *maker) join(op graph.Op, operands ...*graph.Value) *graph.Value {
	operands = rapid.Permutation(operands).Draw(g.t, "order")
	for len(operands) > 1 {
		i := g.between(0, len(operands)-2)
		operands = slices.Replace(operands, i, i+2, g.Op(op, operands[i], operands[i+1]))
	}
	return operands[0]
}

// reshaped returns x in any shape.
func (g *maker) reshaped(x *graph.Value) *graph.Value {
	var shape graph.Shape
	rest := x.Len()
	for range g.between(0, 3) {
		if size := g.between(1, 4); rest%size == 0 {
			shape, rest = append(shape, size), rest/size
		}
	}
	return g.Reshape(x, append(shape, rest)...)
}

// permuted returns x with its axes in any order, and the order that undoes that.
func (g *maker) permuted(x *graph.Value) (*graph.Value, []int) {
	inverse := make([]int, x.Rank())
	for i := range inverse {
		inverse[i] = i
	}
	axes := rapid.Permutation(inverse).Draw(g.t, "axes")
	for i, axis := range axes {
		inverse[axis] = i
	}
	return g.Transpose(x, axes...), inverse
}

// stored returns an input of the given shape, whose axes lie in memory in any order.
func (g *maker) stored(shape ...int) *graph.Value {
	order, inverse := g.permuted(g.Fill(typeOf(shape...), 0))
	return g.Transpose(g.input(order.Shape...), inverse...)
}

// repeated returns an input that is broadcast along some axes of shape.
func (g *maker) repeated(shape graph.Shape) *graph.Value {
	return g.Broadcast(g.input(g.narrowed(shape)...), shape)
}

func (g *maker) narrowed(shape graph.Shape) graph.Shape {
	shape = slices.Clone(shape)
	for i := range shape {
		if g.flip() {
			shape[i] = 1
		}
	}
	return shape
}

func (g *maker) dropout(x *graph.Value) *graph.Value {
	drop := graph.Drop{P: oneOf(g, 0, 0.5, 1), Ordinal: len(g.p.inputs), Training: g.flip(), Downgrade: g.flip()}
	return g.With(graph.Dropout, graph.Attrs{Drop: drop}, x)
}

// gate returns the factors of an activation of z.
func (g *maker) gate(z *graph.Value) []*graph.Value {
	c := func(x float64) *graph.Value { return g.number(x, z) }
	var curve *graph.Value
	switch g.between(0, 7) {
	case 0:
		return []*graph.Value{z, g.Op(graph.Sigmoid, z)}
	case 1:
		return []*graph.Value{g.Op(graph.Div, z, g.join(graph.Add, c(1), g.Op(graph.Exp, g.Op(graph.Neg, z))))}
	case 2:
		return []*graph.Value{z, g.Op(oneOf(g, graph.Ge, graph.Gt), z, c(0))}
	case 3:
		return []*graph.Value{g.join(graph.Max, z, g.Fill(z.Type, 0))}
	case 4:
		curve = g.Op(graph.Erf, g.Op(graph.Div, z, g.Op(graph.Sqrt, c(2))))
	case 5:
		curve = g.Op(graph.Tanh, g.join(graph.Mul, c(0.7979), z, g.join(graph.Add, c(1), g.join(graph.Mul, z, z, c(0.0447)))))
	case 6:
		curve = g.Op(graph.Tanh, g.join(graph.Add, g.join(graph.Mul, c(0.797885), z), g.join(graph.Mul, c(0.035677), z, z, z)))
	default:
		cubic := g.join(graph.Mul, c(0.044715), g.Op(graph.Pow, z, c(3)))
		curve = g.Op(graph.Tanh, g.join(graph.Mul, g.Op(graph.Sqrt, g.Op(graph.Div, c(2), c(math.Pi))), g.join(graph.Add, z, cubic)))
	}
	if g.flip() {
		return []*graph.Value{c(0.5), g.join(graph.Add, z, g.join(graph.Mul, z, curve))}
	}
	return []*graph.Value{c(0.5), z, g.join(graph.Add, c(1), curve)}
}

// softmax normalizes the last axis of x.
func (g *maker) softmax(x *graph.Value) *graph.Value {
	last := x.Rank() - 1
	plain := func(x *graph.Value, axis int) *graph.Value {
		shifted := g.Op(graph.Sub, x, g.Broadcast(g.Reduce(graph.ReduceMax, x, axis), x.Shape))
		if g.flip() {
			return g.With(graph.Softmax, graph.Attrs{Axes: []int{axis}}, []*graph.Value{x, shifted}[g.between(0, 1)])
		}
		e := g.Op(graph.Exp, shifted)
		return g.Op(graph.Div, e, g.Broadcast(g.Reduce(graph.ReduceSum, e, axis), x.Shape))
	}
	if g.flip() {
		return g.Reshape(plain(g.Reshape(x, x.Len()/x.Dim(-1), x.Dim(-1)), 1), x.Shape...)
	}
	moved, inverse := g.permuted(x)
	return g.Transpose(plain(moved, inverse[last]), inverse...)
}

// function applies an elementwise function to scores [batch, heads, queries, keys], or none.
func (g *maker) function(s *graph.Value) *graph.Value {
	table := func(shape ...int) *graph.Value {
		return g.Broadcast(g.given(noise(len(g.p.inputs), graph.Shape(shape).Len()), shape...), s.Shape)
	}
	switch g.between(0, 9) {
	case 5:
		return g.join(graph.Mul, g.Op(graph.Tanh, g.Op(graph.Div, s, g.number(5, s))), g.number(5, s))
	case 6:
		moved, inverse := g.permuted(s)
		return g.join(graph.Add, g.Transpose(g.Op(graph.Sin, moved), inverse...), s)
	case 7:
		return g.join(graph.Mul, s, g.repeated(s.Shape))
	case 8:
		return g.Op(graph.Sub, s, g.join(graph.Mul, table(1, s.Dim(1), 1, 1), table(1, 1, s.Dim(2), s.Dim(3))))
	case 9:
		g.p.fixed[len(g.p.inputs)] = true
		return g.Op(graph.Select, g.Scalar(graph.Gt, g.repeated(s.Shape), 0), s, g.Fill(s.Type, -1e4))
	}
	return s
}

// mask returns something to add to scores of the given shape. Every row keeps a finite key.
func (g *maker) mask(shape graph.Shape) *graph.Value {
	r := len(shape)
	queries, keys := shape[r-2], shape[r-1]
	lo, hi, fill := g.between(-queries, 1), g.between(-1, keys), oneOf(g, -1e4, -1e5, -20)
	switch g.between(0, 3) {
	case 0:
		return g.repeated(shape)
	case 1:
		window := &graph.Window{Left: g.between(-1, 3), Right: g.between(-1, 2), Offset: g.between(-1, 2)}
		return g.Broadcast(g.With(graph.Band, graph.Attrs{Type: typeOf(queries, keys), Window: window, Value: fill}), shape)
	}
	small := g.narrowed(shape)
	if g.flip() {
		small[r-2], small[r-1] = queries, keys
		if lo <= min(0, keys-queries) && hi >= 0 && g.flip() {
			// A row or a column that is all -1e8 would cost the reference its digits.
			if fill = math.Inf(-1); queries == keys && g.flip() {
				fill = -1e8
			}
		}
	}
	values := make([]float64, small.Len())
	for at := range values {
		if i, j := at/small[r-1]%small[r-2], at%small[r-1]; j-i < lo || j-i > hi {
			values[at] = fill
		}
	}
	if g.flip() {
		values[g.between(0, len(values)-1)] = oneOf(g, 0, -1e4, 0.5)
	}
	return g.Broadcast(g.given(values, small...), shape)
}
