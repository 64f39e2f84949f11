package tests

import (
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/nn"
)

type activation func(*G.Node) (*G.Node, error)

// dualGEMM is scaleOut · act(scale0 · x·w0ᵀ + bias0) * (scale1 · x·w1ᵀ + bias1), on codes.
// x is [batch, m, k], each w [batch, n, k] and each bias [1, 1, n].
type dualGEMM struct {
	format         nn.Format
	x              *G.Node
	w, scale, bias [2]*G.Node
	scaleOut       *G.Node
}

// build returns the result before it is scaled and cast, and after.
func (d dualGEMM) build(t *testing.T, act activation) (wide, narrow *G.Node) {
	x := must(nn.Dequantize(&nn.Quantized{Data: d.x, Format: d.format}))
	var sides [2]*G.Node
	for i := range sides {
		w := must(nn.Dequantize(&nn.Quantized{Data: d.w[i], ScaleInv: d.scale[i], Format: d.format}))
		sides[i] = must(G.BroadcastAdd(must(G.BatchedMatMul(x, must(G.Transpose(w, 0, 2, 1)))), d.bias[i], nil, []byte{0, 1}))
	}
	wide = must(G.HadamardProd(must(act(sides[0])), sides[1]))
	return wide, rowwise(t, wide, d.format, nn.FixedScaling{Scale: d.scaleOut}).Data
}

// workedDualGEMM has two batch entries of two rows, all alike, and K padded with zeros.
func workedDualGEMM(n *net) dualGEMM {
	const k = 16
	pad := func(rows ...[2]float64) *G.Node {
		data := make([]float64, len(rows)*k)
		for i, row := range rows {
			copy(data[i*k:], row[:])
		}
		return n.input(data, 2, 2, k)
	}
	return dualGEMM{
		x:        pad([2]float64{1, 2}),
		w:        [2]*G.Node{pad([2]float64{1, 1}, [2]float64{-2, 0.5}), pad([2]float64{2, 1}, [2]float64{4, -1})},
		scale:    [2]*G.Node{n.input([]float64{0.5}, 1), n.input([]float64{0.25}, 1)},
		bias:     [2]*G.Node{n.input([]float64{0.5, -0.5}, 1, 1, 2), n.input([]float64{0, 1}, 1, 1, 2)},
		scaleOut: n.input([]float64{8}, 1),
	}
}

func TestQuantizedDualGEMM(t *testing.T) {
	for name, c := range map[string]struct {
		act     activation
		swapped bool
		scaled  [2]float64
		codes   [2]byte
	}{
		"SwiGLU":                   {nn.SiLU, false, [2]float64{14.09275, -3.22730}, [2]byte{0x56, 0xc5}},
		"GEGLU":                    {nn.GELU, false, [2]float64{15.63678, -1.90570}, [2]byte{0x58, 0xbf}},
		"SwiGLU of the other side": {nn.SiLU, true, [2]float64{11.69694, -9.81089}, [2]byte{0x54, 0xd2}},
	} {
		t.Run(name, func(t *testing.T) {
			eachMachine(t, func(t *testing.T, start starter) {
				n := newNet(G.Float32)
				d := workedDualGEMM(n)
				if c.swapped {
					slices.Reverse(d.w[:])
					slices.Reverse(d.scale[:])
					slices.Reverse(d.bias[:])
				}
				wide, narrow := d.build(t, c.act)
				before := readOut(wide)
				start(n.ExprGraph, d.x, d.w[0], d.w[1], narrow)()
				wantClose(t, "before the cast", floats(t, before.value), slices.Repeat([]float64{c.scaled[0] / 8, c.scaled[1] / 8}, 4), 1e-6)
				wantBytes(t, "codes", codes(t, nn.E4M3, narrow.Value()), slices.Repeat(c.codes[:], 4))
			})
		})
	}
}

// FP8 output would hide the difference between the two GELUs, so these are read before the cast.
func TestQuantizedDualGEMMActivations(t *testing.T) {
	for name, c := range map[string]struct {
		act  activation
		want []float64
	}{
		"SiLU":      {nn.SiLU, []float64{-0.1422776, -0.2689414, 0.7310586, 1.7615942}},
		"tanh GELU": {nn.GELU, []float64{-0.0036374, -0.1588080, 0.8411920, 1.9545977}},
		"erf GELU":  {nn.GELUErf, []float64{-0.0040497, -0.1586553, 0.8413447, 1.9544997}},
	} {
		t.Run(name, func(t *testing.T) {
			eachMachine(t, func(t *testing.T, start starter) {
				n := newNet(G.Float32)
				ones, sixteenth := n.input([]float64{1}, 2, 4, 16), n.input([]float64{1.0 / 16}, 1)
				wide, _ := dualGEMM{
					format: nn.E5M2, x: n.input([]float64{1}, 2, 2, 16), scaleOut: sixteenth,
					w: [2]*G.Node{n.input([]float64{2}, 2, 4, 16), ones}, scale: [2]*G.Node{sixteenth, sixteenth},
					bias: [2]*G.Node{n.input([]float64{-5, -3, -1, 0}, 1, 1, 4), n.input([]float64{0}, 1, 1, 4)},
				}.build(t, c.act)
				got := readOut(wide)
				start(n.ExprGraph)()
				wantClose(t, "activations", floats(t, got.value), slices.Repeat(c.want, 4), 3e-7)
			})
		})
	}
}

