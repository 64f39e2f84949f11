package gemm

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// convSpec describes a pass of a convolution for a test.
type convSpec struct {
	pass          plan.ConvPass
	n, h, w, c, f int
	stencil       graph.Stencil
	tail          string // a key of convTails
	dtype         graph.DType
	tf32          bool
}

func (s convSpec) String() string {
	return fmt.Sprintf("%v-%dx%dx%dx%d-by-%d-%v-%s-%v-tf32:%t", s.pass, s.n, s.h, s.w, s.c, s.f, s.stencil, s.tail, s.dtype, s.tf32)
}

func square(size, stride, padding, dilation int) graph.Stencil {
	both := func(n int) [2]int { return [2]int{n, n} }
	return graph.Stencil{Size: both(size), Stride: both(stride), Dilation: both(dilation), Before: both(padding), After: both(padding)}
}

var convTails = map[string]func(b *plantest.Builder, c *plan.Conv, d graph.DType){
	"plain": func(b *plantest.Builder, _ *plan.Conv, d graph.DType) {
		b.Store(plan.Each, b.Matrix(d), b.Accumulator())
	},
	"residual": func(b *plantest.Builder, _ *plan.Conv, d graph.DType) {
		x := b.Apply(graph.Add, b.Apply(graph.Add, b.Accumulator(), b.Load(b.RowVector(graph.F32))), b.Load(b.Matrix(d)))
		b.Store(plan.Each, b.Matrix(d), b.Apply(graph.Max, x, b.Const(0)))
	},
	"dropout": func(b *plantest.Builder, _ *plan.Conv, d graph.DType) {
		b.Store(plan.Each, b.Matrix(d), b.Dropout(b.Apply(graph.Add, b.Accumulator(), b.Load(b.ColumnVector(graph.F32)))))
	},
	"moments": func(b *plantest.Builder, _ *plan.Conv, d graph.DType) {
		x := b.Accumulator()
		b.Store(plan.Each, b.Matrix(d), x)
		b.Store(plan.ColumnMoments, plantest.Dense(graph.F32, 2, b.Cols), x)
	},
	"sums": func(b *plantest.Builder, _ *plan.Conv, d graph.DType) {
		batchNormGrad(b, d, b.Accumulator(), func(y int) int { return y })
	},
	"residual_sums": func(b *plantest.Builder, _ *plan.Conv, d graph.DType) {
		batchNormGrad(b, d, b.Apply(graph.Add, b.Accumulator(), b.Load(b.Matrix(d))), func(y int) int { return b.Apply(graph.Add, y, b.Load(b.Matrix(d))) })
	},
	"padded": func(b *plantest.Builder, c *plan.Conv, d graph.DType) {
		size := c.Positions()
		padded := func() plan.View {
			pitch := (size[1] + 2) * b.Cols
			return plantest.View(d, pitch+b.Cols, plantest.Modes(c.Images, (size[0]+2)*pitch, size[0], pitch, size[1], b.Cols), plantest.Modes(b.Cols, 1))
		}
		b.Store(plan.Each, padded(), b.Apply(graph.Add, b.Accumulator(), b.Load(padded())))
	},
	"wide": func(b *plantest.Builder, _ *plan.Conv, _ graph.DType) {
		b.Store(plan.Each, b.Matrix(graph.F32), b.Accumulator())
	},
	"channels_first": func(b *plantest.Builder, c *plan.Conv, _ graph.DType) {
		to, taps := b.Matrix(graph.F32), b.Cols/c.Channels
		to.Cols = plantest.Modes(taps, 1, c.Channels, taps).Coalesce()
		b.Store(plan.Each, to, b.Accumulator())
	},
}

