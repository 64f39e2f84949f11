package tests

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

var (
	inFP8  = fusegraph.WithPrecision(fusegraph.FP8)
	onH100 = fusegraph.WithTarget("sm_90a")
)

func forcedFP8(opts ...fusegraph.Option) []fusegraph.Option {
	return append(opts, inFP8, fusegraph.ForceFP8())
}

// A forward operand has 3 fraction bits and a gradient 2, so errors are far above BF16's:
// the lower bound shows that FP8 is what ran.
func TestFP8TransformerIsCloseToFloat64(t *testing.T) {
	d := dims{batch: 2, length: 80, heads: 2, kvHeads: 1, head: 64, ffn: 160, window: 40, layers: 1, dropout: 0.1}
	want := newTransformer(tensor.Float64, d, true).results(t, false, fusegraph.WithDevice("cpu"))
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, c := range []struct {
			scaling  fusegraph.Scaling
			resident bool
		}{{fusegraph.CurrentScaling, true}, {fusegraph.CurrentScaling, false}, {fusegraph.MXFP8, true}} {
			t.Run(fmt.Sprint(c.scaling, " resident ", c.resident), func(t *testing.T) {
				t.Parallel()
				for i, got := range newTransformer(tensor.Float32, d, true).results(t, c.resident, forcedFP8(device, fusegraph.WithScaling(c.scaling))...) {
					if e := distance(got, want[i]); !(e > 0.01 && e < 0.2) {
						t.Errorf("result %d is off by %.2g", i, e)
					}
				}
			})
		}
	})
}

// scaledIdentity is a matmul that gives back its left operand, as FP8 holds it.
type scaledIdentity struct {
	*net
	x, w, y *G.Node
}

func newScaledIdentity(x ...float64) scaledIdentity {
	n := newNet(tensor.Float32)
	identity := make([]float64, 32*32)
	for i := range 32 {
		identity[i*33] = 1
	}
	s := scaledIdentity{net: n, x: n.input(x, 2, 32), w: n.input(identity, 32, 32)}
	s.y = must(G.Mul(s.x, s.w))
	return s
}

func TestCurrentScalingRoundsEachOperand(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		s := newScaledIdentity(0)
		m := machine(t, s.ExprGraph, forcedFP8(device)...)
		for _, c := range []struct{ x, want list }{
			{list{1, -2, 0.3, 4}, list{1, -2, 32.0 / 112, 4}},
			{list{0, 0, 0, 0}, list{0, 0, 0, 0}},
			{list{0x1p100, 0x1p98, 0, 1}, list{0x1p100, 0x1p98, 0, 0}},
			{list{0x1p-120, 0x1p-122, 0, 0}, list{0x1p-120, 0x1p-122, 0, 0}},
		} {
			check(t, G.Let(s.x, s.value(c.x, 2, 32)))
			check(t, m.RunAll())
			wantClose(t, fmt.Sprint(c.x), floats(t, s.y.Value())[:4], c.want, 1e-6)
		}
	})
}

func TestDelayedScalingNeitherSaturatesNorFlushes(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		s := newScaledIdentity(0)
		m := machine(t, s.ExprGraph, forcedFP8(device, fusegraph.WithScaling(fusegraph.DelayedScaling), fusegraph.WithResident(s.w))...)
		for i, x := range []list{{0x1p-20, 0x1p-22}, {8, 2}, {0, 0}, {-0x1p30, 0x1p29}, {0x1p-10, 0x1p-11}} {
			check(t, G.Let(s.x, s.value(x, 2, 32)))
			check(t, m.RunAll())
			wantClose(t, fmt.Sprint("run ", i), floats(t, s.y.Value())[:2], x, 1e-6)
		}
	})
}

func TestGradientsAreCastToE5M2(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		s := newScaledIdentity(1)
		dy := s.input(list{57344, 1.1171875, 0x1p-14, 5}, 2, 32)
		_, err := G.Backpropagate(G.Nodes{s.y}, G.Nodes{dy}, G.Nodes{s.x})
		check(t, err)
		runOnce(t, s.ExprGraph, forcedFP8(device)...)
		for i, want := range (list{57344, 1, 0x1p-14, 5}) {
			wantClose(t, "dx", gradient(t, s.x)[i:i+1], list{want}, 1e-6)
		}
	})
}

