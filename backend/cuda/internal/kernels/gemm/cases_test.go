package gemm

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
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
	blocks                 bool // MXFP8
	lines                  bool // FP8 with a descale for each row and each column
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
	return text
}

func dims(size, stride int) layout.Layout {
	return layout.Layout{{Size: size, Stride: stride}}.Coalesce()
}

// builder writes a GEMM's epilogue.
type builder struct {
	*plan.GEMM
	dtype graph.DType
	lines bool
}

func (s spec) gemm() *plan.GEMM {
	b := builder{&plan.GEMM{Batch: max(s.batch, 1), M: s.m, N: s.n, K: s.k, TF32: s.tf32}, graph.BF16, s.lines}
	if s.f16 {
		b.dtype = graph.F16
	}
	if s.tf32 {
		b.dtype = graph.F32
	}
	b.Epilogue = plan.Loop{Rows: b.Batch * s.m, Cols: s.n, Compute: graph.F32}
	b.A, b.B = b.matrix(b.dtype, s.m, s.k, s.transposeA), b.matrix(b.dtype, s.k, s.n, s.transposeB)
	if s.fp8 != "" {
		formats := map[byte]graph.DType{'4': graph.E4M3, '5': graph.E5M2}
		b.A, b.B, b.Promote = b.matrix(formats[s.fp8[0]], s.m, s.k, false), b.matrix(formats[s.fp8[1]], s.k, s.n, true), s.promote
	}
	if s.blocks {
		down, across := b.matrix(graph.E8M0, s.m, s.k/plan.Block, s.transposeA), b.matrix(graph.E8M0, s.k/plan.Block, s.n, !s.transposeB)
		b.ScaleA, b.ScaleB = &down, &across
	}
	if s.sharedB {
		b.B.Batch = dims(b.Batch, 0)
	}
	tails[s.tail](b)
	return b.GEMM
}

// matrix pads its rows, or its columns if transposed, to a multiple of 16 bytes.
func (b builder) matrix(dtype graph.DType, rows, cols int, transposed bool) plan.Matrix {
	if transposed {
		m := b.matrix(dtype, cols, rows, false)
		m.Rows, m.Cols = m.Cols, m.Rows
		return m
	}
	stride := codegen.CeilDiv(cols, aligned(dtype)) * aligned(dtype)
	buffer := &plan.Buffer{DType: dtype, Len: b.Batch * rows * stride}
	return plan.Matrix{View: plan.View{Buffer: buffer, Rows: dims(rows, stride), Cols: dims(cols, 1)}, Batch: dims(b.Batch, rows*stride)}
}

func flatten(m plan.Matrix) plan.View {
	m.Rows = append(m.Batch, m.Rows...).Coalesce()
	return m.View
}

func (b builder) full(dtype graph.DType) plan.View { return flatten(b.matrix(dtype, b.M, b.N, false)) }

// strided views a new buffer with the given distances between rows and between columns.
func (b builder) strided(dtype graph.DType, down, across int) plan.View {
	v := plan.View{Rows: dims(b.Epilogue.Rows, down), Cols: dims(b.N, across)}
	v.Buffer = &plan.Buffer{DType: dtype, Len: v.At(b.Epilogue.Rows-1, b.N-1) + 1}
	return v
}

func (b builder) push(in plan.Instr) int {
	b.Epilogue.Instrs = append(b.Epilogue.Instrs, in)
	return len(b.Epilogue.Instrs) - 1
}

func (b builder) first() int                  { return b.descaled(plan.Instr{Kind: plan.Accumulator}) }
func (b builder) load(v plan.View) int        { return b.push(plan.Instr{Kind: plan.Load, View: v}) }
func (b builder) constant(x float64) int      { return b.push(plan.Instr{Kind: plan.Const, Value: x}) }
func (b builder) add(x, y int) int            { return b.apply(graph.Add, x, y) }
func (b builder) mul(x, y int) int            { return b.apply(graph.Mul, x, y) }
func (b builder) bias(d graph.DType) int      { return b.load(b.strided(d, 0, 1)) }
func (b builder) result(value int)            { b.store(value, b.full(b.dtype)) }
func (b builder) scaled(x int, c float64) int { return b.mul(x, b.constant(c)) }

func (b builder) apply(op graph.Op, args ...int) int {
	return b.push(plan.Instr{Kind: plan.Apply, Op: op, Args: args})
}

func (b builder) store(value int, v plan.View) {
	b.Epilogue.Stores = append(b.Epilogue.Stores, plan.Store{Value: value, View: v})
}

// another is a matrix like m in a buffer of its own.
func another(m *plan.Matrix) *plan.Matrix {
	if m == nil {
		return nil
	}
	other := *m
	other.Buffer = &plan.Buffer{DType: m.Buffer.DType, Len: m.Buffer.Len}
	return &other
}

func (b builder) second() int {
	b.B2, b.ScaleB2 = another(&b.B), another(b.ScaleB)
	return b.descaled(plan.Instr{Kind: plan.Accumulator2})
}

// scale is a number a little above 1 that takes a load and a division to find.
func (b builder) scale() int {
	x := b.apply(graph.Abs, b.load(b.strided(graph.F32, 0, 0)))
	return b.apply(graph.Div, b.add(x, b.constant(5)), b.add(x, b.constant(4)))
}

// descaled gives a GEMM's accumulators, with a scale if its operands are FP8.
func (b builder) descaled(in plan.Instr) int {
	if !b.A.Buffer.DType.IsFP8() {
		return b.push(in)
	}
	if b.lines {
		return b.mul(b.mul(b.push(in), b.load(b.strided(graph.F32, 1, 0))), b.bias(graph.F32))
	}
	return b.mul(b.push(in), b.scale())
}

