package codegen

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/fusegraph/fusegraph/graph"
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

// formula is an op's C++ expression, with $0, $1 and $2 for its operands.
type formula struct {
	exact   string
	f16     string // an f32 approximation good enough for either 16-bit type
	bf16    string // one good enough for bf16 alone
	integer string // where exact would not wrap as Go does
	jumps   bool   // a small error in the operands can change the result by much
}

var formulas = map[graph.Op]formula{
	graph.Neg:      {exact: "-$0", integer: "wrapping::sub(Real(0), $0)"},
	graph.Abs:      {exact: "fabs($0)", integer: "wrapping::abs($0)"},
	graph.Sign:     {exact: "op::sign($0)", jumps: true},
	graph.Ceil:     {exact: "ceil($0)", jumps: true},
	graph.Floor:    {exact: "floor($0)", jumps: true},
	graph.Sin:      {exact: "sin($0)", jumps: true},
	graph.Cos:      {exact: "cos($0)", jumps: true},
	graph.Exp:      {exact: "exp($0)", f16: "__expf($0)"},
	graph.Expm1:    {exact: "expm1($0)"},
	graph.Log:      {exact: "log($0)"},
	graph.Log2:     {exact: "log2($0)"},
	graph.Log1p:    {exact: "log1p($0)"},
	graph.Sqrt:     {exact: "sqrt($0)", f16: "fast::sqrt($0)"},
	graph.Rsqrt:    {exact: "rsqrt($0)"},
	graph.Tanh:     {exact: "tanh($0)", f16: "fast::tanh($0)", bf16: "fast::coarse_tanh($0)"},
	graph.Sigmoid:  {exact: "op::sigmoid($0)", f16: "fast::sigmoid($0)"},
	graph.Softplus: {exact: "op::softplus($0)"},
	graph.Erf:      {exact: "erf($0)"},
	graph.Add:      {exact: "$0 + $1", integer: "wrapping::add($0, $1)"},
	graph.Sub:      {exact: "$0 - $1", integer: "wrapping::sub($0, $1)"},
	graph.Mul:      {exact: "$0 * $1", integer: "wrapping::mul($0, $1)"},
	graph.Div:      {exact: "$0 / $1", f16: "fast::div($0, $1)", integer: "wrapping::div($0, $1)"},
	graph.Pow:      {exact: "pow($0, $1)", integer: "wrapping::pow($0, $1)", jumps: true}, // a negative base needs a whole exponent
	graph.Max:      {exact: "op::max($0, $1)"},
	graph.Min:      {exact: "op::min($0, $1)"},
	graph.Lt:       {exact: "Real($0 < $1)", jumps: true},
	graph.Le:       {exact: "Real($0 <= $1)", jumps: true},
	graph.Gt:       {exact: "Real($0 > $1)", jumps: true},
	graph.Ge:       {exact: "Real($0 >= $1)", jumps: true},
	graph.Eq:       {exact: "Real($0 == $1)", jumps: true},
	graph.Ne:       {exact: "Real($0 != $1)", jumps: true},
	graph.Select:   {exact: "$0 != 0 ? $1 : $2"},

	graph.RoundE4M3: {exact: "cast<Real>(cast<e4m3>($0))"},
	graph.RoundE5M2: {exact: "cast<Real>(cast<e5m2>($0))"},
	graph.CeilE8M0:  {exact: "Real(ceil_e8m0($0))", jumps: true},
	graph.FiniteAbs: {exact: "op::finite_abs($0)"},
}

func (f formula) arity() int { return strings.Count(f.exact, "$") }

func (f formula) apply(need accuracy, args []int) string {
	text := f.exact
	switch {
	case need == forBF16 && f.bf16 != "":
		text = f.bf16
	case need <= forF16 && f.f16 != "":
		text = f.f16
	}
	for k, a := range args {
		text = strings.Replace(text, fmt.Sprint("$", k), fmt.Sprint("r", a), 1)
	}
	return text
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
