package tests

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
	"github.com/fusegraph/fusegraph/nn"
)

// starter makes a machine for g, and returns a function that runs it and brings the resident nodes home.
type starter func(g *G.ExprGraph, resident ...*G.Node) (run func())

func onTheTape(t *testing.T) starter {
	return func(g *G.ExprGraph, _ ...*G.Node) func() {
		m := G.NewTapeMachine(g)
		t.Cleanup(func() { check(t, m.Close()) })
		return func() {
			m.Reset()
			check(t, m.RunAll())
		}
	}
}

func onDevice(t *testing.T, opts ...fusegraph.Option) starter {
	return func(g *G.ExprGraph, resident ...*G.Node) func() {
		m := machine(t, g, append(opts, fusegraph.WithResident(resident...))...)
		return func() {
			check(t, m.RunAll())
			check(t, m.Download())
		}
	}
}

// eachMachine runs f as the subtests "tape", "cpu" and "cuda".
func eachMachine(t *testing.T, f func(t *testing.T, start starter)) {
	t.Run("tape", func(t *testing.T) { f(t, onTheTape(t)) })
	eachDevice(t, func(t *testing.T, device fusegraph.Option) { f(t, onDevice(t, device)) })
}

// reading is what a node held in the last run.
type reading struct{ value G.Value }

func readOut(n *G.Node) *reading {
	r := &reading{}
	G.Read(n, &r.value)
	return r
}

// codes returns the bytes of a value, which must hold only numbers of the format.
func codes(t *testing.T, f nn.Format, v G.Value) []byte {
	t.Helper()
	var out []byte
	for i, x := range floats(t, v) {
		if out = append(out, f.Encode(float32(x))); float64(f.Decode(out[i])) != x && !math.IsNaN(x) {
			t.Fatalf("element %d is %v, which %v does not hold", i, x, f)
		}
	}
	return out
}

func wantBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("%s: got %d bytes, want %d", what, len(got), len(want))
	}
	for i := range want {
		if got[i] != want[i] {
			t.Fatalf("%s: byte %d of %d is %#02x, want %#02x", what, i, len(want), got[i], want[i])
		}
	}
}

// wantExactly compares float32 values bit for bit, but for the payload of a NaN.
func wantExactly(t *testing.T, what string, got G.Value, want ...float64) {
	t.Helper()
	same := func(a, b float64) bool { return float32(a) == float32(b) || math.IsNaN(a) && math.IsNaN(b) }
	if have := floats(t, got); !slices.EqualFunc(have, want, same) {
		t.Errorf("%s: got %v, want %v", what, have, want)
	}
}

func rowwise(t *testing.T, x *G.Node, format nn.Format, scaling nn.Scaling) *nn.Quantized {
	t.Helper()
	q, _, err := nn.Quantize(x, -1, nn.QuantizeOptions{Format: format, Scaling: scaling})
	check(t, err)
	return q
}

func TestQuantizeRoundsToEvenAndSaturates(t *testing.T) {
	inf := math.Inf(1)
	x := []float64{1.0625, 1.1875, 0.1, -3.3, 17, 19, 464, 1e6, 0x1p-10, inf, -inf, math.NaN()}
	eachMachine(t, func(t *testing.T, start starter) {
		for _, dt := range []tensor.Dtype{G.Float32, G.Float64} {
			n := newNet(dt)
			in, one := n.input(x, 2, 6), nn.FixedScaling{Scale: n.constant(1)}
			e4m3, e5m2 := rowwise(t, in, nn.E4M3, one).Data, rowwise(t, in, nn.E5M2, one).Data
			start(n.ExprGraph, e4m3, e5m2)()
			wantExactly(t, "E4M3", e4m3.Value(), 1, 1.25, 0.1015625, -3.25, 16, 20, 448, 448, 0, 448, -448, math.NaN())
			wantExactly(t, "E5M2", e5m2.Value(), 1, 1.25, 0.09375, -3.5, 16, 20, 448, 57344, 0x1p-10, 57344, -57344, math.NaN())
			wantBytes(t, "E4M3", codes(t, nn.E4M3, e4m3.Value()), []byte{0x38, 0x3a, 0x1d, 0xc5, 0x58, 0x5a, 0x7e, 0x7e, 0x00, 0x7e, 0xfe, 0x7f})
			wantBytes(t, "E5M2", codes(t, nn.E5M2, e5m2.Value()), []byte{0x3c, 0x3d, 0x2e, 0xc3, 0x4c, 0x4d, 0x5f, 0x7b, 0x14, 0x7b, 0xfb, 0x7f})
		}
	})
}