func (b builder) amax(value int) {
	amax := plan.View{Buffer: &plan.Buffer{DType: graph.F32, Len: 2}, Offset: 1}
	b.Epilogue.Stores = append(b.Epilogue.Stores, plan.Store{Kind: plan.AbsMax, Value: value, View: amax})
}

func (b builder) quantize(value int, d graph.DType) { b.store(b.mul(value, b.scale()), b.full(d)) }

func (b builder) geglu() int {
	gate, _ := b.gelu(b.first(), false)
	return b.mul(gate, b.second())
}

func (b builder) dropout(x int) int {
	elements := plan.Dense(nil, b.Epilogue.Rows, b.N)
	keep := b.push(plan.Instr{Kind: plan.Keep, View: elements, Ordinal: len(b.Epilogue.Instrs), Threshold: philox.Threshold(0.1)})
	return b.apply(graph.Select, keep, b.scaled(x, 1/0.9), b.constant(0))
}

// gelu returns the tanh form of GELU, and its derivative if asked.
func (b builder) gelu(x int, withSlope bool) (y, slope int) {
	root, square, half := math.Sqrt(2/math.Pi), b.mul(x, x), b.constant(0.5)
	t := b.apply(graph.Tanh, b.mul(x, b.add(b.scaled(square, root*0.044715), b.constant(root))))
	gate := b.add(b.mul(t, half), half)
	if withSlope {
		inner := b.add(b.scaled(square, 1.5*root*0.044715), b.constant(root/2))
		slope = b.add(gate, b.mul(b.mul(x, inner), b.apply(graph.Sub, b.constant(1), b.mul(t, t))))
	}
	return b.mul(x, gate), slope
}

// rope rotates columns that are swap apart. Its tables have the given type, or
// else the GEMM's, and serve two sequences.
func rope(swap int, dtype graph.DType) func(builder) {
	return func(b builder) {
		head, rows := 2*swap, b.M/2
		if swap == 1 {
			head = 64
		}
		table := func() int {
			v := plan.Dense(&plan.Buffer{DType: cmp.Or(dtype, b.dtype), Len: rows * head}, rows, head)
			v.Rows, v.Cols = append(dims(b.Epilogue.Rows/rows, 0), v.Rows...), append(dims(b.N/head, 0), v.Cols...)
			return b.load(v)
		}
		b.result(b.add(b.mul(b.first(), table()), b.mul(b.descaled(plan.Instr{Kind: plan.Accumulator, Swap: swap}), table())))
	}
}

// tails are epilogues: first those of a transformer, then ones that reach the other routes.
var tails = map[string]func(b builder){
	"plain":        func(b builder) { b.result(b.first()) },
	"wide":         func(b builder) { b.store(b.first(), b.full(graph.F32)) },
	"accumulators": func(b builder) { b.store(b.push(plan.Instr{Kind: plan.Accumulator}), b.full(graph.F32)) },
	"residual": func(b builder) {
		b.result(b.add(b.add(b.first(), b.bias(b.dtype)), b.load(b.full(b.dtype))))
	},
	"dropout": func(b builder) {
		b.result(b.add(b.dropout(b.add(b.first(), b.bias(graph.F32))), b.load(b.full(b.dtype))))
	},
	"dropout_twice": func(b builder) {
		y := b.add(b.dropout(b.add(b.first(), b.bias(b.dtype))), b.load(b.full(b.dtype)))
		b.result(y)
		b.result(b.dropout(y))
	},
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
		b.amax(b.apply(graph.Select, x, b.constant(2), b.constant(3)))
	},
	// The quotient is infinite in about half the columns.
	"amax_finite": func(b builder) {
		x := b.first()
		b.result(x)
		b.amax(b.apply(graph.FiniteAbs, b.apply(graph.Div, x, b.apply(graph.Gt, b.bias(b.dtype), b.constant(0)))))
	},
	"geglu_saving": func(b builder) {
		g, u := b.first(), b.second()
		gate, _ := b.gelu(g, false)
		b.result(b.mul(gate, u))
		b.result(g)
		b.result(u)
	},
	"gate_gradient": func(b builder) {
		d, u := b.first(), b.load(b.full(b.dtype))
		gate, slope := b.gelu(b.load(b.full(b.dtype)), true)
		b.result(b.mul(b.mul(d, u), slope))
		b.result(b.mul(d, gate))
	},
	"swiglu": func(b builder) {
		g := b.add(b.first(), b.bias(b.dtype))
		b.result(b.mul(b.mul(g, b.apply(graph.Sigmoid, g)), b.add(b.second(), b.bias(graph.F32))))
	},
	"rope":             rope(64, 0),
	"rope_wide":        rope(64, graph.F32),
	"rope_short":       rope(16, 0),
	"rope_shuffled":    rope(4, graph.F32),
	"rope_interleaved": rope(1, 0),
	"in_place": func(b builder) {
		v := b.full(b.dtype)
		b.store(b.add(b.first(), b.load(v)), v)
	},
	"shared_rows": func(b builder) {
		table := b.matrix(b.dtype, b.M, b.N, false)
		table.Batch = dims(b.Batch, 0)
		b.result(b.add(b.first(), b.load(flatten(table))))
	},
	"scattered": func(b builder) {
		x := b.mul(b.mul(b.first(), b.load(b.strided(graph.F32, 0, 0))), b.load(b.strided(b.dtype, 1, 0)))
		x = b.add(x, b.load(b.full(graph.F32)))
		b.store(x, flatten(b.matrix(b.dtype, b.M, b.N, true)))
		b.store(b.apply(graph.Gt, b.bias(b.dtype), b.constant(0)), b.full(graph.Bool))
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
