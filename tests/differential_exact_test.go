package tests

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
	"pgregory.net/rapid"

	"github.com/fusegraph/fusegraph"
)

// Go's own arithmetic judges these programs, bit for bit, in float32 and in BF16 alike.

// side is the size of both axes of their matrices.
const side = 6

// known is a node with the elements that it must have.
type known[T int64 | float64] struct {
	*G.Node
	want []T
}

type binaryOp[T int64 | float64] struct {
	node  func(a, b *G.Node) (*G.Node, error)
	value func(a, b T) T
}

func (op binaryOp[T]) of(a, b known[T]) known[T] {
	return known[T]{must(op.node(a.Node, b.Node)), generate(side*side, func(i int) T { return op.value(a.want[i], b.want[i]) })}
}

func drawFrom[T any](t *rapid.T, label string, options map[string]T) T {
	return options[rapid.SampledFrom(slices.Sorted(maps.Keys(options))).Draw(t, label)]
}

// runExactly calls look after a run in each precision.
func runExactly(t *rapid.T, device fusegraph.Option, outputs G.Nodes, look func(fusegraph.Precision)) {
	g := outputs[0].Graph()
	resident := randomResidency(t)(g, outputs)
	// BF16 is refused for a graph with no float32 value.
	must(G.Neg(G.NewScalar(g, tensor.Float32, G.WithName("float"), G.WithValue(float32(1)))))
	for _, precision := range []fusegraph.Precision{fusegraph.Native, fusegraph.BF16} {
		m := runOnce(t, g, device, resident, fusegraph.WithOutputs(outputs...), fusegraph.WithPrecision(precision))
		check(t, m.Download())
		look(precision)
		check(t, m.Close())
	}
}

func comparison(node func(a, b *G.Node, same bool) (*G.Node, error), holds ...int) binaryOp[int64] {
	return binaryOp[int64]{
		func(a, b *G.Node) (*G.Node, error) { return node(a, b, true) },
		func(a, b int64) int64 {
			if slices.Contains(holds, cmp.Compare(a, b)) {
				return 1
			}
			return 0
		},
	}
}

var integerOps = map[string]binaryOp[int64]{
	"+":   {G.Add, func(a, b int64) int64 { return a + b }},
	"-":   {G.Sub, func(a, b int64) int64 { return a - b }},
	"*":   {G.HadamardProd, func(a, b int64) int64 { return a * b }},
	"min": {G.MinBetween, func(a, b int64) int64 { return min(a, b) }},
	"max": {G.MaxBetween, func(a, b int64) int64 { return max(a, b) }},
	"==":  comparison(G.Eq, 0), "!=": comparison(G.Ne, -1, 1),
	"<": comparison(G.Lt, -1), "<=": comparison(G.Lte, -1, 0), ">": comparison(G.Gt, 1), ">=": comparison(G.Gte, 0, 1),
}

// integerLimits are where int64, int32, float64 and float32 stop holding every integer.
var integerLimits = []int64{0, math.MaxInt64, math.MinInt64, 1 << 53, -1 << 53, math.MaxInt32, math.MinInt32, 1 << 24}

// integerProgram writes ops on matrices of one integer type.
type integerProgram struct {
	t    *rapid.T
	g    *G.ExprGraph
	dt   tensor.Dtype
	rand *rand.Rand
}

func (p integerProgram) wrapped(x known[int64]) known[int64] {
	if p.dt == tensor.Int32 {
		return known[int64]{x.Node, generate(side*side, func(i int) int64 { return int64(int32(x.want[i])) })}
	}
	return x
}

func (p integerProgram) element(x int64) G.Value {
	return map[tensor.Dtype]G.Value{tensor.Int: G.NewI(int(x)), tensor.Int64: G.NewI64(x), tensor.Int32: G.NewI32(int32(x))}[p.dt]
}

// input has no element 0, so that it can divide.
func (p integerProgram) input() known[int64] {
	x, value := known[int64]{want: make([]int64, side*side)}, tensor.New(tensor.Of(p.dt), tensor.WithShape(side, side))
	for i := range x.want {
		for x.want[i] == 0 || p.dt == tensor.Int32 && int32(x.want[i]) == 0 {
			x.want[i] = integerLimits[p.rand.IntN(len(integerLimits))] + p.rand.Int64N(5) - 2
		}
		value.Set(i, p.element(x.want[i]).Data())
	}
	x.Node = G.NodeFromAny(p.g, value, G.WithName(fmt.Sprint("in", len(p.g.AllNodes()))))
	return p.wrapped(x)
}

