package gemm

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// spec describes a GEMM for a test.
type spec struct {
	batch, m, n, k         int // a batch of 0 counts as 1
	transposeA, transposeB bool
	f16, sharedB           bool
	tf32                   bool
	tail                   string // a key of tails
	fp8                    string // the formats of A and B by their exponent bits, such as "54"; B then runs along K
	promote                int
	blocks                 bool   // MXFP8
	sum                    string // "A" or "B", if that operand is also summed along K
	lines                  bool   // FP8 with a descale for each row and each column
}

func (s spec) String() string {
	text := fmt.Sprintf("%s-%dx%dx%dx%d", s.tail, max(s.batch, 1), s.m, s.n, s.k)
	for i, set := range []bool{s.transposeA, s.transposeB, s.f16, s.sharedB, s.tf32} {
		if set {
			text += [...]string{"-transposeA", "-transposeB", "-f16", "-sharedB", "-tf32"}[i]
		}
	}
	if s.fp8 != "" {
		text += fmt.Sprintf("-e%s-promote%d", s.fp8, s.promote)
	}
	if s.blocks {
		text += "-blocks"
	}
	if s.lines {
		text += "-lines"
	}
	if s.sum != "" {
		text += "-sum" + s.sum
	}
	return text
}

// builder writes a GEMM's epilogue. The GEMM has only its operands so far.
type builder struct {
	*plantest.Builder
	gemm  *plan.GEMM
	dtype graph.DType
	lines bool
}

func (s spec) gemm() *plan.GEMM {
	p := &plan.GEMM{Batch: max(s.batch, 1), M: s.m, N: s.n, K: s.k, TF32: s.tf32}
	b := builder{plantest.Loop(p.Batch*s.m, s.n, graph.F32), p, graph.BF16, s.lines}
	if s.f16 {
		b.dtype = graph.F16
	}
	if s.tf32 {
		b.dtype = graph.F32
	}
	p.A, p.B = b.matrix(b.dtype, s.m, s.k, s.transposeA), b.matrix(b.dtype, s.k, s.n, s.transposeB)
	if s.fp8 != "" {
		formats := map[byte]graph.DType{'4': graph.E4M3, '5': graph.E5M2}
		p.A, p.B, p.Promote = b.matrix(formats[s.fp8[0]], s.m, s.k, false), b.matrix(formats[s.fp8[1]], s.k, s.n, true), s.promote
	}
	if s.blocks {
		down, across := b.matrix(graph.E8M0, s.m, s.k/plan.Block, s.transposeA), b.matrix(graph.E8M0, s.k/plan.Block, s.n, !s.transposeB)
		p.A.Scales, p.B.Scales = &down, &across
	}
	if s.m%2 == 0 { // about half are weights, which are loaded early
		p.B.Buffer.Class = plan.Input
	}
	if s.sharedB {
		p.B.Batch = plantest.Modes(p.Batch, 0)
	}
	tails[s.tail](b)
	p.Epilogue = b.Loop
	if s.sum != "" {
		p.Sum = &plan.OperandSum{OfA: s.sum == "A", Offset: 3}
		p.Sum.Buffer = plantest.Buffer(p.Epilogue.Stores[0].View.Buffer.DType, p.SumLen()+5)
	}
	return p
}

// matrix is padded for TMA.
func (b builder) matrix(dtype graph.DType, rows, cols int, transposed bool) plan.Matrix {
	return plantest.Storage{ColumnMajor: transposed, AlignBytes: arch.TMAAlign}.Matrix(dtype, b.gemm.Batch, rows, cols)
}

func (b builder) full(dtype graph.DType) plan.View {
	return plantest.Stacked(b.matrix(dtype, b.gemm.M, b.Cols, false))
}