func TestQuantizeWithCurrentScaling(t *testing.T) {
	inf, nan := math.Inf(1), math.NaN()
	type example struct {
		x     []float64
		scale float64
		codes []byte
	}
	for scaling, examples := range map[nn.CurrentScaling][]example{
		{}: {
			{[]float64{1, -2, 0.3, 4}, 112, []byte{0x6e, 0xf6, 0x60, 0x7e}},
			{[]float64{0, 0, 0, 0}, 1, []byte{0, 0, 0, 0}},
			{[]float64{1, -inf, 0, 2}, 224, []byte{0x76, 0xfe, 0, 0x7e}},
			{[]float64{1, nan, 0, 2}, 224, []byte{0x76, 0x7f, 0, 0x7e}},
			{[]float64{0x1p-126, -0x1p-130, 0, 0x1p-149}, 0x1p126, []byte{0x38, 0x98, 0, 0}},
			{[]float64{0x1.cp127, -0x1p127, 0, 1}, 0x1p-119, []byte{0x7e, 0xf8, 0, 0}},
		},
		{Floor: 8, PowerOfTwo: true}: {
			{[]float64{1, -2, 0.3, 4}, 32, []byte{0x60, 0xe8, 0x52, 0x70}},
			{[]float64{1, -28, 0, 0}, 16, []byte{0x58, 0xfe, 0, 0}},
			{[]float64{1, -29, 0, 0}, 8, []byte{0x50, 0xf6, 0, 0}},
			{[]float64{0, 0, 0, 0}, 32, []byte{0, 0, 0, 0}},
			{[]float64{1, nan, 0, 2}, 32, []byte{0x60, 0x7f, 0, 0x68}},
		},
	} {
		eachMachine(t, func(t *testing.T, start starter) {
			n := newNet(G.Float32)
			x := n.unbound("x", 2, 2)
			q := rowwise(t, x, nn.E4M3, scaling)
			data, scaleInv, back := readOut(q.Data), readOut(q.ScaleInv), readOut(must(nn.Dequantize(q)))
			run := start(n.ExprGraph)
			for _, e := range examples {
				check(t, G.Let(x, n.value(e.x, 2, 2)))
				run()
				what := fmt.Sprintf("%+v of %v", scaling, e.x)
				wantBytes(t, what, codes(t, nn.E4M3, data.value), e.codes)
				wantExactly(t, what, scaleInv.value, 1/e.scale)
				var want []float64
				for _, code := range e.codes {
					want = append(want, float64(nn.E4M3.Decode(code)*float32(1/e.scale)))
				}
				wantExactly(t, what+", dequantized", back.value, want...)
			}
		})
	}
}