// batchNormGrad takes a gradient back through an activation of joined(normalized x), and sums it for the norm's gain and bias.
func batchNormGrad(b *plantest.Builder, d graph.DType, grad int, joined func(int) int) {
	vector := func() int { return b.Load(b.RowVector(graph.F32)) }
	centred, scale := b.Apply(graph.Sub, b.Load(b.Matrix(d)), vector()), b.Apply(graph.Rsqrt, b.Apply(graph.Add, b.Apply(graph.Abs, vector()), b.Const(1)))
	y := joined(b.Apply(graph.Add, b.Apply(graph.Mul, centred, b.Apply(graph.Mul, scale, vector())), vector()))
	grad = b.Apply(graph.Mul, grad, b.Apply(graph.Max, y, b.Const(0)))
	b.Store(plan.Each, b.Matrix(d), grad)
	b.Store(plan.ColumnSum, b.RowVector(graph.F32), grad)
	b.Store(plan.ColumnSum, b.RowVector(graph.F32), b.Apply(graph.Mul, grad, b.Apply(graph.Mul, centred, scale)))
}

func (s convSpec) conv() *plan.Conv {
	d := cmp.Or(s.dtype, graph.BF16)
	c := plantest.Conv(plan.Conv{Pass: s.pass, Images: s.n, Height: s.h, Width: s.w, Channels: s.c, Filters: s.f, Stencil: s.stencil}, d)
	b := plantest.Loop(c.GEMM.M, c.GEMM.N, graph.F32)
	convTails[s.tail](b, c, d)
	c.GEMM.Epilogue, c.GEMM.TF32 = b.Loop, s.tf32
	c.Backwards = s.h%2 == 1
	if s.pass != plan.FilterGrad && s.n%2 == 1 { // weights, which are loaded early
		c.GEMM.B.Buffer.Class = plan.Input
	}
	return c
}

var lopsided = graph.Stencil{Size: [2]int{2, 3}, Stride: [2]int{3, 2}, Dilation: [2]int{2, 3}, Before: [2]int{1, 4}, After: [2]int{2, 0}}

// awkwardConvs between them take every path of each pass.
var awkwardConvs = []convSpec{
	{pass: plan.Forward, n: 5, h: 13, w: 15, c: 72, f: 136, stencil: square(3, 1, 1, 1), tail: "moments"},
	{pass: plan.ImageGrad, n: 4, h: 15, w: 18, c: 136, f: 72, stencil: square(3, 2, 1, 1), tail: "sums"},
	{pass: plan.FilterGrad, n: 6, h: 15, w: 14, c: 40, f: 136, stencil: square(3, 2, 1, 1), tail: "channels_first"},
	{pass: plan.Forward, n: 3, h: 37, w: 30, c: 3, f: 64, stencil: square(7, 2, 3, 1), tail: "residual", dtype: graph.F16},
	{pass: plan.ImageGrad, n: 3, h: 11, w: 12, c: 72, f: 40, stencil: square(3, 1, 2, 2), tail: "residual", dtype: graph.F32, tf32: true},
	{pass: plan.FilterGrad, n: 9, h: 20, w: 21, c: 64, f: 96, stencil: square(3, 1, 1, 1), tail: "wide", dtype: graph.F32},
	{pass: plan.Forward, n: 6, h: 17, w: 19, c: 37, f: 50, stencil: lopsided, tail: "dropout"},
	{pass: plan.Forward, n: 3, h: 20, w: 17, c: 5, f: 24, stencil: lopsided, tail: "padded"},
	{pass: plan.Forward, n: 7, h: 14, w: 14, c: 64, f: 264, stencil: square(1, 1, 0, 1), tail: "moments"},
	{pass: plan.Forward, n: 2, h: 10, w: 10, c: 192, f: 128, stencil: square(5, 1, 2, 1), tail: "moments"},
	{pass: plan.Forward, n: 4, h: 32, w: 48, c: 3, f: 72, stencil: square(16, 16, 0, 1), tail: "wide"},
	{pass: plan.Forward, n: 5, h: 15, w: 15, c: 40, f: 56, stencil: square(3, 2, 1, 1), tail: "residual", dtype: graph.F32, tf32: true},
	{pass: plan.Forward, n: 5, h: 15, w: 15, c: 40, f: 136, stencil: square(3, 1, 1, 1), tail: "residual", dtype: graph.F32},
	{pass: plan.ImageGrad, n: 5, h: 14, w: 14, c: 128, f: 136, stencil: square(1, 2, 0, 1), tail: "residual"},
	{pass: plan.ImageGrad, n: 9, h: 15, w: 14, c: 64, f: 72, stencil: square(1, 2, 0, 1), tail: "sums"},
	{pass: plan.ImageGrad, n: 5, h: 12, w: 13, c: 192, f: 128, stencil: square(3, 1, 1, 1), tail: "residual_sums"},
	{pass: plan.ImageGrad, n: 2, h: 17, w: 19, c: 67, f: 21, stencil: lopsided, tail: "dropout"},
	{pass: plan.ImageGrad, n: 6, h: 16, w: 15, c: 72, f: 64, stencil: square(3, 2, 1, 1), tail: "residual", dtype: graph.F32},
	{pass: plan.FilterGrad, n: 3, h: 37, w: 30, c: 3, f: 64, stencil: square(7, 2, 3, 1), tail: "channels_first"},
	{pass: plan.FilterGrad, n: 5, h: 17, w: 19, c: 37, f: 21, stencil: lopsided, tail: "wide"},
	{pass: plan.FilterGrad, n: 30, h: 14, w: 14, c: 64, f: 48, stencil: square(1, 1, 0, 1), tail: "wide"},
	{pass: plan.FilterGrad, n: 4, h: 15, w: 14, c: 40, f: 72, stencil: square(3, 1, 1, 1), tail: "wide", dtype: graph.F32, tf32: true},
}