func (b builder) first() int                  { return b.descaled(b.Accumulator()) }
func (b builder) add(x, y int) int            { return b.Apply(graph.Add, x, y) }
func (b builder) mul(x, y int) int            { return b.Apply(graph.Mul, x, y) }
func (b builder) bias(d graph.DType) int      { return b.Load(b.RowVector(d)) }
func (b builder) result(value int)            { b.Store(plan.Each, b.full(b.dtype), value) }
func (b builder) scaled(x int, c float64) int { return b.mul(x, b.Const(c)) }
func (b builder) dropout(x int) int           { return b.DropoutAt(len(b.Instrs), x) }

// another is a matrix like m in buffers of its own.
func another(m *plan.Matrix) *plan.Matrix {
	if m == nil {
		return nil
	}
	other := *m
	other.Buffer, other.Scales = plantest.Buffer(m.Buffer.DType, m.Buffer.Len), another(m.Scales)
	other.Buffer.Class = m.Buffer.Class
	return &other
}

func (b builder) second() int {
	b.gemm.B2 = another(&b.gemm.B)
	return b.descaled(b.Accumulator2())
}

// scale is a number a little above 1 that takes a load and a division to find.
func (b builder) scale() int {
	x := b.Apply(graph.Abs, b.Load(b.Strided(graph.F32, 0, 0)))
	return b.Apply(graph.Div, b.add(x, b.Const(5)), b.add(x, b.Const(4)))
}

// descaled gives a GEMM's accumulators, with a scale if its operands are FP8.
func (b builder) descaled(x int) int {
	if !b.gemm.A.Buffer.DType.IsFP8() {
		return x
	}
	if b.lines {
		return b.mul(b.mul(x, b.Load(b.Strided(graph.F32, 1, 0))), b.bias(graph.F32))
	}
	return b.mul(x, b.scale())
}

func (b builder) amax(value int) {
	amax := plan.View{Buffer: plantest.Buffer(graph.F32, 2), Offset: 1}
	b.Store(plan.AbsMax, amax, value)
}

func (b builder) quantize(value int, d graph.DType) {
	b.Store(plan.Each, b.full(d), b.mul(value, b.scale()))
}

func (b builder) geglu() int {
	gate, _ := b.gelu(b.first(), false)
	return b.mul(gate, b.second())
}

// gelu returns the tanh form of GELU, and its derivative if asked.
func (b builder) gelu(x int, withSlope bool) (y, slope int) {
	root, square, half := math.Sqrt(2/math.Pi), b.mul(x, x), b.Const(0.5)
	t := b.Apply(graph.Tanh, b.mul(x, b.add(b.scaled(square, root*0.044715), b.Const(root))))
	gate := b.add(b.mul(t, half), half)
	if withSlope {
		inner := b.add(b.scaled(square, 1.5*root*0.044715), b.Const(root/2))
		slope = b.add(gate, b.mul(b.mul(x, inner), b.Apply(graph.Sub, b.Const(1), b.mul(t, t))))
	}
	return b.mul(x, gate), slope
}

// norm stores a layer norm or an RMS norm of x, and if saving also what its gradient needs.
func (b builder) norm(x int, centres, saving bool) {
	centred := x
	if centres {
		centred = b.Apply(graph.Sub, x, b.Mean(x))
	}
	factor := b.Apply(graph.Rsqrt, b.add(b.Mean(b.mul(centred, centred)), b.Const(1e-5)))
	b.result(b.add(b.mul(b.mul(centred, factor), b.bias(b.dtype)), b.bias(b.dtype)))
	if saving {
		b.result(x)
		b.Store(plan.PerRow, b.ColumnVector(graph.F32), factor)
	}
}

// rope rotates columns that are swap apart. Its tables have the given type, or
// else the GEMM's, and serve two sequences.
func rope(swap int, dtype graph.DType) func(builder) {
	return func(b builder) {
		head, rows := 2*swap, b.gemm.M/2
		if swap == 1 {
			head = 64
		}
		table := func() int {
			v := plantest.Dense(cmp.Or(dtype, b.dtype), rows, head)
			v.Rows, v.Cols = append(plantest.Modes(b.Rows/rows, 0), v.Rows...), append(plantest.Modes(b.Cols/head, 0), v.Cols...)
			return b.Load(v)
		}
		b.result(b.add(b.mul(b.first(), table()), b.mul(b.descaled(b.Add(plan.Instr{Kind: plan.Accumulator, Swap: swap})), table())))
	}
}