func TestQuantizedWeightsFollowTheirTensor(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		s := newScaledIdentity(1)
		_, err := G.Grad(must(G.Sum(s.y)), s.w)
		check(t, err)
		opts := forcedFP8(device, fusegraph.WithResident(s.w), fusegraph.WithOutputs(s.y))
		trainer, eval := machine(t, s.ExprGraph, opts...), machine(t, s.ExprGraph, append(opts, fusegraph.EvalMode())...)
		forward := machine(t, s.SubgraphRoots(s.y), opts...)
		seenBy := func(what string, want float64, machines ...*fusegraph.Machine) {
			t.Helper()
			for _, m := range machines {
				check(t, m.RunAll())
				wantClose(t, what, floats(t, s.y.Value()), slices.Repeat(list{want}, 64), 1e-6)
			}
		}
		sees := func(what string, want float64) { t.Helper(); seenBy(what, want, eval, trainer, forward) }
		sees("at first", 1)
		check(t, G.Let(s.w, s.value(list{3}, 32, 32)))
		sees("after Let", 96)
		check(t, s.w.Value().(*tensor.Dense).Memset(float32(5)))
		seenBy("before Upload", 96, forward) // the others expect a solver that writes to the host's tensor
		check(t, trainer.Upload(s.w))
		sees("after Upload", 160)
		check(t, fusegraph.NewVanillaSolver(G.WithLearnRate(0.5)).Step(G.NodesToValueGrads(G.Nodes{s.w})))
		sees("after a step", 128)
	})
}

// large builds a layer of a billion-parameter model, with no values.
func large(d dims, train bool) (*transformer, fusegraph.Option) {
	m := (&transformer{net: newNet(tensor.Float32), shapesOnly: true}).build(d, train)
	return m, fusegraph.WithResident(slices.Concat(m.weights, G.Nodes{m.x, m.y})...)
}

func explain(t *testing.T, g *G.ExprGraph, opts ...fusegraph.Option) *fusegraph.Report {
	t.Helper()
	r, err := fusegraph.Explain(g, opts...)
	check(t, err)
	return r
}

func choices(r *fusegraph.Report) []string {
	return slices.DeleteFunc(strings.Split(r.String(), "\n"), func(line string) bool { return !strings.HasPrefix(line, "fp8: ") })
}

var wide = dims{batch: 2, length: 4096, heads: 32, kvHeads: 8, head: 128, ffn: 8192, window: 255, layers: 1, dropout: 0.1}

func TestFP8LayerPlanOnHopper(t *testing.T) {
	for _, c := range []struct {
		scaling           fusegraph.Scaling
		train             bool
		launches, matmuls int
	}{
		{fusegraph.CurrentScaling, false, 9, 4}, {fusegraph.DelayedScaling, false, 9, 4},
		{fusegraph.CurrentScaling, true, 41, 14},
	} {
		m, resident := large(wide, c.train)
		r := explain(t, m.ExprGraph, onH100, inFP8, fusegraph.WithScaling(c.scaling), resident)
		text, steps := r.String(), r.Plan()
		if r.Launches > c.launches || strings.Count(text, "] in e") != c.matmuls || !strings.Contains(text, "keeps bf16: a query sees at most 256 keys") ||
			!strings.Contains(steps, "dual_gemm_glu: gemm") || strings.Count(steps, "matmul_residual_dropout_bias: gemm") != 2 || !strings.Contains(steps, "promote=128") {
			t.Errorf("%+v:\n%v%v", c, text, steps)
		}
		onCPU := explain(t, m.ExprGraph, fusegraph.WithDevice("cpu"), inFP8, fusegraph.WithScaling(c.scaling), resident)
		if !slices.Equal(choices(onCPU), choices(r)) {
			t.Errorf("the CPU chooses otherwise:\n%v%v", onCPU, r)
		}
	}
}

func TestFP8KeepsBF16AndSaysWhy(t *testing.T) {
	m, resident := large(wide, true)
	small, odd := newTransformer(tensor.Float32, hopper, false), newTransformer(tensor.Float32, tiny, false)
	for why, c := range map[string]struct {
		r    *fusegraph.Report
		kept int
	}{
		"FP8 is no faster on this card": {explain(t, m.ExprGraph, inFP8, resident, fusegraph.WithTarget("sm_80")), 15},
		"has no MXFP8 instruction":      {explain(t, m.ExprGraph, inFP8, resident, onH100, fusegraph.WithScaling(fusegraph.MXFP8)), 14},
		"it is opted out":               {explain(t, m.ExprGraph, inFP8, resident, onH100, fusegraph.WithoutFP8(m.weights[1])), 3},
		"changes nothing":               {explain(t, m.ExprGraph, inFP8, resident, onH100, fusegraph.WithoutFP8(m.loss)), 1},
		"and its casts take":            {explain(t, small.ExprGraph, inFP8, onH100), 4},
		"MXFP8 needs a multiple of 32":  {explain(t, odd.ExprGraph, forcedFP8(fusegraph.WithDevice("cpu"), fusegraph.WithScaling(fusegraph.MXFP8))...), 8},
	} {
		if got := strings.Count(c.r.String(), why); got != c.kept {
			t.Errorf("want %q %d times, got %d:\n%v", why, c.kept, got, c.r)
		}
	}
}

