package tests

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

var (
	programs  = flag.Int("programs", 120, "the number of random programs in each differential test")
	firstSeed = flag.Int("first", 0, "the seed of the first random program")
	narrow    = flag.Int("narrow", 8, "one in this many random programs also runs in float32, on every device")
)

// randomSpelling makes every choice at random. Half of them are the usual one, so that most patterns fuse.
func randomSpelling(seed int, write func(s *speller) *G.Node) spelling {
	return spelling{write: write, grad: seed%3 > 0, eval: seed%5 == 0, choose: func() func(string, []string) string {
		r := rand.New(rand.NewPCG(uint64(seed), 3))
		return func(_ string, options []string) string { return options[r.IntN(2)*r.IntN(len(options))] }
	}}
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

func (s *speller) data() *G.Node {
	return s.weight(1, s.size(2, 3), s.size(5, 4, 7, 17), spelledHeads*s.size(3, 2, 4, 8))
}

// differential runs the programs on the CPU in float64, and some of them in float32 on every device.
func differential(t *testing.T, program func(seed int) spelling) {
	for i := range *programs {
		seed := *firstSeed + i
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			p := program(seed)
			p.verify(t, tensor.Float64, fusegraph.WithDevice("cpu"))
			if i%*narrow == 0 {
				eachDevice(t, func(t *testing.T, device fusegraph.Option) { p.verify(t, tensor.Float32, device) })
			}
		})
	}
}

// In a stack of patterns, each fuses or declines as it would alone.
func TestDifferentialStacks(t *testing.T) {
	differential(t, func(seed int) spelling {
		return randomSpelling(seed, func(s *speller) *G.Node {
			x := s.data()
			for range s.size(2, 1, 3) {
				x = must(G.Sin(s.pattern(x)))
			}
			return x
		})
	})
}

// Here the patterns have flaws, and other ops share, rearrange and read their intermediates.
func TestDifferentialTangles(t *testing.T) {
	differential(t, func(seed int) spelling {
		return randomSpelling(seed, func(s *speller) *G.Node {
			s.flawed = true
			x := s.data()
			for range s.size(2, 1, 4) {
				x = s.tangle(s.tangle(x))
			}
			return x
		})
	})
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
	case "center":
		return must(G.BroadcastSub(x, reshaped(must(G.Mean(x, 1)), batch, 1, width), nil, []byte{1}))
	case "norm":
		root := must(G.Pow(s.plus(must(G.Mean(must(G.Square(x)), 2)), 0.5), s.constant(0.5)))
		return must(G.BroadcastHadamardDiv(x, reshaped(root, batch, length, 1), nil, []byte{2}))
	case "dropout":
		return must(G.Dropout(x, 0.5))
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
