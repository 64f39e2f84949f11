package tests

import (
	"fmt"
	"math"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

var minusZero = math.Copysign(0, -1)

// class keeps the sign, and whether a value is 0, finite, infinite or NaN.
func class(x float64) float64 {
	if x == 0 || math.IsInf(x, 0) || math.IsNaN(x) {
		return x
	}
	return math.Copysign(1, x)
}

func TestRewritesKeepSpecialValues(t *testing.T) {
	xs := []float32{0, float32(minusZero), float32(math.Inf(1)), float32(math.Inf(-1)), float32(math.NaN()), 3e38, -3e38, 1e-45, -2}
	in64 := func(f func(float64) float64) func(float32) float32 {
		return func(x float32) float32 { return float32(f(float64(x))) }
	}
	var zero float32
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(G.Float32)
		var data list
		for _, x := range xs {
			data = append(data, float64(x))
		}
		x, c := n.input(data, len(xs)), n.constant
		pow := func(y float64) func(float32) float32 { return in64(func(x float64) float64 { return math.Pow(x, y) }) }
		column, zeros := must(G.Reshape(x, tensor.Shape{len(xs), 1})), n.input(list{0}, len(xs))
		cases := map[string]struct {
			node *G.Node
			want func(x float32) float32
		}{
			"0-x":     {must(G.Sub(c(0), x)), func(x float32) float32 { return zero - x }},
			"x+0":     {must(G.Add(x, c(0))), func(x float32) float32 { return x + zero }},
			"x*4/8":   {must(G.Div(n.times(x, 4), c(8))), func(x float32) float32 { return float32(x*4) / 8 }},
			"x/16*32": {n.times(must(G.Div(x, c(16))), 32), func(x float32) float32 { return float32(x/16) * 32 }},
			"x^0.5":   {must(G.Pow(x, c(0.5))), pow(0.5)},
			"x^-0.5":  {must(G.Pow(x, c(-0.5))), pow(-0.5)},
			"x^3":     {must(G.Pow(x, c(3))), pow(3)},
			"x^-1":    {must(G.Pow(x, c(-1))), pow(-1)},
			"expm1":   {must(G.Expm1(x)), in64(math.Expm1)},
			"log1p":   {must(G.Log1p(x)), in64(math.Log1p)},
			"tanh":    {must(G.Tanh(x)), in64(math.Tanh)},
			"rectify": {must(G.Rectify(x)), func(x float32) float32 { return x * float32(oneIf[int](x >= 0)) }},
			"max":     {must(G.MaxBetween(x, zeros)), func(x float32) float32 { return max(x, zero) }},
			"min":     {must(G.MinBetween(x, zeros)), func(x float32) float32 { return min(x, zero) }},
			"max, 0-": {must(G.MaxBetween(x, must(G.Neg(zeros)))), func(x float32) float32 { return max(x, -zero) }},
			"sum":     {must(G.Sum(must(G.Concat(1, column, column)), 1)), func(x float32) float32 { return zero + x + x }},
			"folded":  {must(G.Add(x, must(G.Div(n.times(n.AddNode(c(3e38)), 2), c(64))))), func(x float32) float32 { return x + float32(math.Inf(1)) }},
		}
		runOnce(t, n.ExprGraph, device)
		for name, c := range cases {
			got, want := floats(t, c.node.Value()), make(list, len(xs))
			for i, x := range xs {
				got[i], want[i] = class(got[i]), class(float64(c.want(x)))
			}
			wantSameBits(t, name, got, want)
		}
	})
}

func TestExtremesOrderTheZerosInFloat64(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(G.Float64)
		x, y := n.input(list{0, minusZero, minusZero, 0}, 4), n.input(list{minusZero, 0, minusZero, math.NaN()}, 4)
		larger, smaller := must(G.MaxBetween(x, y)), must(G.MinBetween(x, y))
		runOnce(t, n.ExprGraph, device)
		wantSameBits(t, "max", floats(t, larger.Value()), list{0, 0, minusZero, math.NaN()})
		wantSameBits(t, "min", floats(t, smaller.Value()), list{minusZero, minusZero, minusZero, math.NaN()})
	})
}

