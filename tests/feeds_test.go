package tests

import (
	"fmt"
	"math"
	"regexp"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// eachLowPrecision builds a graph in every low precision, with all its inputs in host memory and then
// resident, and wants the result of float64.
func eachLowPrecision(t *testing.T, tolerance float64, build func(n *net) *G.Node) {
	wide := newNet(G.Float64)
	reference := build(wide)
	runOnce(t, wide.ExprGraph, fusegraph.WithDevice("cpu"))
	precisions := map[string][]fusegraph.Option{
		"tf32": {fusegraph.WithPrecision(fusegraph.TF32)}, "bf16": {fusegraph.WithPrecision(fusegraph.BF16)},
		"fp16": {fusegraph.WithPrecision(fusegraph.FP16)}, "fp8": forcedFP8(),
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for name, precision := range precisions {
			for _, resident := range []bool{false, true} {
				n := newNet(G.Float32)
				y, opts := build(n), append([]fusegraph.Option{device}, precision...)
				if resident {
					opts = append(opts, fusegraph.WithResident(append(n.Inputs(), y)...))
				}
				check(t, runOnce(t, n.ExprGraph, opts...).Download())
				wantClose(t, fmt.Sprint(name, ", resident ", resident), floats(t, y.Value()), floats(t, reference.Value()), tolerance)
			}
		}
	})
}

func counting(from float64, n int) list {
	out := make(list, n)
	for i := range out {
		out[i] = from + float64(i)
	}
	return out
}

func (n *net) times(x *G.Node, c float64) *G.Node { return must(G.HadamardProd(x, n.constant(c))) }

func TestAnglesKeepFloat32(t *testing.T) {
	rates := make(list, 32)
	for i := range rates {
		rates[i] = float64(float32(math.Pow(1e4, -float64(i)/32)))
	}
	for name, angles := range map[string]func(n *net) *G.Node{
		"joined": func(n *net) *G.Node {
			p := n.input(list{4001, 4002}, 2)
			return must(G.Concat(0, n.times(p, 0.5), n.times(p, 0.25)))
		},
		"rotary": func(n *net) *G.Node {
			half := must(G.Mul(n.input(counting(4000, 64), 64, 1), n.input(rates, 1, 32)))
			return must(G.Concat(1, half, half))
		},
		"looked up": func(n *net) *G.Node {
			rows := G.NewVector(n.ExprGraph, G.Int, G.WithShape(3), G.WithName("rows"), G.WithValue(tensor.New(tensor.WithBacking([]int{3, 0, 1}))))
			return must(G.Transpose(must(G.ByIndices(n.input(counting(5001, 8), 4, 2), rows, 0))))
		},
		"two matmuls": func(n *net) *G.Node {
			sums := must(G.Mul(n.input(counting(1, 1024), 32, 32), n.input(list{1, 0, 0, 1, 0}, 32, 32)))
			return must(G.Mul(sums, n.input(list{0.25, 0, 0.125}, 32, 32)))
		},
		"divided": func(n *net) *G.Node {
			return must(G.HadamardDiv(n.input(counting(9001, 8), 8), must(G.Sqrt(n.input(list{2, 3}, 8)))))
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachLowPrecision(t, 4e-3, func(n *net) *G.Node { return must(G.Cos(angles(n))) })
		})
	}
}

