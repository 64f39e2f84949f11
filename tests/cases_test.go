package tests

import (
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

// Each test here stands for a kind of fault that other compilers have had.

type list = []float64

// setup is one device and precision, with the tolerance that its rounding allows.
type setup struct {
	*net
	opts      []fusegraph.Option
	tolerance float64
}

func eachPrecision(t *testing.T, f func(t *testing.T, s setup)) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		with := func(p fusegraph.Precision) []fusegraph.Option {
			return []fusegraph.Option{device, fusegraph.WithPrecision(p)}
		}
		t.Run("f64", func(t *testing.T) { f(t, setup{newNet(tensor.Float64), with(fusegraph.Native), 1e-7}) })
		t.Run("f32", func(t *testing.T) { f(t, setup{newNet(tensor.Float32), with(fusegraph.Native), 1e-6}) })
		t.Run("fp16", func(t *testing.T) { f(t, setup{newNet(tensor.Float32), with(fusegraph.FP16), 0x1p-10}) })
		t.Run("bf16", func(t *testing.T) { f(t, setup{newNet(tensor.Float32), with(fusegraph.BF16), 0x1p-7}) })
	})
}

func (s setup) run(t *testing.T, more ...fusegraph.Option) *fusegraph.Machine {
	t.Helper()
	return runOnce(t, s.ExprGraph, slices.Concat(s.opts, more)...)
}

func (s setup) want(t *testing.T, n *G.Node, want ...float64) {
	t.Helper()
	wantClose(t, n.Name(), floats(t, n.Value()), want, s.tolerance)
}

// attend spells attention in stock ops, with one head of the given size. Every
// query has the given scores, and each key's value fills its row of V.
func (s setup) attend(head, queries int, scores, values list, scale, mask *G.Node) *G.Node {
	keys := len(scores)
	first, k, v := make(list, head), make(list, keys*head), make(list, keys*head)
	first[0] = 1
	for j := range keys {
		k[j*head] = scores[j]
		copy(v[j*head:], slices.Repeat(values[j:j+1], head))
	}
	x := must(G.BatchedMatMul(s.input(first, 1, queries, head), s.input(k, 1, keys, head), false, true))
	if scale != nil {
		x = must(G.Mul(x, scale))
	}
	if mask != nil {
		x = must(G.Add(x, mask))
	}
	return must(G.BatchedMatMul(must(G.SoftMax(x, 2)), s.input(v, 1, keys, head)))
}

func rowsOf(head int, values list) (out list) {
	for _, x := range values {
		out = append(out, slices.Repeat(list{x}, head)...)
	}
	return out
}

const sigmoid2, sigmoid1 = 0.8807970779778823, 0.7310585786300049

// Heads of 4 run on the portable kernels, and heads of 64 on Hopper's.
func TestAttentionCases(t *testing.T) {
	inf := math.Inf(-1)
	for name, c := range map[string]struct{ scores, values, mask, want list }{
		"the user's scale":            {list{2, 0}, list{1, 0}, nil, list{sigmoid2}},
		"diagonal at the bottom":      {list{0, 0, 0, 0}, list{1, 2, 3, 4}, list{0, 0, 0, inf, 0, 0, 0, 0}, list{2, 2.5}},
		"row hidden by a finite fill": {list{0, 0}, list{2, 4}, list{-1e9, -1e9, 0, -1e9}, list{3, 2}},
		"row hidden by infinity":      {list{0, 0}, list{2, 4}, list{inf, inf, 0, inf}, list{0, 2}},
		"fill swallows the scores":    {list{2, 0}, list{1, 0}, list{-1e9, -1e9, -1e9, 0}, list{sigmoid2, 0}},
		"window of two keys": {list{0, 0, 0, 0}, list{1, 2, 3, 4},
			list{0, -1e9, -1e9, -1e9, 0, 0, -1e9, -1e9, -1e9, 0, 0, -1e9, -1e9, -1e9, 0, 0}, list{1, 1.5, 2.5, 3.5}},
	} {
		for _, head := range []int{4, 64} {
			t.Run(name, func(t *testing.T) {
				eachPrecision(t, func(t *testing.T, s setup) {
					var mask *G.Node
					if c.mask != nil {
						mask = s.input(c.mask, 1, len(c.want), len(c.scores))
					}
					y := s.attend(head, len(c.want), c.scores, c.values, s.constant(1), mask)
					if r := s.run(t).Report(); r.Count("attention") != 1 {
						t.Errorf("attention did not fuse:\n%v", r)
					}
					s.want(t, y, rowsOf(head, c.want)...)
				})
			})
		}
	}
}

func TestScaleAndMaskInputsAreNotFrozen(t *testing.T) {
	eachPrecision(t, func(t *testing.T, s setup) {
		scale := G.NewScalar(s.ExprGraph, s.dt, G.WithName("scale"), G.WithValue(s.number(1)))
		mask := s.input(list{0}, 1, 2, 2)
		y := s.attend(64, 2, list{2, 0}, list{1, 0}, scale, mask)
		m := s.run(t)
		s.want(t, y, rowsOf(64, list{sigmoid2, sigmoid2})...)
		check(t, G.Let(scale, s.number(0.5)))
		for _, c := range []struct{ mask, want list }{
			{list{0}, list{sigmoid1, sigmoid1}},
			{list{0, -1e9, 0, 0}, list{1, sigmoid1}},
			{list{-1, 0, 1, 0}, list{0.5, sigmoid2}},
			{list{0, -1e9, 0, 0}, list{1, sigmoid1}},
		} {
			check(t, tensor.Copy(mask.Value().(*tensor.Dense), s.value(c.mask, 1, 2, 2))) // leaves no trace on the node
			check(t, m.RunAll())
			s.want(t, y, rowsOf(64, c.want)...)
		}
	})
}

