package tests

import (
	"flag"
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/nn"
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

// positions has large ids and angles, weak mask fills and long sums.
func (s *speller) positions() *G.Node {
	return s.mix(func(x *G.Node) *G.Node {
		switch s.pick("hazard", "angles", "ids", "angles", "ids", "a weak fill", "a long sum") {
		case "angles":
			return s.positioned(x)
		case "ids":
			return s.compared(x)
		case "a weak fill":
			return s.outweighed(x)
		}
		return s.pooled(x)
	})
}

// stateful carries values from run to run through Set.
func (s *speller) stateful() *G.Node { return s.mix(s.carried) }

// sequences has attention with poison in its padding, in a neighbour or in its cache.
func (s *speller) sequences() *G.Node {
	if s.pick("keys", "are new", "are new", "are cached") == "are new" {
		return s.mix(s.padded)
	}
	y := s.mix(s.cached)
	s.weights = nil // no gradient passes through a cache
	return y
}

// outliers has a sample of poison in a batch, whose others it must leave alone.
func (s *speller) outliers() *G.Node {
	const width = 32 // a multiple of what FP8 products need
	rows := s.size(6, 30)
	x := reshaped(must(G.Concat(0, s.poison(width), s.random(1/float64(s.size(1, 1024)), rows, width))), 1, firstRealRow+rows, width)
	for range s.size(1, 2) {
		if s.pick("layer", "gate", "product") == "gate" {
			x = s.gate(x)
		} else {
			x = s.project(x, width)
		}
	}
	s.read = nil
	return must(G.Slice(x, nil, G.S(firstRealRow, firstRealRow+rows)))
}

// misbuilt has what Gorgonia builds wrongly, or for a reference the safe spelling of the same.
func (s *speller) misbuilt() *G.Node {
	return s.mix(func(x *G.Node) *G.Node {
		width := x.Shape()[2]
		flat := reshaped(x, x.Shape()[0]*x.Shape()[1], width)
		switch s.pick("fault", "a second Grad", "a gradient penalty", "merged slices") {
		case "a second Grad":
			first, z := s.random(1, flat.Shape()...), s.project(flat, width)
			h := first
			if s.pick("the first Grad is of", "another input", "a weight") == "a weight" {
				s.weights, s.refusals = append(s.weights, first), append(s.refusals, "differentiated twice")
			} else {
				h = must(G.Add(first, z))
			}
			if h = must(G.Tanh(h)); s.hostile {
				_, err := G.Grad(must(G.Sum(h)), first)
				accepted(err)
			}
			flat = must(G.Add(must(G.Cube(h)), z)) // Gorgonia skips the first path, and needs one
		case "a gradient penalty":
			in, w := s.random(1, flat.Shape()...), s.weight(0.5, width, width)
			y := must(G.Tanh(must(G.Mul(in, w))))
			if s.hostile {
				slopes, err := G.Grad(must(G.Sum(y)), in)
				accepted(err)
				flat = must(G.Add(flat, slopes[0]))
			} else {
				flat = must(G.Add(flat, must(G.Mul(must(G.Sub(s.constant(1), must(G.Square(y)))), must(G.Transpose(w))))))
			}
		default:
			half := s.size(256, 512)
			wide := s.project(flat, 2*half)
			var parts G.Nodes
			if s.refusals = append(s.refusals, "nn.Split"); s.hostile {
				parts = G.Nodes{lastAxis(wide, 0, half), lastAxis(wide, half, 2*half)}
			} else {
				var err error
				parts, err = nn.Split(wide, 1, half, half)
				accepted(err)
			}
			flat = s.project(must(G.Add(parts[0], must(G.Tanh(parts[1])))), width)
		}
		return reshaped(flat, x.Shape()...)
	})
}

// mix applies a hazard once or twice, perhaps between patterns.
func (s *speller) mix(hazard func(*G.Node) *G.Node) *G.Node {
	s.mixed = true
	x := s.data(s.size(2, 3), s.size(5, 4, 7, 17), s.size(3, 2, 4, 8))
	perhapsPattern := func(topic string) {
		if s.pick(topic, "nothing", "nothing", "a pattern") == "a pattern" {
			x = must(G.Tanh(s.pattern(x)))
		}
	}
	perhapsPattern("before comes")
	for range s.size(1, 1, 2) {
		x = hazard(x)
		s.read = append(s.read, x)
	}
	perhapsPattern("after comes")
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