func TestQuantizeWithDelayedScaling(t *testing.T) {
	inf, nan := math.Inf(1), math.NaN()
	for _, c := range []struct {
		options          nn.DelayedOptions
		amax, back, next []float64
	}{
		{nn.DelayedOptions{History: 3}, []float64{2, 8, 1, 1, 1}, []float64{2, 2, 1, 1, 1}, []float64{224, 56, 56, 56, 448}},
		{nn.DelayedOptions{History: 3}, []float64{0, 2, inf, 1, 1, 1, nan, 4}, []float64{0, 2, 2, 1, 1, 1, nan, 1}, []float64{1, 224, 224, 224, 448, 448, 448, 112}},
		{nn.DelayedOptions{Margin: 1, MostRecent: true}, []float64{2, 8, 1, 0, 0x1p-140}, []float64{2, 4, 1, 0, 0}, []float64{112, 28, 224, 224, 0x1p126}},
	} {
		eachMachine(t, func(t *testing.T, start starter) {
			for _, resident := range []bool{false, true} {
				n := newNet(G.Float32)
				scaling, err := nn.NewDelayedScaling(c.options)
				check(t, err)
				x := n.unbound("x", 2, 2)
				q := rowwise(t, x, nn.E4M3, scaling)
				state, scaleInv, back := scaling.Nodes(n.ExprGraph), readOut(q.ScaleInv), readOut(must(nn.Dequantize(q)))
				run := start(n.ExprGraph, map[bool]G.Nodes{true: state}[resident]...)
				used, history := 1.0, make([]float64, state[0].Shape().TotalSize())
				for step, amax := range c.amax {
					check(t, G.Let(x, n.value([]float64{0, -amax, 0, 0}, 2, 2)))
					run()
					what := fmt.Sprintf("%+v, resident %v, step %d", c.options, resident, step+1)
					if amax-amax != 0 { // what is not finite does not count
						amax = 0
					}
					history = append([]float64{amax}, history[:len(history)-1]...)
					wantExactly(t, what+": history", state[0].Value(), history...)
					wantExactly(t, what+": next scale", state[1].Value(), c.next[step])
					wantExactly(t, what+": inverse of the scale used", scaleInv.value, 1/used)
					if got := -floats(t, back.value)[1]; math.Abs(got-c.back[step]) > 1e-6 || math.IsNaN(got) != math.IsNaN(c.back[step]) {
						t.Errorf("%s: the largest element came back as %v, want %v", what, got, c.back[step])
					}
					used = c.next[step]
				}
				if c.options.History == 0 && len(history) != 1024 {
					t.Errorf("the default history is %d long, want 1024", len(history))
				}
			}
		})
	}
}

func TestQuantizeToMXFP8(t *testing.T) {
	amax := []float64{1, 1.75, 1.875, 6, 448, 449, 500, 0, 0x1p-130, math.Inf(1), math.NaN()}
	for scaling, want := range map[nn.BlockScaling]struct {
		exponents []byte
		codes     []float64
	}{
		{}:                {[]byte{119, 119, 120, 121, 127, 128, 128, 0, 0, 0, 0}, []float64{256, 448, 240, 384, 448, 224, 256, 0, 0.125, math.NaN(), math.NaN()}},
		{RoundDown: true}: {[]byte{119, 119, 119, 121, 127, 127, 127, 0, 0, 0, 0}, []float64{256, 448, 448, 384, 448, 448, 448, 0, 0.125, math.NaN(), math.NaN()}},
	} {
		eachMachine(t, func(t *testing.T, start starter) {
			x, wantCodes := make([]float64, 32*len(amax)), make([]byte, 32*len(amax))
			for block, a := range amax {
				x[block*32+3*block], wantCodes[block*32+3*block] = a, nn.E4M3.Encode(float32(want.codes[block]))
			}
			n := newNet(G.Float32)
			q := rowwise(t, n.input(x, 1, len(x)), nn.E4M3, scaling)
			exponents := readOut(q.ScaleInv)
			start(n.ExprGraph, q.Data)()
			wantBytes(t, "scales", codes(t, nn.E8M0, exponents.value), want.exponents)
			wantBytes(t, "codes", codes(t, nn.E4M3, q.Data.Value()), wantCodes)
		})
	}
}