// randomDualGEMM has ragged tiles, and returns the nodes that are worth keeping resident, the result last.
func randomDualGEMM(t *testing.T, format nn.Format, act activation) (*net, G.Nodes) {
	const batch, rows, width, depth = 2, 200, 144, 272
	n := newNet(G.Float32)
	d := dualGEMM{
		format: format, x: n.random(50, batch, rows, depth), scaleOut: n.input([]float64{24}, 1),
		w:     [2]*G.Node{n.random(80, batch, width, depth), n.random(20, batch, width, depth)},
		scale: [2]*G.Node{n.input([]float64{2e-5}, 1), n.input([]float64{7e-5}, 1)},
		bias:  [2]*G.Node{n.random(1, 1, 1, width), n.random(1, 1, 1, width)},
	}
	_, out := d.build(t, act)
	return n, G.Nodes{d.x, d.w[0], d.w[1], out}
}

func TestQuantizedDualGEMMIsOneKernelOnBytes(t *testing.T) {
	n, resident := randomDualGEMM(t, nn.E4M3, nn.GELU)
	r, err := fusegraph.Explain(n.ExprGraph, fusegraph.WithTarget("sm_90a"), fusegraph.WithResident(resident...))
	check(t, err)
	if r.Launches != 1 || r.Count("dual_gemm_glu") != 1 || strings.Count(r.Plan(), " e4m3[") != len(resident) {
		t.Errorf("want one dual GEMM whose operands and result are E4M3, got\n%s", r.Plan())
	}
}

// Sums differ in their last bits, so a value that is close to a tie may take the next code.
func TestQuantizedDualGEMMMatchesTheTapeMachine(t *testing.T) {
	for format, act := range map[nn.Format]activation{nn.E4M3: nn.SiLU, nn.E5M2: nn.GELUErf} {
		result := func(t *testing.T, start starter) []float64 {
			n, resident := randomDualGEMM(t, format, act)
			start(n.ExprGraph, resident...)()
			return floats(t, resident[3].Value())
		}
		want := result(t, onTheTape(t))
		eachDevice(t, func(t *testing.T, device fusegraph.Option) {
			differ := 0
			for i, got := range result(t, onDevice(t, device)) {
				if got == want[i] {
					continue
				}
				// Next to a sum that cancels, the codes lie closer than the accumulator's error.
				steps := int(format.Encode(float32(got))) - int(format.Encode(float32(want[i])))
				if differ++; max(steps, -steps) > 1 && !(math.Abs(got-want[i]) < 0.25) {
					t.Fatalf("%v: element %d is %v, want %v", format, i, got, want[i])
				}
			}
			if t.Logf("%v: %d of %d codes differ", format, differ, len(want)); differ > len(want)/25 {
				t.Error("that is over 4%")
			}
		})
	}
}

// truncatesSums reports whether the subtest's device has Hopper's FP8 accumulator.
func truncatesSums(t *testing.T) bool {
	if !strings.HasSuffix(t.Name(), "cuda") {
		return false
	}
	device, err := cuda.Open(0)
	check(t, err)
	return !device.Target().Traits().FP8.Emulated
}

func TestQuantizedSumsFollowTheIntervalOfPromotion(t *testing.T) {
	const rows, k = 64, 4096
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(G.Float32)
		x := must(nn.Dequantize(&nn.Quantized{Data: n.input(append([]float64{128}, slices.Repeat([]float64{1}, k-1)...), rows, k)}))
		sums := must(G.Mul(x, must(G.Transpose(x))))
		for _, c := range []struct {
			options     []fusegraph.Option
			least, most float64
		}{
			{nil, 20352, 20352},
			{[]fusegraph.Option{fusegraph.WithPromotion(32)}, 20448, 20448},
			{[]fusegraph.Option{fusegraph.WithPromotion(0)}, 16384, 16384 + k*3/4}, // the kernel may split K in four
		} {
			runOnce(t, n.ExprGraph, append(c.options, device)...)
			if !truncatesSums(t) {
				c.least, c.most = 20479, 20479
			}
			if got := floats(t, sums.Value()); slices.Min(got) < c.least || slices.Max(got) > c.most {
				t.Errorf("the sums run from %v to %v, want %v to %v", slices.Min(got), slices.Max(got), c.least, c.most)
			}
		}
	})
}
