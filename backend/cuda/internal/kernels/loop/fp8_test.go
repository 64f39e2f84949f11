package loop

import (
	"math"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/looptest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

const e4m3, e5m2, e8m0 = graph.E4M3, graph.E5M2, graph.E8M0

// outputs is a set of the things that a cast stores.
type outputs uint8

const (
	rowwise outputs = 1 << iota
	colwise
	maximum
	finiteMaximum
)

func scalar() plan.View { return plantest.View(f32, 1, nil, nil) }

func quantize(rows, cols int, from, to graph.DType, what outputs) *plan.Loop {
	b := plantest.Loop(rows, cols, from)
	return withCast(&b.Loop, b.Load(b.Matrix(from)), to, what)
}

// withCast adds the cast of x to a loop, by a scale that it loads.
func withCast(l *plan.Loop, x int, to graph.DType, what outputs) *plan.Loop {
	b := plantest.Builder{Loop: *l}
	scaled := b.Apply(graph.Mul, x, b.Apply(graph.Mul, b.Load(scalar()), b.Const(1024)))
	if what&rowwise != 0 {
		b.Store(plan.Each, b.Matrix(to), scaled)
	}
	if what&colwise != 0 {
		b.Store(plan.Each, b.Strided(to, 1, b.Rows), scaled)
	}
	if what&maximum != 0 {
		b.Store(plan.AbsMax, scalar(), x)
	}
	if what&finiteMaximum != 0 {
		b.Store(plan.AbsMax, scalar(), b.Apply(graph.FiniteAbs, x))
	}
	return &b.Loop
}

// fused adds a cast of what a loop first stores at every point.
func fused(l *plan.Loop, what outputs) *plan.Loop {
	for _, s := range l.Stores {
		if s.Kind == plan.Each {
			return withCast(l, s.Value, e4m3, what)
		}
	}
	return l
}

// blocks is MXFP8 on a grid with one row for each block.
func blocks(x, codes, scales plan.View) *plan.Loop {
	b := plantest.Loop(x.Rows.Len(), plan.Block, f32)
	value := b.Load(x)
	scale := b.Apply(graph.CeilE8M0, b.Apply(graph.Div, b.Reduce(plan.RowMax, b.Apply(graph.FiniteAbs, value)), b.Const(mem.MaxE4M3)))
	b.Store(plan.PerRow, scales, scale)
	return b.Store(plan.Each, codes, b.Apply(graph.Mul, value, b.Apply(graph.Div, b.Const(1), scale)))
}

func blocksAlongRows(rows, cols int, from graph.DType) *plan.Loop {
	b := plantest.Loop(rows*cols/plan.Block, plan.Block, f32)
	return blocks(b.Matrix(from), b.Matrix(e4m3), b.ColumnVector(e8m0))
}

func blocksDownColumns(rows, cols int, from graph.DType, transposed bool) *plan.Loop {
	modes, n := plantest.Modes, rows/plan.Block
	inPlace := func(d graph.DType) plan.View {
		return plantest.View(d, 0, modes(n, plan.Block*cols, cols, 1), modes(plan.Block, cols))
	}
	if !transposed {
		return blocks(inPlace(from), inPlace(e4m3), plantest.View(e8m0, 0, modes(n*cols, 1), nil))
	}
	return blocks(inPlace(from), plantest.View(e4m3, 0, modes(n, plan.Block, cols, rows), modes(plan.Block, 1)), plantest.View(e8m0, 0, modes(n, 1, cols, n), nil))
}

func dequantize(rows, cols int, from graph.DType) *plan.Loop {
	b := plantest.Loop(rows*cols/plan.Block, plan.Block, f32)
	return b.Store(plan.Each, b.Matrix(bf16), b.Apply(graph.Mul, b.Load(b.Matrix(from)), b.Load(b.ColumnVector(e8m0))))
}

// casts has loops in which IEEE 754 fixes every stored bit.
func casts() loops {
	return loops{
		"rowwise": quantize(30, 1001, bf16, e4m3, rowwise), "maximum": quantize(110, 412, bf16, e4m3, maximum),
		"finite maximum": quantize(110, 412, bf16, e4m3, maximum|finiteMaximum),
		"odd maximum":    quantize(7, 11, f32, e5m2, rowwise|maximum),
		"colwise":        quantize(264, 200, bf16, e5m2, colwise), "odd colwise": quantize(131, 77, bf16, e4m3, colwise|maximum),
		"both": quantize(264, 136, bf16, e4m3, rowwise|colwise|maximum), "both from f32": quantize(72, 36, f32, e4m3, rowwise|colwise),
		"staged": quantize(280, 288, bf16, e4m3, rowwise|colwise|maximum), "staged and unaligned": quantize(280, 328, bf16, e5m2, rowwise|colwise|maximum),
		"staged from f32":    quantize(264, 160, f32, e4m3, colwise),
		"transposed codes":   transpose(288, 264, e4m3),
		"blocks along rows":  blocksAlongRows(256, 256, bf16),
		"blocks down":        blocksDownColumns(160, 200, bf16, false),
		"transposed blocks":  blocksDownColumns(96, 136, f32, true),
		"odd blocks down":    blocksDownColumns(64, 7, f16, true),
		"blocks dequantized": dequantize(50, 96, e5m2),
	}
}

func fusedCasts() loops {
	return loops{
		"norm": fused(layerNorm(50, 2048, bf16), rowwise|maximum), "softmax": fused(softmax(90, 1000, bf16), maximum),
		"bias gradient": fused(residualGrad(2500, 40, bf16), rowwise|maximum), "norm gradient": fused(rmsNormGrad(70, 768, bf16), maximum),
		"dropout": fused(residual(136, 264, bf16), rowwise|colwise|maximum),
	}
}

// onOneSM plans for a card so small that these loops get the layouts of large ones.
func onOneSM(steps loops) looptest.Cases[*plan.Loop] {
	c := cases(steps)
	c.Recipe = func(l *plan.Loop, gpu arch.Arch) (kernel.Recipe, error) {
		gpu.SMs = 1
		return recipeOf(l, gpu)
	}
	return c
}

func TestCastsCompile(t *testing.T) {
	all := casts()
	kerneltest.Compile(t, kerneltest.A100, cases(loops{"cast": all["odd maximum"], "widen": all["transposed codes"]}).Recipes(t, kerneltest.A100)...)
	kerneltest.Compile(t, kerneltest.H100, onOneSM(fusedCasts()).Recipes(t, kerneltest.H100)...)
}

func TestCastsMoveWholeVectors(t *testing.T) {
	recipes := cases(loops{
		"rowwise": quantize(4096, 4096, bf16, e4m3, rowwise|maximum), "both": quantize(4096, 4096, bf16, e4m3, rowwise|colwise),
		"blocks down": blocksDownColumns(4096, 4096, bf16, false),
	}).Recipes(t, kerneltest.H100)
	for _, binary := range kerneltest.Compile(t, kerneltest.H100, recipes...) {
		if sass := kerneltest.SASS(t, binary); !strings.Contains(sass, "LDG.E.128") || strings.Contains(sass, "G.E.U8") || strings.Contains(sass, "G.E.U16") {
			t.Errorf("want 16-byte loads, and no access to single elements:\n%s", sass)
		}
	}
}

func TestFusedCasts(t *testing.T) { onOneSM(fusedCasts()).Check(t) }

// sameBytes requires every stored element to be the reference's, rounded. Any NaN stands for another, except in 8 bits.
func sameBytes(t *testing.T, rig *kerneltest.Rig, l *plan.Loop, recipe kernel.Recipe, in plantest.Memory) {
	t.Helper()
	result, err := plantest.Eval(l, in, rig.State, plantest.All)
	if err != nil {
		t.Fatal(err)
	}
	reads, _ := l.Buffers()
	for _, b := range reads {
		rig.Upload(b, in[b])
	}
	rig.Run(recipe)
	for b, elements := range result {
		got, want, size := rig.Read(b), graph.NewTensor(graph.Type{DType: b.DType}, nil), b.DType.Size()
		for _, e := range elements {
			want.Set(0, e.Value)
			if have := got.Bytes[e.Index*size:][:size]; string(have) != string(want.Bytes) && (size == 1 || !math.IsNaN(e.Value) || !math.IsNaN(got.At(e.Index))) {
				t.Errorf("element %d in %v is %x, want %x for %v", e.Index, b.DType, have, want.Bytes, e.Value)
				break
			}
		}
	}
}

// uneven gives a loop random inputs, of which the first differs in scale from one block to the next.
func uneven(l *plan.Loop) plantest.Memory {
	in := plantest.Random(l, 1)
	for i, x := 0, in.Tensor(l.Instrs[0].View.Buffer); i < x.Len(); i++ {
		x.Set(i, x.At(i)*math.Exp2(2*kerneltest.Normal(1, i)))
	}
	return in
}

func TestCastsGiveTheHostsBytes(t *testing.T) {
	rig := kerneltest.Open(t)
	rig.Precompile(onOneSM(casts()).Recipes(t, rig.GPU)...)
	for name, l := range casts() {
		t.Run(name, func(t *testing.T) {
			rig := kerneltest.Open(t)
			recipe, in := onOneSM(loops{"": l}).Recipes(t, rig.GPU)[0], uneven(l)
			x := in.Tensor(l.Instrs[0].View.Buffer)
			sameBytes(t, rig, l, recipe, in)
			for i := range x.Len() / 2 { // whole blocks of zeros, and of numbers near the least scale
				x.Set(i, x.At(i)*float64(i/(x.Len()/4))*0x1p-118)
			}
			x.Set(x.Len()-5, math.Inf(-1))
			sameBytes(t, rig, l, recipe, in)
			x.Set(x.Len()*3/4, math.NaN())
			sameBytes(t, rig, l, recipe, in)
		})
	}
}

// Every bf16 is narrowed with the floats on either side of it, which covers each tie, and every code is widened.
func TestConversionsOfEveryCode(t *testing.T) {
	rig := kerneltest.Open(t)
	b := plantest.Loop(1, 3<<16+3, f32) // the last three are converted one by one
	in, floats := plantest.Memory{}, b.Matrix(f32)
	for i, bits := 0, mem.As[uint32](in.Tensor(floats.Buffer).Bytes); i < len(bits); i++ {
		bits[i] = uint32(i/3*0x3fc1<<16 + i%3 - 1)
	}
	for _, d := range []graph.DType{e4m3, e5m2, e8m0} {
		codes := b.Matrix(d)
		for i := range in.Tensor(codes.Buffer).Bytes {
			in[codes.Buffer][i] = byte(i + i>>8)
		}
		b.Store(plan.Each, b.Matrix(d), b.Load(floats))
		b.Store(plan.Each, b.Matrix(f32), b.Load(codes))
		b.Store(plan.Each, b.Matrix(f32), b.Apply(d.Rounding(), b.Load(floats)))
	}
	recipe := cases(loops{"": &b.Loop}).Recipes(t, rig.GPU)[0]
	sameBytes(t, rig, &b.Loop, recipe, in)

	older := &recipe.Launches[0] // without the conversion instructions
	older.Source, older.Dependent = "#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ 800\n"+older.Source, false
	_, writes := b.Buffers()
	rig.Poison(writes...)
	sameBytes(t, rig, &b.Loop, recipe, in)
}