// tails are epilogues: first those of a transformer, then ones that reach the other routes.
var tails = map[string]func(b builder){
	"plain":        func(b builder) { b.result(b.first()) },
	"wide":         func(b builder) { b.Store(plan.Each, b.full(graph.F32), b.first()) },
	"accumulators": func(b builder) { b.Store(plan.Each, b.full(graph.F32), b.Accumulator()) },
	"residual": func(b builder) {
		b.result(b.add(b.add(b.first(), b.bias(b.dtype)), b.Load(b.full(b.dtype))))
	},
	"dropout": func(b builder) {
		b.result(b.add(b.dropout(b.add(b.first(), b.bias(graph.F32))), b.Load(b.full(b.dtype))))
	},
	"dropout_twice": func(b builder) {
		y := b.add(b.dropout(b.add(b.first(), b.bias(b.dtype))), b.Load(b.full(b.dtype)))
		b.result(y)
		b.result(b.dropout(y))
	},
	"transposed_dropout": func(b builder) {
		b.result(b.dropout(b.first()))
		mask := &b.Instrs[b.Draws()[0]].View
		*mask = plan.Dense(nil, b.Cols, b.Rows).Transpose()
	},
	"bias": func(b builder) { b.result(b.add(b.first(), b.bias(b.dtype))) },
	"gelu_saving": func(b builder) {
		x := b.first()
		y, _ := b.gelu(b.add(x, b.bias(b.dtype)), false)
		b.result(x)
		b.result(y)
	},
	"gelu_gradient": func(b builder) {
		_, slope := b.gelu(b.add(b.Load(b.full(b.dtype)), b.bias(b.dtype)), true)
		b.result(b.mul(b.first(), slope))
	},
	"layer_norm": func(b builder) {
		b.norm(b.add(b.add(b.first(), b.bias(b.dtype)), b.Load(b.full(b.dtype))), true, false)
	},
	// The mean is so large that a variance from plain sums of squares would be wrong.
	"layer_norm_saving": func(b builder) {
		b.norm(b.add(b.dropout(b.add(b.first(), b.Load(b.full(b.dtype)))), b.Const(300)), true, true)
	},
	"rms_norm_saving": func(b builder) { b.norm(b.add(b.first(), b.Load(b.full(b.dtype))), false, true) },
	"geglu":           func(b builder) { b.result(b.geglu()) },
	"geglu_quantized": func(b builder) { b.quantize(b.geglu(), graph.E4M3) },
	"geglu_amax": func(b builder) {
		y := b.geglu()
		b.result(y)
		b.amax(y)
	},
	"amax": func(b builder) {
		x := b.first()
		b.result(x)
		b.quantize(x, graph.E5M2)
		b.amax(x)
	},
	// The second magnitude is larger in a tile's overhang, where the accumulators are zero.
	"amax_twice": func(b builder) {
		x := b.first()
		b.quantize(x, graph.E4M3)
		b.amax(x)
		b.amax(b.Apply(graph.Select, x, b.Const(2), b.Const(3)))
	},
	// The quotient is infinite in about half the columns.
	"amax_finite": func(b builder) {
		x := b.first()
		b.result(x)
		b.amax(b.Apply(graph.FiniteAbs, b.Apply(graph.Div, x, b.Apply(graph.Gt, b.bias(b.dtype), b.Const(0)))))
	},
	// The second magnitude is larger in a tile's overhang, and the third is infinite in about half the columns.
	"row_amaxes": func(b builder) {
		x := b.first()
		b.result(x)
		b.rowAmax(x)
		b.amax(b.mul(x, b.Const(3)))
		b.rowAmax(b.Apply(graph.Select, x, b.Const(2), b.Const(3)))
		b.rowAmax(b.Apply(graph.Div, x, b.Apply(graph.Gt, b.bias(b.dtype), b.Const(0))))
	},
	"geglu_row_amax": func(b builder) {
		y := b.geglu()
		b.result(y)
		b.rowAmax(y)
	},
	"geglu_saving": func(b builder) {
		g, u := b.first(), b.second()
		gate, _ := b.gelu(g, false)
		b.result(b.mul(gate, u))
		b.result(g)
		b.result(u)
	},
	"gate_gradient": func(b builder) {
		d, u := b.first(), b.Load(b.full(b.dtype))
		gate, slope := b.gelu(b.Load(b.full(b.dtype)), true)
		b.result(b.mul(b.mul(d, u), slope))
		b.result(b.mul(d, gate))
	},
	"swiglu": func(b builder) {
		g := b.add(b.first(), b.bias(b.dtype))
		b.result(b.mul(b.mul(g, b.Apply(graph.Sigmoid, g)), b.add(b.second(), b.bias(graph.F32))))
	},
	"rope":             rope(64, 0),
	"rope_wide":        rope(64, graph.F32),
	"rope_short":       rope(16, 0),
	"rope_shuffled":    rope(4, graph.F32),
	"rope_interleaved": rope(1, 0),
	"in_place": func(b builder) {
		v := b.full(b.dtype)
		b.Store(plan.Each, v, b.add(b.first(), b.Load(v)))
	},
	"shared_rows": func(b builder) {
		table := b.matrix(b.dtype, b.gemm.M, b.Cols, false)
		table.Batch = plantest.Modes(b.gemm.Batch, 0)
		b.result(b.add(b.first(), b.Load(plantest.Stacked(table))))
	},
	"scattered": func(b builder) {
		x := b.mul(b.mul(b.first(), b.Load(b.Strided(graph.F32, 0, 0))), b.Load(b.Strided(b.dtype, 1, 0)))
		x = b.add(x, b.Load(b.full(graph.F32)))
		b.Store(plan.Each, plantest.Stacked(b.matrix(b.dtype, b.gemm.M, b.Cols, true)), x)
		b.Store(plan.Each, b.full(graph.Bool), b.Apply(graph.Gt, b.bias(b.dtype), b.Const(0)))
	},
}