func randomConv(seed uint64) convSpec {
	r := rand.New(rand.NewPCG(seed, 0))
	channels := func() int { return []int{1 + r.IntN(20), 8 + 8*r.IntN(20), 1 + r.IntN(150)}[r.IntN(3)] }
	s := convSpec{pass: plan.ConvPass(seed % 3), n: 1 + r.IntN(6), c: channels(), f: channels(), tail: []string{"plain", "residual", "wide"}[r.IntN(3)]}
	for i, size := range []*int{&s.h, &s.w} {
		st := &s.stencil
		st.Size[i], st.Stride[i], st.Dilation[i], st.Before[i], st.After[i] = 1+r.IntN(4), 1+r.IntN(3), 1+r.IntN(2), r.IntN(4), r.IntN(4)
		*size = max(1, (st.Size[i]-1)*st.Dilation[i]+1-st.Before[i]-st.After[i]) + r.IntN(16)
	}
	return s
}

// convTrial is a pass and some ways to run it.
type convTrial struct {
	convSpec
	work     *plan.Conv
	variants []string
	recipes  []kernel.Recipe
}

var variantTraits = regexp.MustCompile(`\d+x\d+-[a-z]+|cluster\dx\d|streamk|slices\d$|slices|ranges|parts`)

// convTrials gives each pass up to n ways, with the traits least used so far. Its card is small, so that blocks go through several tiles.
func convTrials(t testing.TB, specs []convSpec, gpu arch.Arch, n int) (trials []convTrial, all []kernel.Recipe) {
	t.Helper()
	gpu.SMs = 10
	uses := map[string]int{}
	for _, s := range specs {
		tr := convTrial{convSpec: s, work: s.conv()}
		left, err := ConvCandidates(tr.work, gpu)
		if err != nil {
			t.Fatalf("%v: %v", s, err)
		}
		used := func(c kernel.Candidate) (total float64) {
			traits := variantTraits.FindAllString(c.Variant, -1)
			for _, trait := range traits {
				total += float64(uses[trait]) / float64(len(traits))
			}
			return total
		}
		for len(tr.recipes) < n && len(left) > 0 {
			c := slices.MinFunc(left, func(a, b kernel.Candidate) int { return cmp.Compare(used(a), used(b)) })
			for _, trait := range variantTraits.FindAllString(c.Variant, -1) {
				uses[trait]++
			}
			recipe, err := c.Recipe("test")
			if err != nil {
				t.Fatalf("%v as %s: %v", s, c.Variant, err)
			}
			tr.variants, tr.recipes = append(tr.variants, c.Variant), append(tr.recipes, recipe)
			left = slices.DeleteFunc(left, func(other kernel.Candidate) bool { return other.Variant == c.Variant })
		}
		trials, all = append(trials, tr), append(all, tr.recipes...)
	}
	return trials, all
}