func TestFillsGiveOneAnswerFusedOrNot(t *testing.T) {
	for name, c := range map[string]struct{ scores, mask, want list }{
		"a score outweighs a weak fill": {list{0, 16384}, list{0, -1e4, 0, 0}, list{0, 0}},
		"it outweighs weak padding":     {list{16384, 0}, list{-1e4, 0, -1e4, 0}, list{1, 1}},
		"a row is wholly masked":        {list{2, 0}, list{-1e9, -1e9, -1e9, 0}, list{sigmoid2, 0}},
		"all rows are":                  {list{2, 0}, list{-1e9, -1e9, -1e9, -1e9}, list{sigmoid2, sigmoid2}},
	} {
		for _, without := range [][]string{nil, {"attention"}} {
			t.Run(fmt.Sprint(name, without), func(t *testing.T) {
				eachPrecision(t, func(t *testing.T, s setup) {
					y := s.attend(64, 2, c.scores, list{1, 0}, nil, s.input(c.mask, 1, 2, 2))
					if r := s.run(t, fusegraph.WithoutRule(without...)).Report(); r.Count("attention") != 1-len(without) {
						t.Errorf("want %d fused attentions:\n%v", 1-len(without), r)
					}
					s.want(t, y, rowsOf(64, c.want)...)
				})
			})
		}
	}
}

func TestAMaskOfOneRowIsNoClassifiersBias(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(G.Float32)
		scores := must(G.Mul(n.input(list{1}, 2, 1), must(G.Transpose(n.input(list{2, 0}, 2, 1)))))
		weights := must(G.SoftMax(must(G.BroadcastAdd(scores, n.input(list{-1e9}, 1, 2), nil, []byte{0}))))
		y := must(G.Mul(weights, n.input(list{1, 0}, 2, 1)))
		runOnce(t, n.ExprGraph, device, fusegraph.WithOutputs(weights))
		wantClose(t, "y", floats(t, y.Value()), list{sigmoid2, sigmoid2}, 1e-6)
	})
}

func TestAWhollyMaskedSequenceKeepsItsScores(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, without := range [][]string{nil, {"attention"}} {
			n := newNet(G.Float32)
			lengths, mask := inputOf(n.ExprGraph, []int{2, 1}, 2), n.unbound("mask", 1, 3)
			y := must(nn.Attention(n.input(list{1}, 2, 1, 3, 1), n.input(list{2, 0, 9}, 2, 1, 3, 1), n.input(list{1, 0, 9}, 2, 1, 3, 1), nn.AttentionOptions{
				MaskType: nn.Padding, QueryLengths: lengths, KeyLengths: lengths, Mask: mask,
			}))
			m := machine(t, n.ExprGraph, device, fusegraph.WithoutRule(without...))
			for _, fill := range []float64{-1, -1e9} {
				check(t, G.Let(mask, n.value(list{fill, fill, 0}, 1, 3)))
				check(t, m.RunAll())
				wantClose(t, "y", floats(t, y.Value()), list{sigmoid2, sigmoid2, 0, 1, 0, 0}, 1e-6)
			}
		}
	})
}

func TestTheScoreOfASingleKeyHasNoGradient(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(G.Float32)
		q, k, v := n.random(1, 4, 2, 5, 8), n.random(1, 4, 2, 1, 8), n.random(1, 4, 2, 1, 8)
		y := must(nn.Attention(q, k, v, nn.AttentionOptions{Dropout: 0.3}))
		_, err := G.Grad(must(G.Sum(must(G.HadamardProd(y, n.random(1, 4, 2, 5, 8))))), q, k, v)
		check(t, err)
		runOnce(t, n.ExprGraph, device, fusegraph.WithPrecision(fusegraph.BF16))
		wantClose(t, "q's gradient", gradient(t, q), make(list, 4*2*5*8), 0)
		wantClose(t, "k's gradient", gradient(t, k), make(list, 4*2*8), 0)
	})
}

func TestAStrongFillIsAWindowBeforeOrAfterTheScale(t *testing.T) {
	for fill, window := range map[float64]bool{-1e8: true, -9e7: false} {
		for _, first := range []bool{false, true} {
			n := newNet(G.Float32)
			x, mask := n.random(1, 2, 2), n.input(list{0, fill, 0, 0}, 2, 2)
			scores := must(G.Add(n.times(must(G.Mul(x, x)), 0.088), mask))
			if first {
				scores = n.times(must(G.Add(must(G.Mul(x, must(G.Transpose(x)))), mask)), 0.088)
			}
			y := must(G.Mul(must(G.SoftMax(scores)), x))
			r := runOnce(t, n.SubgraphRoots(y), fusegraph.WithDevice("cpu")).Report()
			if got := strings.Contains(r.String(), "window=(-1,0)"); got != window {
				t.Errorf("a fill of %v, before the scale %v:\n%v", fill, first, r)
			}
		}
	}
}
