package passes

import (
	"flag"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

var loops = flag.Int("loops", 60, "how many random loops to unroll")

// unrolledLoop repeats a random body, which reads values of its own step and of earlier ones. Now and then a step differs.
func unrolledLoop(seed uint64) (*graph.Graph, error) {
	const rows, width = 2, 3
	return graph.Build(func(b *graph.Builder) []*graph.Value {
		r := rand.New(rand.NewPCG(seed, 1))
		input := func(shape ...int) *graph.Value { return b.Input(graph.Type{DType: graph.F64, Shape: shape}) }
		steps, size := 4+r.IntN(3), 4+r.IntN(10)
		sequence, table, bias := input(rows, steps*width), input(5, width), input(1, width)
		weights := lists.Tabulate(size, func(int) *graph.Value { return input(2*width, width) })
		earlier, outputs, sums := lists.Tabulate(size, func(int) *graph.Value { return input(rows, width) }), []*graph.Value(nil), map[int]*graph.Value{}
		state, carry, fed := input(rows, width), input(width, width), r.IntN(size)
		for step := range steps {
			now := []*graph.Value{b.Slice(sequence, 1, (steps-1-step)*width, 1, width), state}
			for i := range size {
				c := rand.New(rand.NewPCG(seed, uint64(2+i)))
				if r.IntN(40) == 0 {
					c = r
				}
				operand := func() *graph.Value {
					if c.IntN(4) == 0 {
						return earlier[c.IntN(size)]
					}
					return now[max(c.IntN(len(now)), c.IntN(len(now)))]
				}
				x, y, w := operand(), operand(), weights[c.IntN(size)]
				square := b.Slice(w, 0, 0, 1, width)
				picks := b.Const(graph.NewTensor(graph.Type{DType: graph.I64, Shape: graph.Shape{rows}}, []float64{float64(r.IntN(3)), float64(r.IntN(3))}))
				v := []func() *graph.Value{
					func() *graph.Value { return b.Op(graph.MatMul, x, square) },
					func() *graph.Value { return b.Op(graph.Tanh, b.Op(graph.MatMul, x, b.Transpose(square))) },
					func() *graph.Value { return b.Op(graph.Tanh, b.Op(graph.MatMul, b.Concat(1, x, y), w)) },
					func() *graph.Value { return b.Transpose(b.Op(graph.Tanh, b.Op(graph.MatMul, square, b.Transpose(x)))) },
					func() *graph.Value { return b.Op(graph.Add, x, y) },
					func() *graph.Value { return b.Op(graph.Mul, b.Op(graph.Sigmoid, x), y) },
					func() *graph.Value { return b.Op(graph.Add, x, b.Broadcast(bias, x.Shape)) },
					func() *graph.Value { return b.With(graph.Softmax, graph.Attrs{Axes: []int{c.IntN(2)}}, x) },
					func() *graph.Value { return b.Broadcast(b.Reduce(graph.ReduceSum, x, c.IntN(2)), x.Shape) },
					func() *graph.Value { return b.Slice(b.Concat(1, x, y), 1, 1, 1, width) },
					func() *graph.Value { return b.With(graph.Gather, graph.Attrs{Axes: []int{0}}, table, picks) },
					func() *graph.Value {
						return b.Transpose(b.With(graph.Gather, graph.Attrs{Axes: []int{1}}, square, picks))
					},
					func() *graph.Value {
						return b.With(graph.Dropout, graph.Attrs{Drop: graph.Drop{P: 0.25, Ordinal: step*size + i, Training: true}}, x)
					},
				}[c.IntN(13)]()
				switch now = append(now, v); {
				case c.IntN(6) == 0:
					outputs = append(outputs, v)
				case sums[i] != nil:
					sums[i] = b.Op(graph.Add, sums[i], v)
				case c.IntN(3) == 0:
					sums[i] = v
				}
			}
			earlier = now[2:]
			state = b.Op(graph.Tanh, b.Op(graph.MatMul, b.Op(graph.Add, state, earlier[fed]), carry))
		}
		for i := range size {
			if sums[i] != nil {
				outputs = append(outputs, sums[i])
			}
		}
		return lists.Unique(append(outputs, state))
	})
}

func TestRandomLoops(t *testing.T) {
	found := 0
	for seed := range *loops {
		g, err := unrolledLoop(uint64(seed))
		if err != nil {
			t.Fatal(err)
		}
		p := program{Graph: g, inputs: lists.Tabulate(len(g.Inputs), func(i int) []float64 { return noise(i, g.Inputs[i].Len()) })}
		trained := p.withGradients(t)
		p.agrees(t, p.optimize(t), tolerance)
		r := trained.optimize(t)
		if trained.agrees(t, r, tolerance); slices.ContainsFunc(r.Remarks, func(r Remark) bool { return r.Rule == recurrenceRule }) {
			found++
		}
	}
	if found < *loops*3/4 {
		t.Errorf("only %d of %d loops were found", found, *loops)
	}
}

func TestAStepWithoutAGradientGivesNone(t *testing.T) {
	const steps = 6
	g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		square := graph.Type{DType: graph.F64, Shape: graph.Shape{2, 2}}
		u, w, h := b.Input(square), b.Input(square), b.Input(square)
		loss := h
		for step := range steps {
			if h = b.Op(graph.Tanh, b.Op(graph.Add, b.Op(graph.MatMul, b.Input(square), u), b.Op(graph.MatMul, h, w))); step < steps-1 {
				loss = b.Op(graph.Add, loss, h)
			} else {
				loss = b.Op(graph.Add, loss, b.Op(graph.StopGradient, h))
			}
		}
		return b.Node(graph.Grad, graph.Attrs{Count: 1}, loss, b.Fill(square, 1), u, w).Out
	})
	if err != nil {
		t.Fatal(err)
	}
	p := program{Graph: g, inputs: lists.Tabulate(len(g.Inputs), func(i int) []float64 { return noise(i, 4) })}
	p.inputs[len(p.inputs)-1][0] = math.NaN()
	g.Outputs = append(g.Outputs, g.Nodes[len(g.Nodes)-1].In[0]) // the last step is still computed
	p.agrees(t, p.optimize(t), tolerance)
}