func TestIntermediateThatIsAlsoRead(t *testing.T) {
	eachPrecision(t, func(t *testing.T, s setup) {
		sum := must(G.Add(s.input(list{1, 2}, 2), s.input(list{10, 20}, 2)))
		y := must(G.Add(must(G.Dropout(sum, 0.5)), s.input(list{100, 200}, 2)))
		var readSum, readY G.Value
		G.Read(sum, &readSum)
		G.Read(y, &readY)
		s.run(t, fusegraph.EvalMode())
		wantClose(t, "both", slices.Concat(floats(t, readSum), floats(t, readY)), list{11, 22, 111, 222}, 0)
	})
}

func TestScalarReachesTheBias(t *testing.T) {
	eachPrecision(t, func(t *testing.T, s setup) {
		product := must(G.Mul(s.input(list{2, 0}, 2, 2), s.input(list{3}, 2, 2)))
		y := must(G.Mul(s.constant(0.5), must(G.Add(product, s.input(list{1}, 2, 2)))))
		s.run(t)
		s.want(t, y, 3.5, 3.5, 3.5, 3.5)
	})
}

func TestUnalignedRows(t *testing.T) {
	eachPrecision(t, func(t *testing.T, s setup) {
		y := must(G.BroadcastAdd(s.input(list{1, 2, 3, 4, 5, 6}, 2, 3), s.input(list{10, 20, 30}, 3), nil, []byte{0}))
		s.run(t)
		s.want(t, y, 11, 22, 33, 14, 25, 36)
	})
}

func TestMoreHeadsThanAGridAxisHolds(t *testing.T) {
	eachPrecision(t, func(t *testing.T, s setup) {
		shape := []int{1, 65536, 1, 8}
		v := s.input(list{1, 2, 3, 4, 5, 6, 7}, shape...)
		y := must(nn.Attention(s.input(list{1}, shape...), s.input(list{0.5}, shape...), v, nn.AttentionOptions{}))
		s.run(t)
		s.want(t, y, floats(t, v.Value())...)
	})
}

func TestOffsetsPast32Bits(t *testing.T) {
	needGPU(t)
	const rows, cols = 65537, 32768
	n := newNet(tensor.Float32)
	ones := must(G.BroadcastAdd(n.input(list{1}, rows, 1), n.input(list{0}, 1, cols), []byte{1}, []byte{0}))
	y := must(G.Mul(must(nn.GELU(ones)), n.constant(2)))
	last := must(G.Slice(y, G.S(rows-1)))
	m := runOnce(t, n.ExprGraph, fusegraph.WithDevice("cuda"), fusegraph.WithResident(y))
	if m.Report().PeakBytes < 4*rows*cols {
		t.Fatalf("the whole tensor was not stored:\n%v", m.Report().Plan())
	}
	wantClose(t, "the last row", floats(t, last.Value()), slices.Repeat(list{1.6823840}, cols), 1e-6)
}

func TestMasksChangeBetweenRunsAndRepeatWithTheSeed(t *testing.T) {
	masks := func(t *testing.T, opts ...fusegraph.Option) (out [2]list) {
		n := newNet(tensor.Float32)
		y := must(G.Dropout(n.input(list{1}, 4096), 0.5))
		m := machine(t, n.ExprGraph, opts...)
		for i := range out {
			check(t, m.RunAll())
			out[i] = floats(t, y.Value())
		}
		return out
	}
	want := masks(t, fusegraph.WithDevice("cpu"), fusegraph.WithSeed(9))
	agree := 0
	for i, x := range want[0] {
		if x == want[1][i] {
			agree++
		}
	}
	if agree < 1900 || agree > 2200 {
		t.Errorf("two runs agree in %d of 4096 places", agree)
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		got := masks(t, device, fusegraph.WithSeed(9))
		wantClose(t, "the same seed", slices.Concat(got[:]...), slices.Concat(want[:]...), 0)
		wantClose(t, "a resumed run", masks(t, device, fusegraph.WithSeed(9), fusegraph.WithFirstRun(1))[0], want[1], 0)
		from := func(run uint64) [2]list { return masks(t, device, fusegraph.WithSeed(9), fusegraph.WithFirstRun(run)) }
		wantClose(t, "run 2³²", from(1<<32 - 1)[1], from(1 << 32)[0], 0)
		if slices.Equal(masks(t, device)[0], masks(t, device)[0]) {
			t.Error("two unseeded machines drew the same mask")
		}
	})
}

func TestDropoutAtItsEnds(t *testing.T) {
	for p, want := range map[float64]struct{ y, dx, db list }{
		0: {list{111, 222, 113, 224}, list{1, 1, 1, 1}, list{2, 2}},
		1: {list{100, 200, 100, 200}, list{0, 0, 0, 0}, list{0, 0}},
	} {
		eachPrecision(t, func(t *testing.T, s setup) {
			x, bias, r := s.input(list{1, 2, 3, 4}, 2, 2), s.input(list{10, 20}, 2), s.input(list{100, 200}, 2, 2)
			y := must(G.Add(r, must(G.Dropout(must(G.BroadcastAdd(x, bias, nil, []byte{0})), p))))
			_, err := G.Grad(must(G.Sum(y)), x, bias, r)
			check(t, err)
			s.run(t, fusegraph.WithOutputs(y))
			s.want(t, y, want.y...)
			wantClose(t, "gradients", slices.Concat(gradient(t, x), gradient(t, bias), gradient(t, r)), slices.Concat(want.dx, want.db, list{1, 1, 1, 1}), 0)
		})
	}
}