func TestAnOptedOutMatMulIsExactlyBF16(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		s := newScaledIdentity(1, 1+0x1p-7)
		m := runOnce(t, s.ExprGraph, forcedFP8(device, fusegraph.WithoutFP8(s.y))...)
		wantClose(t, "y", floats(t, s.y.Value())[:2], list{1, 1 + 0x1p-7}, 0)
		if n := m.Report().Count("quantize"); n != 0 {
			t.Errorf("%d tensors are quantized", n)
		}
	})
}

func TestPromotionReachesThePlan(t *testing.T) {
	s := newScaledIdentity(1)
	for _, interval := range []int{0, 32, 512} {
		if steps := explain(t, s.ExprGraph, forcedFP8(onH100, fusegraph.WithPromotion(interval))...).Plan(); !strings.Contains(steps, fmt.Sprint("promote=", interval, "\n")) {
			t.Errorf("want promotion every %d:\n%v", interval, steps)
		}
	}
}

func TestWatchesLookPastScales(t *testing.T) {
	s := newScaledIdentity(0)
	m := runOnce(t, s.ExprGraph, forcedFP8(fusegraph.WithDevice("cpu"), fusegraph.WithNaNWatch(), fusegraph.WithInfWatch(), fusegraph.WithScaling(fusegraph.DelayedScaling))...)
	check(t, G.Let(s.x, s.value(list{math.NaN(), 1}, 2, 32)))
	wantError(t, m.RunAll(), "NaN")
}

func TestBadFP8Options(t *testing.T) {
	s, other := newScaledIdentity(1), newScaledIdentity(1)
	for want, opts := range map[string][]fusegraph.Option{
		"WithScaling means nothing without WithPrecision(FP8)": {fusegraph.WithScaling(fusegraph.MXFP8)},
		"ForceFP8 means nothing":                               {fusegraph.ForceFP8(), fusegraph.WithPrecision(fusegraph.BF16)},
		"got Scaling(7)":                                       {inFP8, fusegraph.WithScaling(7)},
		"multiple of 32, or 0 for no promotion, got 48":        {inFP8, fusegraph.WithPromotion(48)},
		"got -32":                  {inFP8, fusegraph.WithPromotion(-32)},
		"belongs to another graph": {inFP8, fusegraph.WithoutFP8(other.y)},
		"node 0 is nil":            {inFP8, fusegraph.WithoutFP8(nil)},
	} {
		_, err := fusegraph.Explain(s.ExprGraph, opts...)
		wantError(t, err, want)
	}
}

// The second run adds to the gradients.
func TestFP8WithOtherOptions(t *testing.T) {
	run := func(scaling fusegraph.Scaling, split func(*perceptron) []fusegraph.Option) (seen []list) {
		p := newPerceptron(t)
		m := machine(t, p.ExprGraph, forcedFP8(append(split(p), onCPU, fusegraph.WithScaling(scaling), fusegraph.WithSeed(3),
			fusegraph.WithResident(p.weights...), fusegraph.BindDualValues(), fusegraph.WithNaNWatch())...)...)
		check(t, m.RunAll())
		check(t, m.RunAll())
		check(t, m.Download())
		for _, w := range p.weights {
			seen = append(seen, gradient(t, w))
		}
		return seen
	}
	for _, scaling := range []fusegraph.Scaling{fusegraph.CurrentScaling, fusegraph.MXFP8} {
		want := run(scaling, func(*perceptron) []fusegraph.Option { return nil })
		splits := []func(*perceptron) []fusegraph.Option{(*perceptron).splitBatch, (*perceptron).splitWeights, (*perceptron).splitBoth}
		if scaling == fusegraph.MXFP8 { // the others would cut its blocks
			splits = splits[:1]
		}
		for _, split := range splits {
			for i, got := range run(scaling, split) {
				if e := distance(got, want[i]); !(e < 0.03) {
					t.Errorf("%v on a mesh: gradient %d is off by %.2g", scaling, i, e)
				}
			}
		}
	}
}

func TestOptimizeInFP8(t *testing.T) {
	s := newScaledIdentity(1, -2, 0.3, 4)
	gated := must(G.HadamardProd(must(G.Rectify(s.y)), must(G.Mul(s.x, s.input(list{1.0 / 32}, 32, 32)))))
	o, err := fusegraph.Optimize(s.ExprGraph, forcedFP8(onCPU)...)
	check(t, err)
	defer o.Close()
	vm := G.NewTapeMachine(o.Graph)
	defer vm.Close()
	check(t, vm.RunAll())
	const third = 32.0 / 112
	const mean = (3 + third) / 4
	wantClose(t, "the gate", floats(t, o.Node(gated).Value())[:4], list{mean, 0, third * mean, 4 * mean}, 1e-6)
}