func TestIDsKeepFloat32(t *testing.T) {
	for name, build := range map[string]func(n *net, ids *G.Node) *G.Node{
		"equal":   func(n *net, ids *G.Node) *G.Node { return must(G.Eq(ids, n.constant(70001), true)) },
		"less":    func(n *net, ids *G.Node) *G.Node { return must(G.Lt(ids, n.input(list{70002}, 32), true)) },
		"sign":    func(n *net, ids *G.Node) *G.Node { return must(G.Sign(must(G.Sub(ids, n.constant(70001))))) },
		"floor":   func(n *net, ids *G.Node) *G.Node { return must(G.Floor(n.times(ids, 0.5))) },
		"rectify": func(n *net, ids *G.Node) *G.Node { return must(G.Rectify(must(G.Sub(ids, n.constant(70001))))) },
		"joined": func(n *net, ids *G.Node) *G.Node {
			return must(G.Gte(must(G.Concat(0, ids, must(G.Add(ids, n.constant(1))))), n.constant(70003), true))
		},
		"the next ids": func(n *net, ids *G.Node) *G.Node {
			return must(G.Add(ids, must(G.Gt(ids, n.constant(70001), true))))
		},
		"picked by a matmul, and read": func(n *net, ids *G.Node) *G.Node {
			picked := must(G.Mul(n.input(append(list{1}, make(list, 32)...), 32, 32), ids))
			must(G.Eq(reshaped(picked, 4, 8), n.constant(70001), true))
			return reshaped(picked, 8, 4)
		},
		"transposed": func(_ *net, ids *G.Node) *G.Node { return must(G.Transpose(reshaped(ids, 4, 8))) },
		"counted on": func(n *net, ids *G.Node) *G.Node {
			return must(G.Concat(0, must(G.Slice(ids, G.S(1, 9))), must(G.Add(ids, n.constant(1)))))
		},
		"picked by a comparison": func(n *net, ids *G.Node) *G.Node {
			return must(G.Mul(must(G.Gt(n.input(append(list{1}, make(list, 32)...), 32, 32), n.constant(0), true)), ids))
		},
		"picked and summed": func(n *net, ids *G.Node) *G.Node {
			return must(G.Sum(must(G.HadamardProd(must(G.Gt(n.input(list{0, 1}, 16, 2), n.constant(0), true)), reshaped(ids, 16, 2))), 1))
		},
		"distances": func(n *net, ids *G.Node) *G.Node {
			return n.times(must(G.BroadcastSub(reshaped(ids, 32, 1), reshaped(ids, 1, 32), []byte{1}, []byte{0})), 0.5)
		},
		"spread by a matmul": func(n *net, ids *G.Node) *G.Node {
			grid := must(G.Mul(must(G.Reshape(ids, tensor.Shape{32, 1})), n.input(list{1}, 1, 32)))
			return must(G.Gte(must(G.Sub(grid, must(G.Transpose(grid)))), n.constant(0), true))
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachLowPrecision(t, 0, func(n *net) *G.Node { return build(n, n.input(counting(70000, 32), 32)) })
		})
	}
}

func TestSchedulesKeepFloat32(t *testing.T) {
	rates := list{1 - 0x1p-13, 1 - 0x1p-12, 1 - 0x1p-11}
	eachLowPrecision(t, 4e-3, func(n *net) *G.Node {
		now := must(G.ByIndices(n.input(rates, 3), inputOf(n.ExprGraph, []int{2, 0}, 2), 0))
		return must(G.Sqrt(must(G.Sub(n.constant(1), now))))
	})
	eachLowPrecision(t, 4e-3, func(n *net) *G.Node { return must(G.Pow(n.input(rates, 3), n.input(list{1001}, 3))) })
}

// wideGEMMs counts the GEMMs of a plan that read float32.
func wideGEMMs(plan string) (n int) {
	for _, m := range regexp.MustCompile(`gemm batch=.* A=(b\d+)`).FindAllStringSubmatch(plan, -1) {
		n += strings.Count(plan, "\n"+m[1]+" f32[")
	}
	return n
}

func TestActivationsKeep16Bits(t *testing.T) {
	pool := func(x *G.Node) (*G.Node, error) { return G.MaxPool2D(x, tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2}) }
	for name, c := range map[string]struct {
		layer, last func(x *G.Node) (*G.Node, error)
		wide        int
	}{
		"rectify": {G.Rectify, G.Rectify, 0},
		"leaky":   {func(x *G.Node) (*G.Node, error) { return G.LeakyRelu(x, 0.1) }, G.Abs, 0},
		"pooling": {pool, func(x *G.Node) (*G.Node, error) { return G.Max(x, 3) }, 0},
		"sine":    {G.Rectify, G.Sin, 1},
	} {
		n := newNet(G.Float32)
		x, weights := n.random(1, 2, 8, 16, 16), G.Nodes{}
		for _, f := range []func(*G.Node) (*G.Node, error){c.layer, c.layer, c.last} {
			weights = append(weights, n.random(0.1, 8, 8, 1, 1))
			x = must(f(must(G.Conv2d(x, weights[len(weights)-1], tensor.Shape{1, 1}, []int{0, 0}, []int{1, 1}, []int{1, 1}))))
		}
		_, err := G.Grad(must(G.Sum(x)), weights...)
		check(t, err)
		plan := runOnce(t, n.ExprGraph, fusegraph.WithDevice("cpu"), fusegraph.WithPrecision(fusegraph.BF16), fusegraph.WithResident(weights...)).Report().Plan()
		if got := wideGEMMs(plan); got != c.wide {
			t.Errorf("%s: %d GEMMs read float32, want %d:\n%s", name, got, c.wide, plan)
		}
	}
}
