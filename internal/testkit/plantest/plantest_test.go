package plantest

import (
	"math"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (m Memory) holding(values ...float64) *plan.Buffer {
	b := &plan.Buffer{DType: graph.F64, Len: len(values)}
	m[b] = graph.NewTensor(m.Tensor(b).Type, values).Bytes
	return b
}

func (m Memory) expect(t *testing.T, b *plan.Buffer, want ...float64) {
	t.Helper()
	if got := m.Tensor(b).Float64s(); RelativeError(got, want) > 1e-15 {
		t.Errorf("got %v, want %v", got, want)
	}
}

func (m Memory) run(t *testing.T, w plan.Work) {
	t.Helper()
	if err := Run(w, m, philox.State{}); err != nil {
		t.Fatal(err)
	}
}

func TestLoopReducesBothWays(t *testing.T) {
	m := Memory{}
	x, rows, cols := m.holding(1, 2, 3, 4, 5, 6), m.holding(0, 0), m.holding(0, 0, 0)
	m.run(t, &plan.Loop{Rows: 2, Cols: 3,
		Instrs: []plan.Instr{{View: plan.Dense(x, 2, 3)}, {Kind: plan.RowMax, Args: []int{0}}},
		Stores: []plan.Store{
			{Kind: plan.PerRow, Value: 1, View: plan.Dense(rows, 2, 1)},
			{Kind: plan.ColumnSum, View: plan.Dense(cols, 1, 3)},
		}})
	m.expect(t, rows, 3, 6)
	m.expect(t, cols, 5, 7, 9)
}

func TestGEMM(t *testing.T) {
	m := Memory{}
	a, out := plan.Matrix{View: plan.Dense(m.holding(1, 2, 3, 4), 2, 2)}, m.holding(0, 0, 0, 0)
	m.run(t, &plan.GEMM{Batch: 1, M: 2, N: 2, K: 2, A: a, B: a, Epilogue: plan.Loop{Rows: 2, Cols: 2,
		Instrs: []plan.Instr{{Kind: plan.Accumulator}}, Stores: []plan.Store{{View: plan.Dense(out, 2, 2)}}}})
	m.expect(t, out, 7, 10, 15, 22)
}

func TestWindowedAttention(t *testing.T) {
	m := Memory{}
	column := func(values ...float64) plan.Heads {
		return plan.Heads{Buffer: m.holding(values...), Stride: [4]int{4, 4, 1, 1}}
	}
	zeros := func() plan.Heads { return column(0, 0, 0, 0) }
	g := &plan.AttentionGrad{DOut: column(1, 1, 1, 1), DQ: zeros(), DK: zeros(), DV: zeros(), Attention: plan.Attention{
		Batch: 1, Heads: 1, KVHeads: 1, Queries: 4, Keys: 4, Dim: 1, ValueDim: 1, Lo: -1, Scale: 2,
		Q: zeros(), K: column(0, 1, 2, 3), V: column(0, 1, 2, 3), Out: zeros(), LSE: zeros().Buffer}}
	m.run(t, &g.Attention)
	m.run(t, g)
	m.expect(t, g.Out.Buffer, 0, 0.5, 1.5, 2.5)
	m.expect(t, g.LSE, 0, math.Ln2, math.Ln2, math.Ln2)
	m.expect(t, g.DV.Buffer, 1.5, 1, 1, 0.5)
	m.expect(t, g.DQ.Buffer, 0, 0.5, 0.5, 0.5)
}

func TestPackedSequencesWithASink(t *testing.T) {
	m := Memory{}
	column := func(values ...float64) plan.Heads {
		return plan.Heads{Buffer: m.holding(values...), Stride: [4]int{2: 1}}
	}
	offsets := func(values ...float64) *plan.Buffer {
		b := &plan.Buffer{DType: graph.I64, Len: len(values)}
		m[b] = graph.NewTensor(m.Tensor(b).Type, values).Bytes
		return b
	}
	// One query on three keys, two on two, and one of no sequence; causal, from the bottom right.
	a := &plan.Attention{Batch: 1, Heads: 1, KVHeads: 1, Queries: 4, Keys: 5, Dim: 1, ValueDim: 1, Lo: -9, Sinks: m.holding(0),
		Sequences: &plan.Sequences{Packed: true, Count: 2, Queries: offsets(0, 1, 3), Keys: offsets(0, 3, 5), BottomRight: true},
		Q:         column(0, 0, 0, 0), K: column(0, 0, 0, 0, 0), V: column(1, 2, 3, 4, 5), Out: column(9, 9, 9, 9)}
	m.run(t, a)
	m.expect(t, a.Out.Buffer, 1.5, 2, 3, 0)
}

func TestRelativeErrorMatchesSpecialValues(t *testing.T) {
	nan, inf := math.NaN(), math.Inf(1)
	if e := RelativeError([]float64{nan, inf, 3}, []float64{nan, inf, 4}); e != 0.25 {
		t.Errorf("got %v, want 0.25", e)
	}
	for _, pair := range [][2]float64{{nan, 1}, {1, nan}, {inf, -inf}, {1, inf}} {
		if e := RelativeError(pair[:1], pair[1:]); e != inf {
			t.Errorf("%v: got %v, want +Inf", pair, e)
		}
	}
}
