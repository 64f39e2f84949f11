package lower

import (
	"bytes"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// sharer takes every Horizontal.
type sharer struct{ plan.Target }

func (sharer) Traits() plan.Traits     { return plan.Traits{Joins: true} }
func (sharer) CanFuse(plan.Work) error { return nil }

// playLoops runs steps on a copy of start. The loops of one step all read before any writes, and the last writes first.
func playLoops(t *testing.T, steps []*plan.Step, start plantest.Memory) plantest.Memory {
	m := plantest.Memory{}
	for b, data := range start {
		m[b] = slices.Clone(data)
	}
	for _, s := range steps {
		h, shared := s.Work.(*plan.Horizontal)
		if !shared {
			h = &plan.Horizontal{Loops: []*plan.Loop{s.Work.(*plan.Loop)}}
		}
		results := lists.Map(h.Loops, func(l *plan.Loop) plantest.Result {
			result, err := plantest.Eval(l, m, philox.State{}, plantest.All)
			if err != nil {
				t.Fatal(err)
			}
			return result
		})
		for _, result := range slices.Backward(results) {
			for b, elements := range result {
				for _, x := range elements {
					m.Tensor(b).Set(x.Index, x.Value)
				}
			}
		}
	}
	return m
}

func TestSharedLaunchesKeepEveryDependence(t *testing.T) {
	const rows, cols, length = 2, 3, 60
	before, after := 0, 0
	for seed := range uint64(100) {
		r, start := rand.New(rand.NewPCG(seed, 1)), plantest.Memory{}
		buffers := lists.Tabulate(3, func(i int) *plan.Buffer {
			b := plantest.Buffer(graph.F64, length)
			start.Fill(b, uint64(i), -1, 1)
			return b
		})
		steps := lists.Tabulate(40, func(int) *plan.Step {
			kind := r.IntN(4)
			block := func(b *plan.Buffer, pitch int) plan.View {
				return plan.View{Buffer: b, Offset: max(-pitch, 0) + r.IntN(length-20), Rows: layout.Of(rows, pitch), Cols: layout.Dense(cols)}
			}
			l, order := plantest.Loop(rows, cols, graph.F64), r.Perm(len(buffers))
			x := l.Apply(graph.Add, l.Load(block(buffers[order[0]], []int{10, 10, 3, -7}[kind])), l.Const(float64(kind+r.IntN(20)/19*9)))
			return &plan.Step{Work: l.Store(plan.Each, block(buffers[order[1]], []int{10, 5, 10, 10}[kind]), x)}
		})
		want := playLoops(t, steps, start)
		shared := shareLaunches(slices.Clone(steps), sharer{})
		if !maps.EqualFunc(playLoops(t, shared, start), want, bytes.Equal) {
			t.Fatalf("seed %d: the values have changed", seed)
		}
		before, after = before+len(steps), after+len(shared)
	}
	if after > before*9/10 {
		t.Errorf("%d steps have become %d", before, after)
	}
}
