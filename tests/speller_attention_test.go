package tests

import (
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const spelledHeads = 2

// selfAttention maps [batch, length, width] to the same shape.
func (s *speller) selfAttention(x *G.Node) *G.Node {
	batch, length, width := x.Shape()[0], x.Shape()[1], x.Shape()[2]
	in, size := reshaped(x, batch*length, width), width/spelledHeads
	layout := s.pick("heads", "3-D", "4-D", "4-D, one KV head", "a loop over slices", "a loop over weights")
	if layout == "a loop over slices" || layout == "a loop over weights" {
		return reshaped(s.loopedHeads(in, size, layout == "a loop over slices"), batch, length, width)
	}
	split := func(heads int) *G.Node {
		y := must(G.Transpose(reshaped(s.project(in, heads*size), batch, length, heads, size), 0, 2, 1, 3))
		switch {
		case heads < spelledHeads:
			return must(G.Concat(1, slices.Repeat(G.Nodes{y}, spelledHeads)...))
		case layout == "3-D":
			return reshaped(y, batch*heads, length, size)
		}
		return y
	}
	kvHeads := spelledHeads
	if layout == "4-D, one KV head" {
		kvHeads = 1
	}
	out := s.attended(split(spelledHeads), split(kvHeads), split(kvHeads))
	merge := []int{0, 2, 1, 3}
	if s.flaw("order of heads") {
		merge = []int{2, 0, 3, 1}
	}
	return reshaped(must(G.Transpose(reshaped(out, batch, spelledHeads, length, size), merge...)), batch, length, width)
}

func (s *speller) loopedHeads(x *G.Node, size int, sliced bool) *G.Node {
	var joined [3]*G.Node
	var heads G.Nodes
	for h := range spelledHeads {
		part := func(i int) *G.Node {
			if !sliced {
				return s.project(x, size)
			}
			if joined[i] == nil {
				joined[i] = s.project(x, spelledHeads*size)
			}
			return must(G.Slice(joined[i], nil, G.S(h*size, (h+1)*size)))
		}
		heads = append(heads, s.attended(part(0), part(1), part(2)))
	}
	return must(G.Concat(1, heads...))
}

func swapLast(x *G.Node) *G.Node {
	r := x.Dims()
	return must(G.Transpose(x, append([]int{0, 1}[:r-2], r-1, r-2)...))
}

func matrixMul(a, b *G.Node) *G.Node {
	if a.Dims() == 2 {
		return must(G.Mul(a, b))
	}
	return must(G.BatchedMatMul(a, b))
}

// attended spells one attention on operands of rank 2 to 4.
func (s *speller) attended(q, k, v *G.Node) *G.Node {
	place, root := s.pick("scale is", "on the scores", "on Q", "on K", "after the mask", "absent"), math.Sqrt(float64(q.Shape()[q.Dims()-1]))
	scaled := func(here string, x *G.Node) *G.Node {
		switch {
		case here != place:
			return x
		case s.pick("scale", "multiplies", "divides") == "divides":
			return must(G.HadamardDiv(x, s.scalar(root, x)))
		}
		return s.times(x, 1/root)
	}
	if s.pick("positions", "none", "rotary") == "rotary" && q.Shape()[q.Dims()-1]%2 == 0 && q.Shape()[q.Dims()-1] > 2 {
		q, k = s.rotary(q), s.rotary(k)
	}
	q, k = scaled("on Q", q), scaled("on K", k)
	var scores *G.Node
	if q.Dims() > 2 && s.pick("K", "Transpose", "flag") == "flag" {
		scores = must(G.BatchedMatMul(q, k, false, true))
	} else {
		keys := swapLast(k)
		if s.flaw("transpose of K") {
			keys = reshaped(k, keys.Shape()...)
		}
		scores = matrixMul(q, keys)
	}
	scores, moved := s.modified(scaled("on the scores", scores))
	scores, window := s.masked(scores, map[string]float64{"-1e9": -1e9, "-1e10": -1e10, "-Inf": math.Inf(-1)}[s.pick("fill", "-1e9", "-1e10", "-Inf")])
	if moved && place == "after the mask" { // a scale that is an input could move them as far as the fill
		window = "attention: fused"
	}
	weights := s.sunk(scaled("after the mask", scores))
	switch s.pick("weights are", "used as they are", "dropped", "also read", "multiplied elementwise", "multiplied by a matrix") {
	case "also read":
		s.read, s.reports = append(s.read, weights), append(s.reports, "attention: not fused: the result of")
		return matrixMul(weights, v)
	case "multiplied elementwise":
		s.reports = append(s.reports, "stands between the two matmuls")
		return matrixMul(must(G.HadamardProd(weights, s.weight(1, weights.Shape()...))), v)
	case "multiplied by a matrix": // which takes the place of V in the fusion
		weights = matrixMul(weights, s.weight(0.5, weights.Shape()...))
	case "dropped":
		weights = s.dropout(weights, 0.25)
	}
	s.counts["attention"]++
	s.reports = append(s.reports, window)
	return matrixMul(weights, v)
}

// lastAxis takes the indices from start to end of x's last axis.
func lastAxis(x *G.Node, start, end int) *G.Node {
	shape := slices.Clone(x.Shape())
	shape[x.Dims()-1] = end - start
	return reshaped(must(G.Slice(x, append(make([]tensor.Slice, x.Dims()-1), G.S(start, end))...)), shape...)
}

func rotateHalves(x *G.Node) *G.Node {
	size := x.Shape()[x.Dims()-1]
	return must(G.Concat(x.Dims()-1, must(G.Neg(lastAxis(x, size/2, size))), lastAxis(x, 0, size/2)))
}

func (s *speller) rotary(x *G.Node) *G.Node {
	table := func(x *G.Node) *G.Node { return must(G.HadamardProd(x, s.random(0.7, x.Shape()...))) }
	return must(G.Add(table(x), table(rotateHalves(x))))
}

// modified applies a function to the scores, or adds a bias.
func (s *speller) modified(scores *G.Node) (_ *G.Node, moved bool) {
	shape, r := scores.Shape(), scores.Dims()
	switch form := s.pick("scores are", "used as they are", "capped", "weighted", "given ALiBi"); {
	case form == "capped":
		return s.times(must(G.Tanh(must(G.HadamardDiv(scores, s.constant(3))))), 3), true
	case form == "weighted":
		return must(G.HadamardProd(scores, s.weight(1, shape...))), false
	case form == "given ALiBi" && r == 4:
		slopes, distances := s.random(0.3, 1, shape[1], 1, 1), s.random(2, 1, 1, shape[2], shape[3])
		return must(G.BroadcastSub(scores, must(G.BroadcastHadamardProd(slopes, distances, []byte{2, 3}, []byte{1})), nil, []byte{0})), true
	}
	return scores, false
}

// sunk is the softmax, with or without a sink: a learned column that takes a share and is dropped.
func (s *speller) sunk(scores *G.Node) *G.Node {
	shape, last := scores.Shape(), scores.Dims()-1
	if s.pick("sink", "absent", "present") == "absent" {
		return s.normalized(scores)
	}
	ones := s.AddNode(G.NewConstant(s.value(list{1}, append(slices.Clone(shape[:last]), 1)...), G.WithName(fmt.Sprint("ones", shape))))
	sink := must(G.BroadcastHadamardProd(ones, s.weight(1, append(slices.Clone(shape[:last-1]), 1, 1)...), nil, []byte{byte(last - 1)}))
	return lastAxis(must(G.SoftMax(must(G.Concat(last, scores, sink)), last)), 0, shape[last])
}

// masked adds a mask to the scores, and returns what the report should say of it.
func (s *speller) masked(scores *G.Node, fill float64) (*G.Node, string) {
	shape, r := scores.Shape(), scores.Dims()
	n := shape[r-1]
	add := func(scores *G.Node, visible func(i, j int) bool, fill float64) *G.Node {
		data := make(list, n*n)
		for at := range data {
			if !visible(at/n, at%n) {
				data[at] = fill
			}
		}
		if s.flaw("mask cell") && n > 1 { // the diagonal stays, or float32 could not tell the scores of an unfused row apart
			i := s.rand.IntN(n)
			data[i*n+(i+1+s.rand.IntN(n-1))%n] = []float64{0, -3, -1e4}[s.rand.IntN(3)]
		}
		form, leading := shape, []byte(nil)
		if r > 2 && s.pick("mask shape", "broadcast", "full") == "broadcast" {
			form, leading = append(slices.Repeat(tensor.Shape{1}, r-2), n, n), []byte{0, 1}[:r-2]
		}
		mask := s.input(data, form...)
		if s.pick("mask is", "an input", "a constant") == "a constant" && s.takesConstant() {
			mask = s.AddNode(G.NewConstant(s.value(data, form...)))
		}
		if leading != nil {
			return must(G.BroadcastAdd(scores, mask, nil, leading))
		}
		return s.either("mask comes", G.Add, scores, mask)
	}
	causal, near := func(i, j int) bool { return j <= i }, func(i, j int) bool { return j >= i-1 && j <= i+1 }
	switch s.pick("mask", "causal", "two-sided", "two masks", "scattered", "none") {
	case "causal":
		return add(scores, causal, fill), "window=(-1,0)"
	case "two-sided":
		return add(scores, near, fill), "window=(1,1)"
	case "two masks":
		return add(add(scores, causal, fill), near, fill), "window=(1,0)"
	case "scattered":
		return add(scores, func(i, j int) bool { return j == i || (i+j)%3 == 0 }, fill), "mask=operand"
	}
	return scores, "attention: fused"
}

// outweighed adds to x an attention whose mask has a weak fill, and in which one key's scores are
// far above or far below what the fill takes away. Scores that large are too coarse for gradients.
func (s *speller) outweighed(x *G.Node) *G.Node {
	shape, fill := x.Shape(), float64(s.size(1e4, 65504, 1e6, 1e7))
	length, width := shape[1], shape[2]
	q, k := s.normal(shape.TotalSize()), s.normal(shape.TotalSize())
	root, key := math.Round(math.Sqrt(fill)), s.rand.IntN(length)
	for row := range shape[0] * length {
		q[row*width], k[row*width] = root*list{0.5, 1.5, 3}[s.rand.IntN(3)], 0
		if row%length == key {
			k[row*width] = root
		}
	}
	scores, _ := s.masked(must(G.BatchedMatMul(s.input(q, shape...), swapLast(s.input(k, shape...)))), -fill)
	return must(G.Add(x, must(G.BatchedMatMul(must(G.SoftMax(scores, 2)), s.random(1, shape...)))))
}

// takesConstant allows one constant tensor in a graph: Gorgonia merges those whose printouts look alike.
func (s *speller) takesConstant() bool {
	return !slices.ContainsFunc(s.AllNodes(), func(n *G.Node) bool { return n.Op() != nil && n.Op().Arity() == 0 && !n.IsScalar() })
}

// normalized is the softmax over the last axis.
func (s *speller) normalized(x *G.Node) *G.Node {
	shape, last := x.Shape(), x.Dims()-1
	form := s.pick("softmax", "the op", "in Reshapes", "in Transposes", "by hand", "by hand, with the maximum")
	if s.flaw("softmax axis") {
		return must(G.SoftMax(x, last-1))
	} else if s.flaw("permutation") {
		return must(G.SoftMax(swapLast(x), last))
	}
	switch form {
	case "the op":
		return must(G.SoftMax(x, last))
	case "in Reshapes":
		return reshaped(must(G.SoftMax(reshaped(x, shape.TotalSize()/shape[last], shape[last]), 1)), shape...)
	case "in Transposes":
		return swapLast(must(G.SoftMax(swapLast(x), last-1)))
	}
	column, along := append(slices.Clone(shape[:last]), 1), []byte{byte(last)}
	if form == "by hand, with the maximum" {
		x = must(G.BroadcastSub(x, reshaped(must(G.Max(x, last)), column...), nil, along))
	}
	e := must(G.Exp(x))
	return must(G.BroadcastHadamardDiv(e, reshaped(must(G.Sum(e, last)), column...), nil, along))
}