func (p integerProgram) constant() known[int64] {
	c := rapid.SampledFrom([]int64{1, -1, 3, 1<<53 + 1, math.MaxInt64, math.MinInt64 + 1}).Draw(p.t, "constant")
	return p.wrapped(known[int64]{G.NewConstant(p.element(c)), slices.Repeat([]int64{c}, side*side)})
}

func (p integerProgram) step(x, other known[int64]) known[int64] {
	each := func(n *G.Node, at func(i, j int) int64) known[int64] {
		return known[int64]{n, generate(side*side, func(k int) int64 { return at(k/side, k%side) })}
	}
	reduced := func(n *G.Node, f func(a, b int64) int64) known[int64] {
		return each(must(G.BroadcastSub(other.Node, reshaped(n, side, 1), nil, []byte{1})), func(i, j int) int64 {
			total := x.want[i*side]
			for _, v := range x.want[i*side+1 : (i+1)*side] {
				total = f(total, v)
			}
			return other.want[i*side+j] - total
		})
	}
	divide := binaryOp[int64]{G.HadamardDiv, func(a, b int64) int64 { return a / b }}
	steps := []string{"op", "op on a constant", "divide", "divide by a constant", "Concat", "Transpose", "ByIndices", "Sum", "Max", "ConvType"}
	switch rapid.SampledFrom(steps).Draw(p.t, "step") {
	case "op":
		return drawFrom(p.t, "op", integerOps).of(x, other)
	case "op on a constant":
		return integerOps[rapid.SampledFrom([]string{"+", "-", "*", "==", "<"}).Draw(p.t, "op")].of(x, p.constant())
	case "divide":
		return divide.of(x, p.input())
	case "divide by a constant":
		return divide.of(x, p.constant())
	case "Concat":
		both := slices.Concat(x.want, other.want)
		return each(must(G.Slice(must(G.Concat(0, x.Node, other.Node)), G.S(2, side+2))), func(i, j int) int64 { return both[(i+2)*side+j] })
	case "Transpose":
		return each(must(G.Transpose(x.Node)), func(i, j int) int64 { return x.want[j*side+i] })
	case "ByIndices":
		rows := p.rand.Perm(side)
		at := G.NodeFromAny(p.g, intVector(rows), G.WithName(fmt.Sprint("rows", len(p.g.AllNodes()))))
		return each(must(G.ByIndices(x.Node, at, 0)), func(i, j int) int64 { return x.want[rows[i]*side+j] })
	case "Sum":
		return reduced(must(G.Sum(x.Node, 1)), integerOps["+"].value)
	case "Max":
		return reduced(must(G.Max(x.Node, 1)), integerOps["max"].value)
	}
	via := p
	via.dt = map[tensor.Dtype]tensor.Dtype{tensor.Int: tensor.Int64, tensor.Int64: tensor.Int32, tensor.Int32: tensor.Int}[p.dt]
	return via.wrapped(known[int64]{must(G.ConvType(must(G.ConvType(x.Node, p.dt, via.dt)), via.dt, p.dt)), x.want})
}

func checkIntegers(t *rapid.T, device fusegraph.Option) {
	dt := rapid.SampledFrom([]tensor.Dtype{tensor.Int, tensor.Int64, tensor.Int32}).Draw(t, "dtype")
	p := integerProgram{t, G.NewGraph(), dt, rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "data"), 2))}
	values := []known[int64]{p.input(), p.input()}
	var outputs G.Nodes
	for left := rapid.IntRange(1, 5).Draw(t, "steps"); left > 0; left-- {
		x := p.wrapped(p.step(values[len(values)-1], values[rapid.IntRange(0, len(values)-1).Draw(t, "other")]))
		if values = append(values, x); left == 1 || rapid.Bool().Draw(t, "read") {
			outputs = append(outputs, x.Node)
		}
	}
	runExactly(t, device, outputs, func(precision fusegraph.Precision) {
		for i, x := range values {
			if slices.Contains(outputs, x.Node) {
				if got, want := fmt.Sprint(x.Value().Data()), fmt.Sprint(x.want); got != want {
					t.Fatalf("%v: value %d is\n%v, want\n%v", precision, i, got, want)
				}
			}
		}
	})
}

