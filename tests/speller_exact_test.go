package tests

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

// This file spells ids, angles and state. Float32 holds each id and angle exactly, and BF16 does not.

// kept marks n as a value that must not be rounded.
func (s *speller) kept(n *G.Node) *G.Node {
	s.exact = append(s.exact, n)
	return n
}

func generate[T int | int64 | float64](n int, at func(i int) T) []T {
	data := make([]T, n)
	for i := range data {
		data[i] = at(i)
	}
	return data
}

func (s *speller) normal(n int) list {
	return generate(n, func(int) float64 { return float64(float32(s.rand.NormFloat64())) })
}

func intVector(data []int) *tensor.Dense {
	return tensor.New(tensor.WithShape(len(data)), tensor.WithBacking(slices.Clone(data)))
}

func (s *speller) ints(data []int) *G.Node {
	return G.NodeFromAny(s.ExprGraph, intVector(data), G.WithName(fmt.Sprint("ints", len(s.AllNodes()))))
}

func (s *speller) rows(table *G.Node, indices []int) *G.Node {
	return must(G.ByIndices(table, s.ints(indices), 0))
}

// moved rearranges the rows of x, in ways that put it in memory.
func (s *speller) moved(x *G.Node) *G.Node {
	n := x.Shape()[0]
	switch s.pick("rows are", "left alone", "gathered", "joined and gathered", "rotated") {
	case "gathered":
		return s.rows(x, s.rand.Perm(n))
	case "joined and gathered":
		return s.rows(must(G.Concat(0, x, must(G.Sub(x, s.constant(1))))), s.rand.Perm(2 * n)[:n])
	case "rotated":
		return must(G.Concat(0, must(G.Slice(x, G.S(2, n))), must(G.Slice(x, G.S(0, 2)))))
	}
	return x
}

// numbered returns a vector of n whole numbers, from first to about first+spread.
func (s *speller) numbered(n, first, spread int) *G.Node {
	offsets := generate(n, func(int) int { return s.rand.IntN(spread) })
	from := func(first int) *G.Node {
		return s.kept(s.input(generate(n, func(i int) float64 { return float64(first + offsets[i]) }), n))
	}
	var v *G.Node
	switch s.pick("whole numbers are", "floats", "Ints", "counted from a start", "picked by a product", "maxima") {
	case "floats":
		v = from(first)
	case "Ints":
		v = must(G.ConvType(s.ints(generate(n, func(i int) int { return first + offsets[i] })), tensor.Int, s.dt))
	case "counted from a start":
		v = from(0)
		v = must(G.Add(v, s.exactly(float64(first), v)))
	case "picked by a product":
		oneHot := make(list, n*n)
		for i, j := range s.rand.Perm(n) {
			oneHot[i*n+j] = 1
		}
		v = must(G.Mul(s.kept(s.input(oneHot, n, n)), from(first)))
	default:
		v = must(G.Max(reshaped(must(G.Concat(0, from(first), from(first-1))), 2, n), 0))
	}
	if v = s.moved(v); s.pick("whole numbers are also", "unread", "read") == "read" && v.Op() != nil {
		s.read = append(s.read, v)
	}
	return v
}

// compared scales, mixes or adds to the rows of x, as their ids decide.
func (s *speller) compared(x *G.Node) *G.Node {
	n, width := x.Shape()[0]*x.Shape()[1], x.Shape()[2]
	first, flat := s.size(1000, 50000, 1<<24-8), reshaped(x, n, width)
	ids := s.numbered(n, first, 4)
	compare := map[string]func(a, b *G.Node, same bool) (*G.Node, error){
		"==": G.Eq, "!=": G.Ne, "<": G.Lt, "<=": G.Lte, ">": G.Gt, ">=": G.Gte,
	}[s.pick("comparison", "==", "!=", "<", "<=", ">", ">=")]
	var chosen *G.Node
	switch s.pick("ids are", "compared with a number", "compared with others", "compared in pairs", "halved", "indices") {
	case "compared with a number":
		chosen = must(compare(ids, s.exactly(float64(first+1), ids), true))
	case "compared with others":
		chosen = must(compare(ids, s.numbered(n, first, 4), true))
	case "compared in pairs":
		column, row, err := G.Broadcast(reshaped(ids, n, 1), reshaped(ids, 1, n), G.NewBroadcastPattern([]byte{1}, []byte{0}))
		accepted(err)
		return reshaped(s.times(must(G.Mul(must(compare(column, row, true)), flat)), 1/float64(n)), x.Shape()...)
	case "halved":
		half := must(G.HadamardProd(ids, s.constant(0.5)))
		chosen = must(G.Sub(half, must(G.Floor(half))))
	default:
		at := must(G.ConvType(must(G.Sub(ids, s.exactly(float64(first-1), ids))), s.dt, tensor.Int))
		return reshaped(must(G.Add(flat, must(G.ByIndices(s.weight(1, 5, width), at, 0)))), x.Shape()...)
	}
	return reshaped(must(G.BroadcastHadamardProd(flat, reshaped(chosen, n, 1), nil, []byte{1})), x.Shape()...)
}

