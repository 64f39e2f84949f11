package tests

import (
	"flag"
	"fmt"

	G "gorgonia.org/gorgonia"
)

// stack is a few patterns in a row. Each fuses or declines as it would alone.
func (s *speller) stack() *G.Node {
	x := s.data(s.size(2, 3), s.size(5, 4, 7, 17), s.size(3, 2, 4, 8))
	for range s.size(1, 2, 2, 3) {
		x = must(G.Sin(s.pattern(x)))
	}
	return x
}

// nearMiss is one pattern, which may have flaws and axes of size 1.
func (s *speller) nearMiss() *G.Node { return s.pattern(s.flawedData()) }

// tangles has flawed patterns among other ops, which share, rearrange and read their intermediates.
func (s *speller) tangles() *G.Node {
	x := s.flawedData()
	for range s.size(1, 2, 2, 4) {
		x = s.tangle(s.tangle(x))
	}
	return x
}

func (s *speller) flawedData() *G.Node {
	s.flawed = true
	return s.data(s.size(2, 1, 3), s.size(5, 1, 4, 7, 17), s.size(3, 1, 2, 4, 8))
}

var oneShape = flag.String("shape", "", "give all random programs this batch,length,head size, so that they share GPU kernels")

func (s *speller) data(batch, length, head int) *G.Node {
	if *oneShape != "" {
		if _, err := fmt.Sscanf(*oneShape, "%d,%d,%d", &batch, &length, &head); err != nil {
			panic("-shape: " + err.Error())
		}
	}
	return s.weight(1, batch, length, spelledHeads*head)
}

func (s *speller) size(options ...int) int {
	names := make([]string, len(options))
	sizes := map[string]int{}
	for i, n := range options {
		names[i] = fmt.Sprint(n)
		sizes[names[i]] = n
	}
	return sizes[s.pick("size", names...)]
}

func (s *speller) pattern(x *G.Node) *G.Node {
	switch s.pick("pattern", "attention", "gate", "gate", "residual", "residual", "matrix gate") {
	case "attention":
		return s.selfAttention(x)
	case "gate":
		return s.gate(x)
	case "residual":
		return s.residual(x)
	}
	return s.matrixGate(x)
}

// tangle applies a pattern or another op to x, and keeps its shape and its size moderate.
func (s *speller) tangle(x *G.Node) *G.Node {
	shape := x.Shape()
	batch, length, width := shape[0], shape[1], shape[2]
	switch s.pick("op", "pattern", "reuse", "reuse", "read", "transpose", "rotate", "center", "norm", "dropout", "arithmetic") {
	case "reuse":
		other := s.earlier(x)
		return must(G.Add(x, must(G.Sin(must(G.Mean(must(G.Tanh(other))))))))
	case "read":
		s.read = append(s.read, must(G.Tanh(s.earlier(x))))
		return x
	case "transpose":
		return reshaped(must(G.Transpose(x, 2, 0, 1)), shape...)
	case "rotate":
		return rotateHalves(x)
	case "center": // only half way: rows that attention has made alike would cancel, and leave nothing but rounding
		half := must(G.HadamardProd(must(G.Mean(x, 1)), s.constant(0.5)))
		return must(G.BroadcastSub(x, reshaped(half, batch, 1, width), nil, []byte{1}))
	case "norm":
		root := must(G.Pow(s.plus(must(G.Mean(must(G.Square(x)), 2)), 0.5), s.constant(0.5)))
		return must(G.BroadcastHadamardDiv(x, reshaped(root, batch, length, 1), nil, []byte{2}))
	case "dropout":
		return s.dropout(x, 0.5)
	case "arithmetic":
		return s.plus(s.times(must(G.Neg(s.times(x, 2))), 0.25), 0)
	}
	return must(G.Tanh(s.pattern(x)))
}

// earlier returns one of the last tensors that were computed on the way to x.
func (s *speller) earlier(x *G.Node) *G.Node {
	for range s.size(2, 1, 3, 4, 5, 6, 7, 9, 12) {
		operands := s.From(x.ID())
		if !operands.Next() {
			break
		}
		if first := operands.Node().(*G.Node); first.Dims() > 0 && first.Op() != nil && first.Op().Arity() != 0 {
			x = first
		}
	}
	return x
}