var negativeZero = math.Copysign(0, -1)

var (
	extremeValues = list{0, 1, 2, 3, 0.25, 0x1.8p127, 0x1p127, 0x1p126, 0x1p64, 0x1p-64, 0x1p-126, math.Inf(1), math.NaN()}
	// No constant is large enough to undo an overflow, as it could in a fused multiply-add.
	extremeConstants = list{0, negativeZero, 1, -1, 2, 4, 8, 0.5, -0.25, 3}
	extremeOps       = map[string]binaryOp[float64]{
		"+": {G.Add, func(a, b float64) float64 { return a + b }},
		"-": {G.Sub, func(a, b float64) float64 { return a - b }},
		"*": {G.HadamardProd, func(a, b float64) float64 { return a * b }},
		"/": {G.HadamardDiv, func(a, b float64) float64 { return a / b }},
	}
	extremeFunctions = map[string]struct {
		node  func(*G.Node) (*G.Node, error)
		value func(float64) float64
	}{
		"Neg":     {G.Neg, func(x float64) float64 { return -x }},
		"Abs":     {G.Abs, math.Abs},
		"Sqrt":    {G.Sqrt, math.Sqrt},
		"Square":  {G.Square, func(x float64) float64 { return x * x }},
		"Inverse": {G.Inverse, func(x float64) float64 { return 1 / x }},
	}
)

// extremeInput holds each of the values with both signs.
func extremeInput(n *net, values list) known[float64] {
	order := n.rand.Perm(side * side)
	data := generate(side*side, func(i int) float64 { return values[order[i]/2%len(values)] * float64(1-order[i]%2*2) })
	return known[float64]{n.input(data, side, side), data}
}

// extremeChain applies a few ops to x, and tells which elements one of them had to round, other than to infinity.
func extremeChain(t *rapid.T, n *net, x known[float64]) (_ known[float64], rounded []bool) {
	rounded = make([]bool, side*side)
	for range 1 + n.rand.IntN(4) {
		if step := rapid.SampledFrom([]string{"constant", "constant", "function", "tensor"}).Draw(t, "step"); step == "function" {
			f := drawFrom(t, "function", extremeFunctions)
			x = known[float64]{must(f.node(x.Node)), generate(side*side, func(i int) float64 { return f.value(x.want[i]) })}
		} else {
			var y known[float64]
			if step == "tensor" {
				y = extremeInput(n, extremeConstants)
			} else {
				c := rapid.SampledFrom(extremeConstants).Draw(t, "constant")
				y = known[float64]{n.constant(c), slices.Repeat(list{c}, side*side)}
			}
			if rapid.Bool().Draw(t, "swapped") {
				x, y = y, x
			}
			x = drawFrom(t, "op", extremeOps).of(x, y)
		}
		for i, v := range x.want {
			fraction, _ := math.Frexp(v)
			if size := math.Abs(v); size >= 0x1p128 {
				x.want[i] = math.Copysign(math.Inf(1), v)
			} else if size > 0 && (size < 0x1p-126 || math.Mod(fraction, roundoff[fusegraph.BF16]) != 0) {
				rounded[i] = true
			}
		}
	}
	return x, rounded
}

// checkExtremes runs chains of ops on signed zeros, infinities and values near overflow.
func checkExtremes(t *rapid.T, device fusegraph.Option) {
	n := newNet(tensor.Float32)
	n.rand = rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "data"), 2))
	var outputs G.Nodes
	var want []list
	var rounded [][]bool
	for range rapid.SampledFrom([]int{1, 8, 8}).Draw(t, "chains") {
		if y, r := extremeChain(t, n, extremeInput(n, extremeValues)); y.Op() != nil { // Gorgonia cancels two Negs
			outputs, want, rounded = append(outputs, y.Node), append(want, y.want), append(rounded, r)
		}
	}
	if outputs == nil {
		t.Skip("no op is left")
	}
	runExactly(t, device, outputs, func(precision fusegraph.Precision) {
		for chain, y := range outputs {
			for i, got := range floats(t, y.Value()) {
				if want := want[chain][i]; !rounded[chain][i] && fmt.Sprint(got) != fmt.Sprint(want) {
					t.Fatalf("%v: element %d of %s is %v, want %v", precision, i, y.Name(), got, want)
				}
			}
		}
	})
}
