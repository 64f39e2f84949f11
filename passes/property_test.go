package passes

import (
	"flag"
	"math"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
)

// TestMain makes the property tests repeatable. -rapid.seed and -rapid.checks explore further.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "200", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

const tolerance = 1e-9

// fuses checks the graphs that build makes: op must appear once, unless build made a near miss.
func fuses(t *testing.T, op graph.Op, build func(g *maker, miss int) *graph.Value, misses int) {
	rapid.Check(t, func(t *rapid.T) {
		miss := 0
		p := generate(t, func(g *maker) *graph.Value {
			if g.flip() {
				miss = g.between(1, misses)
			}
			return build(g, miss)
		})
		r := p.check(t, tolerance)
		if got, want := r.Counts[op], 1-min(miss, 1); got != want {
			t.Fatalf("near miss %d: got %d of %s, want %d\n%v\n%v", miss, got, op, want, r.Remarks, p.Graph)
		}
		if miss > 0 && !slices.ContainsFunc(r.Remarks, func(r Remark) bool { return r.Kind == Declined }) {
			t.Fatalf("near miss %d has no reason\n%v", miss, p.Graph)
		}
	})
}

func TestResidualSpellings(t *testing.T) {
	fuses(t, graph.ResidualDropoutBias, func(g *maker, miss int) *graph.Value {
		x := g.input(g.between(1, 4), g.between(1, 6))
		if g.flip() {
			x = g.join(graph.Add, x, g.repeated(x.Shape))
		}
		if g.flip() {
			g.outputs = append(g.outputs, x)
		}
		dropped := g.dropout(g.reshaped(x))
		if miss == 1 {
			g.outputs = append(g.outputs, g.Op(graph.Sin, dropped))
		}
		dropped = g.reshaped(dropped)
		return g.join(graph.Add, dropped, g.repeated(dropped.Shape))
	}, 1)
}

func TestGateSpellings(t *testing.T) {
	fuses(t, graph.DualGemmGLU, func(g *maker, miss int) *graph.Value {
		rows, depth, cols := g.between(2, 4), g.between(1, 3), g.between(2, 4)
		x := g.stored(rows, depth)
		project := func(x *graph.Value, cols int) *graph.Value {
			y := g.Op(graph.MatMul, x, g.stored(depth, cols))
			if g.flip() {
				y = g.join(graph.Add, y, g.repeated(y.Shape))
			}
			return y
		}
		var z, up *graph.Value
		switch first := g.between(0, 1); {
		case miss == 1:
			z, up = project(x, cols), project(g.input(rows, depth), cols)
		case g.flip():
			z, up = project(x, cols), project(x, cols)
		case g.flip():
			both := g.Reshape(project(x, 2*cols), rows, 2, cols)
			z, up = g.Slice(both, 1, first, 1, 1), g.Slice(both, 1, 1-first, 1, 1)
		default:
			both := project(x, 2*cols)
			z, up = g.Slice(both, 1, first*cols, 1, cols), g.Slice(both, 1, (1-first)*cols, 1, cols)
		}
		z = g.reshaped(z)
		up = g.Reshape(up, z.Shape...)
		if miss > 1 {
			g.outputs = append(g.outputs, []*graph.Value{z, up}[miss-2])
		}
		return g.join(graph.Mul, append(g.gate(z), up)...)
	}, 3)
}

func TestAttentionSpellings(t *testing.T) {
	fuses(t, graph.Attention, func(g *maker, miss int) *graph.Value {
		batch, kvHeads, group := g.between(1, 2), g.between(1, 2), g.between(1, 2)
		queries, keys, size := g.between(1+min(miss, 1), 4), g.between(1+min(miss, 1), 4), g.between(1, 3)
		scores := graph.Shape{batch, kvHeads * group, queries, keys}
		lead := [][]int{scores[:2], {batch * kvHeads * group}, {batch, kvHeads, group}}[g.between(0, 2)]
		as := func(x *graph.Value, rows, cols int) *graph.Value {
			return g.Reshape(x, slices.Concat(lead, []int{rows, cols})...)
		}
		kv := func() *graph.Value {
			return as(g.Broadcast(g.stored(batch, kvHeads, 1, keys, size), graph.Shape{batch, kvHeads, group, keys, size}), keys, size)
		}
		scaled := func(x *graph.Value) *graph.Value {
			switch g.between(0, 4) {
			case 0:
				return g.join(graph.Mul, x, g.number(oneOf(g, 0.7, 2), x))
			case 1:
				return g.Op(graph.Div, x, g.number(3, x))
			case 2:
				return g.join(graph.Mul, x, g.Broadcast(g.Op(graph.Exp, g.input()), x.Shape))
			}
			return x
		}
		q := as(scaled(g.stored(batch, kvHeads*group, queries, size)), queries, size)
		s := scaled(g.Reshape(g.Op(graph.MatMul, q, g.Transpose(scaled(kv()))), scores...))
		s = g.function(s)
		for range g.between(0, 2) {
			s = g.join(graph.Add, s, g.mask(scores))
		}
		if s = scaled(s); miss == 1 {
			s = g.With(graph.Dropout, graph.Attrs{Drop: graph.Drop{P: 0.5, Training: true, Ordinal: 99}}, s)
		}
		var weights *graph.Value
		if first := g.between(0, 1); g.between(0, 3) == 3 {
			parts := []*graph.Value{g.Broadcast(g.input(append(g.narrowed(scores[:2]), 1, 1)...), scores.With(3, 1))}
			joined := g.Concat(3, slices.Insert(parts, first, s)...)
			weights = g.Slice(g.With(graph.Softmax, graph.Attrs{Axes: []int{3}}, joined), 3, first, 1, keys)
		} else {
			weights = g.softmax(s)
		}
		switch miss {
		case 2:
			g.outputs = append(g.outputs, s)
		case 3:
			weights = g.join(graph.Mul, weights, g.input(scores...))
		case 4:
			weights = g.With(graph.Softmax, graph.Attrs{Axes: []int{2}}, s)
		}
		if g.flip() {
			weights = g.dropout(weights)
		}
		return g.Op(graph.MatMul, as(weights, queries, keys), kv())
	}, 4)
}

