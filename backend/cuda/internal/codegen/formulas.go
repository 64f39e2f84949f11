package codegen

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// accuracy is how well a value must be computed. An op may be approximated if
// that errs less than storing its result in the type that it ends up in would.
type accuracy uint8

const (
	forBF16 accuracy = iota
	forF16
	full
)

// formula is an op's C++ expression, with a %s for each operand, in order.
type formula struct {
	exact   string
	f16     string // an f32 approximation good enough for either 16-bit type
	bf16    string // one good enough for bf16 alone
	integer string // where exact would not wrap as Go does
	jumps   bool   // a small error in the operands can change the result by much
}

var formulas = map[graph.Op]formula{
	graph.Neg:      {exact: "-%s", integer: "wrapping::sub(Real(0), %s)"},
	graph.Abs:      {exact: "fabs(%s)", integer: "wrapping::abs(%s)"},
	graph.Sign:     {exact: "op::sign(%s)", jumps: true},
	graph.Ceil:     {exact: "ceil(%s)", jumps: true},
	graph.Floor:    {exact: "floor(%s)", jumps: true},
	graph.Sin:      {exact: "sin(%s)", jumps: true},
	graph.Cos:      {exact: "cos(%s)", jumps: true},
	graph.Exp:      {exact: "exp(%s)", f16: "__expf(%s)"},
	graph.Expm1:    {exact: "expm1(%s)"},
	graph.Log:      {exact: "log(%s)"},
	graph.Log2:     {exact: "log2(%s)"},
	graph.Log1p:    {exact: "log1p(%s)"},
	graph.Sqrt:     {exact: "sqrt(%s)", f16: "fast::sqrt(%s)"},
	graph.Rsqrt:    {exact: "rsqrt(%s)"},
	graph.Tanh:     {exact: "tanh(%s)", f16: "fast::tanh(%s)", bf16: "fast::coarse_tanh(%s)"},
	graph.Sigmoid:  {exact: "op::sigmoid(%s)", f16: "fast::sigmoid(%s)"},
	graph.Softplus: {exact: "op::softplus(%s)"},
	graph.Erf:      {exact: "erf(%s)", f16: "fast::tanh(fast::atanh_of_erf(%s))", bf16: "fast::coarse_tanh(fast::atanh_of_erf(%s))"},
	graph.Add:      {exact: "%s + %s", integer: "wrapping::add(%s, %s)"},
	graph.Sub:      {exact: "%s - %s", integer: "wrapping::sub(%s, %s)"},
	graph.Mul:      {exact: "%s * %s", integer: "wrapping::mul(%s, %s)"},
	graph.Div:      {exact: "%s / %s", f16: "fast::div(%s, %s)", integer: "wrapping::div(%s, %s)"},
	graph.Pow:      {exact: "pow(%s, %s)", integer: "wrapping::pow(%s, %s)", jumps: true}, // a negative base needs a whole exponent
	graph.Max:      {exact: "op::max(%s, %s)"},
	graph.Min:      {exact: "op::min(%s, %s)"},
	graph.Lt:       {exact: "Real(%s < %s)", jumps: true},
	graph.Le:       {exact: "Real(%s <= %s)", jumps: true},
	graph.Gt:       {exact: "Real(%s > %s)", jumps: true},
	graph.Ge:       {exact: "Real(%s >= %s)", jumps: true},
	graph.Eq:       {exact: "Real(%s == %s)", jumps: true},
	graph.Ne:       {exact: "Real(%s != %s)", jumps: true},
	graph.Select:   {exact: "%s != 0 ? %s : %s"},

	graph.RoundE4M3: {exact: "cast<Real>(cast<e4m3>(%s))"},
	graph.RoundE5M2: {exact: "cast<Real>(cast<e5m2>(%s))"},
	graph.CeilE8M0:  {exact: "Real(ceil_e8m0(%s))", jumps: true},
	graph.FiniteAbs: {exact: "op::finite_abs(%s)"},
}

func (f formula) arity() int { return strings.Count(f.exact, "%s") }

func (f formula) apply(need accuracy, args []int) string {
	text := f.exact
	switch {
	case need == forBF16 && f.bf16 != "":
		text = f.bf16
	case need <= forF16 && f.f16 != "":
		text = f.f16
	}
	return fmt.Sprintf(text, lists.Map(args, func(a int) any { return fmt.Sprint("r", a) })...)
}

// accuracies gives each instruction the highest accuracy that a use of it needs.
func accuracies(l *plan.Loop) []accuracy {
	need := make([]accuracy, len(l.Instrs))
	raise := func(i int, to accuracy) { need[i] = max(need[i], to) }
	// quantized marks what an FP8 code or a scale is made from. Unless such a value comes through a
	// long sum or an exponential, IEEE 754 fixes its every bit, and it is computed in full so that all back ends agree.
	quantized := make([]bool, len(l.Instrs))
	inexact := l.DependsOn(func(in plan.Instr) bool { return in.Kind == plan.RowSum || in.IsAccumulator() || exponential(in.Op) })
	narrow := slices.ContainsFunc(l.Stores, func(s plan.Store) bool { return s.View.Buffer.DType.Size() <= 2 })
	for _, s := range l.Stores {
		switch d := s.View.Buffer.DType; {
		case d.IsFP8(), s.Kind == plan.AbsMax && narrow:
			quantized[s.Value] = true
		case d == graph.F16:
			raise(s.Value, forF16)
		case d != graph.BF16:
			raise(s.Value, full)
		}
	}
	for i := len(l.Instrs) - 1; i >= 0; i-- {
		in := l.Instrs[i]
		if l.Compute == graph.F64 || formulas[in.Op].jumps || quantized[i] && !inexact[i] {
			raise(i, full)
		}
		if in.Op == graph.FiniteAbs && narrow { // a scale is stored in full, but need only suit its codes
			need[i], quantized[i] = forBF16, true
		}
		for _, a := range in.Args {
			raise(a, need[i])
			quantized[a] = quantized[a] || quantized[i] || in.Op.Rounds().IsFP8()
		}
		if in.Kind == plan.RowMax {
			raise(in.Args[0], full)
		}
	}
	return need
}

// contractible reports which instructions the compiler may merge with their users: those that feed only
// exponentials, which saturate. Elsewhere a product must round and overflow as it does on the CPU.
// Merged, x*4/8 would be finite at 3e38, and fma(x, s, -max) would not be 0 where x*s rounds to max.
func contractible(l *plan.Loop) []bool {
	free := slices.Repeat([]bool{true}, len(l.Instrs))
	for _, s := range l.Stores {
		free[s.Value] = false
	}
	for i, in := range slices.Backward(l.Instrs) {
		for _, a := range in.Args {
			free[a] = free[a] && in.Kind == plan.Apply && (exponential(in.Op) || free[i] && !formulas[in.Op].jumps)
		}
	}
	return free
}

func exponential(op graph.Op) bool { return op == graph.Exp || op == graph.Tanh || op == graph.Sigmoid }

// literal spells x exactly in the compute type.
func literal(x float64, compute graph.DType) string {
	if compute.IsInt() {
		return fmt.Sprintf("Real(%#xull)", uint64(int64(x)))
	}
	size, suffix := 64, ""
	if compute == graph.F32 {
		x, size, suffix = float64(float32(x)), 32, "f"
	}
	switch {
	case math.IsNaN(x):
		return "Real(__uint_as_float(0x7fffffffu))"
	case math.IsInf(x, 1):
		return "infinity<Real>()"
	case math.IsInf(x, -1):
		return "-infinity<Real>()"
	}
	return strconv.FormatFloat(x, 'e', -1, size) + suffix
}