// quantizeByHand follows the definition. A block is 32 elements that lie stride apart; with a stride of 0 there is one scale.
func quantizeByHand(x []float64, f nn.Format, stride int) (data []byte, scaleInv, back []float64) {
	group := func(i int) int {
		if stride == 0 {
			return 0
		}
		return i/(32*stride)*stride + i%stride
	}
	largest := f.Decode(f.Encode(math.MaxFloat32))
	amax := make([]float32, group(len(x)-1)+1)
	for i, v := range x {
		amax[group(i)] = max(amax[group(i)], float32(math.Abs(v)))
	}
	scales := make([]float32, len(amax))
	for g, a := range amax {
		if scales[g] = largest / a; stride > 0 {
			scales[g] = 1 / nn.E8M0.Decode(nn.E8M0.Encode(a/largest))
		}
		scaleInv = append(scaleInv, float64(1/scales[g]))
	}
	for i, v := range x {
		data = append(data, f.Encode(float32(v)*scales[group(i)]))
		back = append(back, float64(f.Decode(data[i])*float32(scaleInv[group(i)])))
	}
	return data, scaleInv, back
}

// castCase is one call of Quantize, with current scaling or in blocks.
type castCase struct {
	shape   []int
	axis    int // from the end
	options nn.QuantizeOptions
	// reversed makes x the transpose of an input, and resident keeps the input and the codes on the device.
	reversed, resident bool
}

// operand returns x, the input that it comes from, and its elements.
func (c castCase) operand(t *testing.T, n *net) (x, input *G.Node, values []float64) {
	values = make([]float64, tensor.Shape(c.shape).TotalSize())
	for i := range values { // few bits, so that many products fall on or near a tie
		values[i] = math.Ldexp(float64(n.rand.IntN(193)-96), -n.rand.IntN(3)-i/77%19)
	}
	if !c.reversed {
		input = n.input(values, c.shape...)
		return input, input, values
	}
	axes := plantest.All(len(c.shape))
	slices.Reverse(axes)
	transposed := n.value(values, c.shape...)
	check(t, transposed.T(axes...))
	check(t, transposed.Transpose())
	input = n.input(floats(t, transposed), transposed.Shape()...)
	return must(G.Transpose(input, axes...)), input, values
}

func (c castCase) check(t *testing.T, start starter) {
	n := newNet(G.Float32)
	x, input, values := c.operand(t, n)
	rows, columns, err := nn.Quantize(x, c.axis, c.options)
	check(t, err)
	kept, got := G.Nodes{input}, map[*nn.Quantized][3]*reading{}
	for _, q := range []*nn.Quantized{rows, columns} {
		if q != nil {
			kept, got[q] = append(kept, q.Data), [3]*reading{readOut(q.Data), readOut(q.ScaleInv), readOut(must(nn.Dequantize(q)))}
		}
	}
	start(n.ExprGraph, map[bool]G.Nodes{true: kept}[c.resident]...)()
	cols := tensor.Shape(c.shape[len(c.shape)+c.axis:]).TotalSize()
	for q, read := range got {
		stride := 0
		if q.Blocks {
			stride = map[bool]int{false: 1, true: cols}[q.Colwise]
		}
		data, scaleInv, back := quantizeByHand(values, q.Format, stride)
		if q.Colwise && !q.Blocks {
			for i, code := range slices.Clone(data) {
				data[i%cols*(len(values)/cols)+i/cols] = code
			}
		}
		what := fmt.Sprintf("%+v, colwise %v: ", c, q.Colwise)
		wantBytes(t, what+"codes", codes(t, q.Format, read[0].value), data)
		wantClose(t, what+"scales", floats(t, read[1].value), scaleInv, 0)
		wantClose(t, what+"dequantized", floats(t, read[2].value), back, 0)
	}
}