// angles returns [n, count] products of a position of up to 14 bits and a frequency of 9.
func (s *speller) angles(n, count int) *G.Node {
	first := s.size(4000, 300, 16000)
	frequency := func(int) float64 { return float64(257+2*s.rand.IntN(128)) / 512 }
	form := s.pick("angles come from", "a broadcast", "Mul", "BatchedMatMul", "OuterProd", "Concat", "a table")
	if form == "a table" {
		return s.rows(s.kept(s.input(generate(n*count, func(i int) float64 { return float64(first+i) * frequency(i) }), n, count)), s.rand.Perm(n))
	}
	positions := s.numbered(n, first, n)
	if form == "Concat" {
		var columns G.Nodes
		for i := range count {
			columns = append(columns, reshaped(must(G.HadamardProd(positions, s.constant(1/float64(int(2)<<(i%8))))), n, 1))
		}
		return must(G.Concat(1, columns...))
	}
	frequencies := func(shape ...int) *G.Node { return s.kept(s.input(generate(count, frequency), shape...)) }
	switch form {
	case "Mul":
		return must(G.Mul(reshaped(positions, n, 1), frequencies(1, count)))
	case "BatchedMatMul":
		return reshaped(swapLast(must(G.BatchedMatMul(frequencies(1, count, 1), reshaped(positions, 1, 1, n)))), n, count)
	case "OuterProd":
		return must(G.OuterProd(positions, frequencies(count)))
	}
	return must(G.BroadcastHadamardProd(reshaped(positions, n, 1), frequencies(1, count), []byte{1}, []byte{0}))
}

// positioned gives x a position embedding, far into a sequence.
func (s *speller) positioned(x *G.Node) *G.Node {
	shape := x.Shape()
	form := s.pick("embedding", "rotary", "rotary", "sinusoidal", "nn.RoPE")
	if form == "nn.RoPE" {
		start := s.ints(generate(shape[0], func(int) int { return s.rand.IntN(100000) }))
		return reshaped(must(nn.RoPE(reshaped(x, shape[0], 1, shape[1], shape[2]), nn.RoPEOptions{Start: start})), shape...)
	}
	angles := s.moved(s.angles(shape[0]*shape[1], shape[2]/2))
	if form == "sinusoidal" {
		return must(G.Add(x, reshaped(must(G.Concat(1, must(G.Sin(angles)), must(G.Cos(angles)))), shape...)))
	}
	angles, x = reshaped(must(G.Concat(1, angles, angles)), shape...), s.project(x, shape[2])
	return must(G.Add(must(G.HadamardProd(x, must(G.Cos(angles)))), must(G.HadamardProd(rotateHalves(x), must(G.Sin(angles))))))
}

// pooled adds to x the mean of many rows of a small table, each of whose gradients is then a long sum of equal terms.
func (s *speller) pooled(x *G.Node) *G.Node {
	const count = 1 << 15
	rows := s.rows(s.weight(1, 3, 2), generate(count, func(int) int { return max(0, s.rand.IntN(100)-97) }))
	pairs := reshaped(x, x.Shape().TotalSize()/2, 2)
	return reshaped(must(G.BroadcastAdd(pairs, reshaped(must(G.Mean(rows, 0)), 1, 2), nil, []byte{0})), x.Shape()...)
}

// carried adds a state that changes on each run by less than BF16 can tell.
func (s *speller) carried(x *G.Node) *G.Node {
	flat := reshaped(x, x.Shape()[0]*x.Shape()[1], x.Shape()[2])
	state := s.kept(s.random(1, flat.Shape()...))
	decayed := func() *G.Node { return must(G.HadamardProd(state, s.constant(0.999))) }
	step := func() *G.Node { return s.times(flat, 0.001) }
	var next *G.Node
	switch s.pick("state", "averages", "decays", "sums", "counts") {
	case "averages":
		next = s.either("state comes", G.Add, decayed(), step())
	case "decays":
		next = decayed()
	case "sums":
		next = must(G.Sub(state, step()))
	default:
		next = must(G.Add(state, s.constant(1)))
	}
	G.Set(state, s.moved(s.kept(next)))
	s.states = append(s.states, state)
	switch s.pick("the model reads", "the state", "the next state", "a product of the state", "no state") {
	case "the state":
		return reshaped(must(G.Add(flat, state)), x.Shape()...)
	case "the next state":
		return reshaped(must(G.Add(flat, next)), x.Shape()...)
	case "a product of the state":
		return reshaped(must(G.Add(flat, s.project(state, x.Shape()[2]))), x.Shape()...)
	}
	return must(G.Tanh(x))
}