// workloads are the GEMMs of the benchmark cases: the dual GEMMs, then the
// forward and backward GEMMs of a large and of a small transformer layer.
var workloads = []spec{
	{m: 8192, k: 4096, n: 14336, tail: "geglu"},
	{m: 4096, k: 2304, n: 9216, tail: "geglu"},
	{m: 16384, k: 768, n: 1152, tail: "geglu"},
	{m: 16, k: 4096, n: 14336, tail: "geglu"},

	{m: 8192, k: 2048, n: 3072, tail: "plain"},
	{m: 8192, k: 2048, n: 2048, tail: "residual"},
	{m: 8192, k: 2048, n: 2048, tail: "dropout"},
	{m: 8192, k: 2048, n: 8192, tail: "geglu"},
	{m: 8192, k: 2048, n: 8192, tail: "geglu_saving"},
	{m: 8192, k: 8192, n: 2048, tail: "dropout"},
	{m: 8192, k: 2048, n: 8192, tail: "gate_gradient", transposeB: true},
	{m: 8192, k: 8192, n: 2048, tail: "plain", transposeB: true},
	{m: 2048, k: 8192, n: 8192, tail: "plain", transposeA: true},
	{m: 2048, k: 8192, n: 3072, tail: "wide", transposeA: true},

	{m: 2048, k: 256, n: 768, tail: "plain"},
	{m: 2048, k: 256, n: 256, tail: "dropout"},
	{m: 2048, k: 256, n: 1024, tail: "geglu"},
	{m: 2048, k: 1024, n: 256, tail: "residual"},
	{m: 2048, k: 256, n: 1024, tail: "gate_gradient", transposeB: true},
	{m: 256, k: 2048, n: 1024, tail: "plain", transposeA: true},
}