func TestQuantizeGivesTheSameBytesEverywhere(t *testing.T) {
	for _, c := range []castCase{
		{shape: []int{4, 32, 64}, axis: -1},
		{shape: []int{4, 32, 64}, axis: -2, options: nn.QuantizeOptions{Format: nn.E5M2}, resident: true},
		{shape: []int{37, 1, 131}, axis: -2, resident: true},
		{shape: []int{3, 96, 64}, axis: -1, options: nn.QuantizeOptions{Scaling: nn.BlockScaling{}}, resident: true},
		{shape: []int{64, 3, 32}, axis: -2, options: nn.QuantizeOptions{Format: nn.E5M2, Scaling: nn.BlockScaling{}}},
	} {
		c.options.Direction = nn.Both
		t.Run(fmt.Sprint(c.shape, c.axis, c.options.Format), func(t *testing.T) { eachMachine(t, c.check) })
	}
}

func TestQuantizeAnyShape(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		count := 300
		if strings.HasSuffix(t.Name(), "cuda") { // each compiles its own kernels
			count = 8
		}
		for seed := range uint64(count) {
			r := rand.New(rand.NewPCG(seed, 0))
			c := castCase{shape: make([]int, 2+r.IntN(3)), reversed: r.IntN(3) == 0, resident: r.IntN(2) == 0}
			c.axis, c.options = -1-r.IntN(len(c.shape)-1), nn.QuantizeOptions{Format: nn.Format(r.IntN(2)), Direction: nn.Direction(r.IntN(3))}
			for i := range c.shape {
				c.shape[i] = []int{1, 2, 3, 5, 8}[r.IntN(5)]
			}
			if c.shape[r.IntN(len(c.shape))] += 2; r.IntN(2) == 0 {
				c.options.Scaling = nn.BlockScaling{}
				for axis, direction := range map[int]nn.Direction{len(c.shape) - 1: nn.Rowwise, len(c.shape) + c.axis - 1: nn.Colwise} {
					if c.options.Direction == direction || c.options.Direction == nn.Both {
						c.shape[axis] = 32 * (1 + c.shape[axis]%3)
					}
				}
			}
			t.Run("", func(t *testing.T) { c.check(t, onDevice(t, device)) })
		}
	})
}

func TestQuantizePadsBlockScalesWithByteZero(t *testing.T) {
	eachMachine(t, func(t *testing.T, start starter) {
		n := newNet(G.Float32)
		padded := must(rowwise(t, n.input([]float64{6}, 2, 32, 64), nn.E4M3, nn.BlockScaling{}).PaddedScaleInv())
		start(n.ExprGraph, padded)()
		want := slices.Concat(bytes.Repeat([]byte{121, 121, 0, 0}, 2*32), make([]byte, 2*32*4))
		wantBytes(t, "padded scales", codes(t, nn.E8M0, padded.Value()), want)
	})
}

func TestQuantizePassesGradientsStraightThrough(t *testing.T) {
	eachMachine(t, func(t *testing.T, start starter) {
		delayed, err := nn.NewDelayedScaling(nn.DelayedOptions{History: 2})
		check(t, err)
		n := newNet(G.Float32)
		weights := n.random(1e-6, 32, 32)
		var xs, terms G.Nodes
		for _, scaling := range []nn.Scaling{nil, delayed, nn.FixedScaling{Scale: n.constant(1e4)}, nn.BlockScaling{}} {
			// Some elements saturate, and some blocks are all zeros, whose scale would crush a gradient.
			x := n.input(append(make([]float64, 40), 1, -1000), 32, 32)
			_, q, err := nn.Quantize(x, 1, nn.QuantizeOptions{Scaling: scaling, Direction: nn.Colwise})
			check(t, err)
			xs, terms = append(xs, x), append(terms, must(nn.Dequantize(q)))
		}
		_, err = G.Grad(must(G.Sum(must(G.HadamardProd(must(G.ReduceAdd(terms)), weights)))), xs...)
		check(t, err)
		want := floats(t, weights.Value())
		start(n.ExprGraph)()
		for i, x := range xs {
			wantClose(t, fmt.Sprint("gradient ", i), gradient(t, x), want, 0)
		}
	})
}
