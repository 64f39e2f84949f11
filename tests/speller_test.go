package tests

import (
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// speller writes the fusable patterns with stock ops, in the ways that Gorgonia
// programs do. Wherever there is more than one way, it asks choose.
type speller struct {
	*net
	choose   func(topic string, options []string) string
	weights  G.Nodes         // the inputs that get gradients
	read     G.Nodes         // intermediates that the program also reads
	counts   map[string]int  // the fusions that must fire
	exact    G.Nodes         // ids, angles and state, which no precision may round; nor what is computed from these alone
	states   G.Nodes         // the targets of Set
	feeds    []func(run int) // bind the inputs that change from run to run
	hostile  bool            // inputs may be views and padding is poisoned; a reference takes plain tensors and clean padding
	mixed    bool            // patterns stand among ops that fuse in ways of their own, so that only values are certain
	stock    bool            // there is no dropout, whose mask and gradient are not Gorgonia's
	drops    bool            // there is a dropout
	flawed   bool            // near misses may creep in, so that only values are certain
	refusals []string        // the machine may give an error that mentions one of these
	reports  []string        // what the report must mention
}

// pick returns one of the options, of which the first is the most usual.
func (s *speller) pick(topic string, options ...string) string { return s.choose(topic, options) }

// flaw reports whether to make a near miss here.
func (s *speller) flaw(topic string) bool {
	return s.flawed && s.pick(topic, "right", "right", "right", "wrong") == "wrong"
}

func (s *speller) weight(deviation float64, shape ...int) *G.Node {
	w := s.random(deviation, shape...)
	if form := s.pick("an input is", "dense", "a slice", "transposed"); form != "dense" && s.hostile {
		accepted(G.Let(w, viewOf(w.Value().(*tensor.Dense), form == "a slice")))
	}
	s.weights = append(s.weights, w)
	return w
}

// viewOf returns x's elements in another layout: as columns of a wider tensor, or with the axes reversed in memory.
func viewOf(x *tensor.Dense, sliced bool) *tensor.Dense {
	shape, last := x.Shape().Clone(), x.Dims()-1
	if slices.Contains(shape, 1) { // slicing would drop that axis
		return x
	}
	var view *tensor.Dense
	if sliced {
		shape[last] += 3
		part, err := tensor.New(tensor.Of(x.Dtype()), tensor.WithShape(shape...)).Slice(append(make([]tensor.Slice, last), G.S(1, shape[last]-2))...)
		accepted(err)
		view = part.(*tensor.Dense)
	} else {
		slices.Reverse(shape)
		view = tensor.New(tensor.Of(x.Dtype()), tensor.WithShape(shape...))
		accepted(view.T())
	}
	at := view.Iterator()
	for i := range x.Size() {
		j, err := at.Next()
		accepted(err)
		view.Set(j, x.Get(i))
	}
	return view
}

// accepted is Must for calls that give no node.
func accepted(err error) {
	if err != nil {
		panic(err)
	}
}

func (s *speller) dropout(x *G.Node, p float64) *G.Node {
	if s.stock {
		return x
	}
	s.drops = true
	return must(G.Dropout(x, p))
}

// either applies a commutative op with its operands in either order.
func (s *speller) either(topic string, op func(a, b *G.Node) (*G.Node, error), a, b *G.Node) *G.Node {
	if s.pick(topic, "second", "first") == "first" {
		a, b = b, a
	}
	return must(op(a, b))
}

func reshaped(x *G.Node, shape ...int) *G.Node {
	if slices.Equal(x.Shape(), shape) {
		return x
	}
	return must(G.Reshape(x, shape))
}

// scalar is exactly, but for flaws.
func (s *speller) scalar(x float64, like *G.Node) *G.Node {
	if s.flaw("number") {
		x += []float64{1, x / 200, -x / 2}[s.rand.IntN(3)]
	}
	return s.exactly(x, like)
}

// exactly returns x in a form that elementwise ops accept beside like.
func (s *speller) exactly(x float64, like *G.Node) *G.Node {
	var n *G.Node
	switch s.pick("numbers", "constants", "scalar inputs", "tensor inputs") {
	case "scalar inputs":
		n = G.NewScalar(s.ExprGraph, s.dt, G.WithName(fmt.Sprint("number", len(s.AllNodes()))), G.WithValue(s.number(x)))
	case "tensor inputs":
		n = s.input(list{x}, like.Shape()...)
	default:
		return s.constant(x)
	}
	if x == math.Floor(x) { // an exponent or an id
		s.kept(n)
	}
	return n
}

func (s *speller) times(x *G.Node, c float64) *G.Node {
	factor, op := s.scalar(c, x), G.HadamardProd
	if factor.IsScalar() && s.pick("scaling op", "HadamardProd", "Mul") == "Mul" {
		op = G.Mul
	}
	return s.either("constant", op, x, factor)
}

func (s *speller) plus(x *G.Node, c float64) *G.Node {
	return s.either("constant", G.Add, x, s.scalar(c, x))
}

// matMul multiplies a matrix by new weights.
func (s *speller) matMul(x *G.Node, width int) *G.Node {
	depth := x.Shape()[1]
	deviation := 1 / math.Sqrt(float64(depth))
	if s.pick("weights", "plain", "transposed") == "transposed" {
		return must(G.Mul(x, must(G.Transpose(s.weight(deviation, width, depth)))))
	}
	return must(G.Mul(x, s.weight(deviation, depth, width)))
}

func (s *speller) biased(x *G.Node) *G.Node {
	shape := x.Shape()
	width, leading := shape[len(shape)-1], []byte{0, 1}[:len(shape)-1]
	switch s.pick("bias", "row", "vector", "row first", "full", "none") {
	case "row":
		return must(G.BroadcastAdd(x, s.weight(0.3, append(slices.Repeat([]int{1}, len(leading)), width)...), nil, leading))
	case "row first":
		return must(G.BroadcastAdd(s.weight(0.3, append(slices.Repeat([]int{1}, len(leading)), width)...), x, leading, nil))
	case "vector":
		return must(G.BroadcastAdd(x, s.weight(0.3, width), nil, leading))
	case "full":
		return must(G.Add(x, s.weight(0.3, shape...)))
	}
	return x
}

// project maps the last axis of a matrix, or of a batch of matrices, to width.
func (s *speller) project(x *G.Node, width int) *G.Node {
	shape := x.Shape()
	if len(shape) == 2 {
		return s.biased(s.matMul(x, width))
	}
	y := s.matMul(reshaped(x, shape[0]*shape[1], shape[2]), width)
	if s.pick("bias is added", "before the reshape", "after the reshape") == "after the reshape" {
		return s.biased(reshaped(y, shape[0], shape[1], width))
	}
	return reshaped(s.biased(y), shape[0], shape[1], width)
}

// flattened returns x [batch, length, width] as it is or as a matrix.
func (s *speller) flattened(x *G.Node) *G.Node {
	if shape := x.Shape(); s.pick("data", "2-D", "3-D") == "2-D" {
		return reshaped(x, shape[0]*shape[1], shape[2])
	}
	return x
}

// residual, like the other patterns, maps [batch, length, width] to the same shape.
func (s *speller) residual(x *G.Node) *G.Node {
	branch := s.project(s.flattened(x), x.Shape()[2])
	dropped := s.dropout(branch, map[string]float64{"0.25": 0.25, "0": 0, "1": 1}[s.pick("p", "0.25", "0", "1")])
	switch s.pick("residual reads", "nothing", "the sum", "the dropout") {
	case "the dropout":
		s.read, s.reports = append(s.read, dropped), append(s.reports, "residual_dropout_bias: not fused: the result of dropout")
	case "the sum":
		s.read = append(s.read, branch)
		fallthrough
	default:
		s.counts["residual_dropout_bias"]++
	}
	return s.either("residual", G.Add, reshaped(dropped, x.Shape()...), x)
}

// gated returns act(z) * up.
func (s *speller) gated(z, up *G.Node) *G.Node {
	product := func(a, b *G.Node) *G.Node { return s.either("gate", G.HadamardProd, a, b) }
	switch s.pick("activation", "GELU", "SiLU", "SiLU by division", "Rectify", "strict ReLU", "sigmoid") {
	case "sigmoid":
		return product(must(G.Sigmoid(z)), up)
	case "SiLU":
		return product(product(z, must(G.Sigmoid(z))), up)
	case "SiLU by division":
		return product(must(G.HadamardDiv(z, s.plus(must(G.Exp(must(G.Neg(z)))), 1))), up)
	case "Rectify":
		return product(must(G.Rectify(z)), up)
	case "strict ReLU":
		return product(product(z, must(G.Gt(z, s.constant(0), true))), up)
	}
	var cube *G.Node
	switch s.pick("cube", "Cube", "Pow", "products", "Square") {
	case "Cube":
		cube = must(G.Cube(z))
	case "Pow":
		if s.flaw("exponent") {
			cube = must(G.Pow(z, s.exactly(4, z)))
		} else {
			cube = must(G.Pow(z, s.exactly(3, z)))
		}
	case "products":
		cube = product(must(G.HadamardProd(z, z)), z)
	default:
		cube = product(must(G.Square(z)), z)
	}
	inner, cubic := math.Sqrt(2/math.Pi), 0.044715
	if s.pick("digits", "all", "4") == "4" {
		inner, cubic = 0.7979, 0.04472
	}
	curve := s.plus(must(G.Tanh(s.times(must(G.Add(z, s.times(cube, cubic))), inner))), 1)
	switch s.pick("half", "first", "on the curve", "last", "divided", "after the gate") {
	case "first":
		return product(product(s.times(z, 0.5), curve), up)
	case "on the curve":
		return product(product(z, s.times(curve, 0.5)), up)
	case "last":
		return product(s.times(product(z, curve), 0.5), up)
	case "divided":
		return product(must(G.HadamardDiv(product(z, curve), s.scalar(2, z))), up)
	}
	return s.times(product(product(z, curve), up), 0.5)
}

func (s *speller) gate(x *G.Node) *G.Node {
	width, in := x.Shape()[2], s.flattened(x)
	var z, up *G.Node
	switch layout := s.pick("products", "two", "one, gate first", "one, gate second"); layout {
	case "two":
		z, up = s.project(in, width), s.project(in, width)
	default:
		both := s.project(in, 2*width)
		if z, up = lastAxis(both, 0, width), lastAxis(both, width, 2*width); layout == "one, gate second" {
			z, up = up, z
		}
	}
	if s.pick("gate reads", "nothing", "the product") == "nothing" {
		s.counts["dual_gemm_glu"]++
	} else {
		s.read, s.reports = append(s.read, z), append(s.reports, "dual_gemm_glu: not fused")
	}
	return reshaped(s.gated(z, up), x.Shape()...)
}

// matrixGate looks like a gate, but its last Mul is a matmul.
func (s *speller) matrixGate(x *G.Node) *G.Node {
	rows := x.Shape()[0] * x.Shape()[1]
	in := reshaped(x, rows, x.Shape()[2])
	z := s.project(in, rows)
	y := must(G.Mul(must(G.HadamardProd(z, must(G.Sigmoid(z)))), s.project(in, x.Shape()[2])))
	return reshaped(must(G.HadamardDiv(y, s.constant(float64(rows)))), x.Shape()...)
}