// TestRearrangements mixes the ops that canonicalization moves about, on values that include NaN and infinities.
func TestRearrangements(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		special := false
		p := generate(t, func(g *maker) *graph.Value {
			values := []*graph.Value{g.input(g.between(1, 4), g.between(1, 6), g.between(1, 4))}
			if special = g.flip(); special {
				copy(g.p.inputs[0], []float64{math.Inf(1), 0, math.NaN(), math.Inf(-1)})
			}
			for range g.between(1, 10) {
				if v := g.rearranged(values[max(0, len(values)-g.between(1, 2))], values); v.Len() < 500 && v.Rank() > 0 {
					values = append(values, v)
				}
			}
			g.outputs = append(g.outputs, values[g.between(0, len(values)-1)])
			return values[len(values)-1]
		})
		if special { // gradients reorder sums, and so move NaNs about
			p.agrees(t, p.optimize(t), tolerance)
		} else {
			p.check(t, tolerance)
		}
	})
}

func (g *maker) rearranged(x *graph.Value, earlier []*graph.Value) *graph.Value {
	axis := g.between(0, x.Rank()-1)
	size := x.Shape[axis]
	switch g.between(0, 9) {
	case 0:
		return g.reshaped(x)
	case 1:
		x, _ = g.permuted(x)
		return x
	case 2:
		shape := slices.Insert(slices.Clone(x.Shape), axis, 1)
		return g.Broadcast(g.Reshape(x, shape...), shape.With(axis, 2))
	case 3:
		start, step := g.between(0, size-1), oneOf(g, 1, 2, -1)
		room := start + 1
		if step > 0 {
			room = (size - start + step - 1) / step
		}
		return g.Slice(x, axis, start, step, g.between(1, room))
	case 4, 5:
		width, step := g.between(1, size), 1
		if size%2 == 0 && g.flip() {
			width, step = size/2, 2
		}
		parts := make([]*graph.Value, g.between(2, 4))
		for i := range parts {
			parts[i] = g.Slice(x, axis, g.between(0, size-1-(width-1)*step), step, width)
		}
		switch g.between(0, 2) {
		case 0:
			return g.join(oneOf(g, graph.Add, graph.Mul), parts...)
		case 1:
			parts = []*graph.Value{g.Op(graph.Neg, parts[0]), parts[1]}
		}
		return g.Concat(g.between(0, x.Rank()-1), parts...)
	case 6:
		return g.Reduce(oneOf(g, graph.ReduceSum, graph.ReduceMax), x, axis)
	case 7:
		if r := x.Rank(); r >= 2 {
			return g.Op(graph.MatMul, x, g.repeated(x.Shape.With(r-2, x.Dim(-1)).With(r-1, 2)))
		}
	}
	other := earlier[g.between(0, len(earlier)-1)]
	if other.Len() != x.Len() || g.flip() {
		other = g.Fill(x.Type, oneOf(g, 0.0, 1, -1, 2, 3))
	}
	operands := []*graph.Value{x, g.Reshape(other, x.Shape...)}
	if g.flip() {
		slices.Reverse(operands)
	}
	return g.Op(oneOf(g, graph.Add, graph.Sub, graph.Mul), operands...)
}

// TestRandomGraphs covers every other op, with each rule turned off in turn.
func TestRandomGraphs(t *testing.T) {
	names := ruleNames()
	for seed := range 400 {
		c, err := randgraph.New(uint64(seed), randgraph.Options{DType: graph.F64, Sizes: []int{1, 2, 3, 4}, Smooth: true})
		if err != nil {
			t.Fatal(err)
		}
		p := program{Graph: c.Graph, inputs: c.Inputs}
		p.agrees(t, p.optimize(t), tolerance)
		p.agrees(t, p.optimize(t, names[seed%len(names)]), tolerance)
	}
}