func TestConvsCompile(t *testing.T) {
	_, recipes := convTrials(t, awkwardConvs[:4], kerneltest.H100, 1)
	kerneltest.Compile(t, kerneltest.H100, recipes...)
}

func TestEveryConvHasCandidates(t *testing.T) {
	for seed := range uint64(90) {
		convTrials(t, []convSpec{randomConv(seed)}, kerneltest.H100, 1)
	}
}

func TestConvRefusals(t *testing.T) {
	for want, s := range map[string]convSpec{
		"TMA takes at most 8": {pass: plan.Forward, n: 1, h: 30, w: 30, c: 64, f: 64, stencil: square(3, 9, 1, 1), tail: "plain"},
		"128 pixels":          {pass: plan.FilterGrad, n: 1, h: 400, w: 400, c: 64, f: 64, stencil: square(3, 1, 0, 150), tail: "plain"},
		"16 phases":           {pass: plan.ImageGrad, n: 1, h: 30, w: 30, c: 64, f: 64, stencil: square(5, 5, 0, 1), tail: "plain"},
		"do not meet":         {pass: plan.ImageGrad, n: 1, h: 30, w: 30, c: 64, f: 64, stencil: square(3, 3, 0, 1), tail: "sums"},
		"16 bits":             {pass: plan.Forward, n: 1, h: 30, w: 30, c: 64, f: 64, stencil: square(3, 1, 0, 1), tail: "sums", dtype: graph.F32, tf32: true},
		"must be f32":         {pass: plan.Forward, n: 1, h: 30, w: 30, c: 64, f: 64, stencil: square(3, 1, 0, 1), tail: "plain", dtype: graph.F64},
	} {
		if _, err := ConvCandidates(s.conv(), kerneltest.H100); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %q", s, err, want)
		}
	}
}

func TestAwkwardConvs(t *testing.T) { checkConvs(t, awkwardConvs, 2) }

func TestRandomConvs(t *testing.T) {
	var specs []convSpec
	for seed := range uint64(15) {
		specs = append(specs, randomConv(seed))
	}
	checkConvs(t, specs, 1)
}

// checkConvs compares every result of up to n ways for each pass.
func checkConvs(t *testing.T, specs []convSpec, n int) {
	t.Helper()
	rig := kerneltest.OpenHopper(t)
	trials, recipes := convTrials(t, specs, rig.GPU, n)
	rig.Precompile(recipes...)
	for _, tr := range trials {
		g, in := &tr.work.GEMM, plantest.Memory{}
		reads, writes := tr.work.Buffers()
		for i, b := range reads {
			scale, round := 1.0, func(x float64) float64 { return x }
			if b == g.A.Buffer {
				scale = 1 / math.Sqrt(float64(g.K))
			}
			if tr.tf32 {
				round = toTF32
			}
			in[b] = rig.Fill(b, func(j int) float64 { return round(scale * kerneltest.Normal(uint64(i), j)) }).Bytes
		}
		want, err := plantest.Eval(tr.work, in, rig.State, plantest.All)
		if err != nil {
			t.Fatal(err)
		}
		for i, recipe := range tr.recipes {
			t.Log(tr.convSpec, tr.variants[i])
			rig.Poison(writes...)
			rig.Run(recipe)
			for b, elements := range want {
				got := rig.Read(b).Bytes
				if e := want.BufferError(b, got); e > (trial{problem: &problem{GEMM: g}}).tolerance(b) {
					t.Errorf("%v as %s: a %v result is off by %.3g", tr.convSpec, tr.variants[i], b.DType, e)
				}
				if spilledOver(b, bytes.Repeat([]byte{0xff}, b.Bytes()), got, elements) {
					t.Errorf("%v as %s: wrote to the padding of a %v result", tr.convSpec, tr.variants[i], b.DType)
				}
			}
		}
		for _, b := range slices.Concat(reads, writes) {
			rig.Free(b)
		}
	}
}
