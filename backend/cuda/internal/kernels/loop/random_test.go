package loop

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// randomView lays the axes out in any order, with gaps, reversals and, if allowed, broadcasts.
func randomView(r *rand.Rand, d graph.DType, rows, cols []int, broadcast bool) plan.View {
	sizes := slices.Concat(rows, cols)
	order := r.Perm(len(sizes))
	if r.IntN(2) == 0 {
		slices.Sort(order)
	}
	modes, stride := make(layout.Layout, len(sizes)), 1
	for _, axis := range slices.Backward(order) {
		modes[axis].Size = sizes[axis]
		if broadcast && r.IntN(6) == 0 {
			continue
		}
		modes[axis].Stride = stride * pick(r, 1, 1, 1, 1, 1, 1, 1, -1)
		stride *= sizes[axis] + pick(r, 0, 0, 0, 0, 1, 8)
	}
	return plantest.View(d, pick(r, 0, 0, 0, 1, 2, 8), modes[:len(rows)].Coalesce(), modes[len(rows):].Coalesce())
}

// randomLoop mixes views, reductions and kinds of store. Its values are positive, so no sum cancels.
func randomLoop(r *rand.Rand) *plan.Loop {
	var rows, cols []int
	for rows == nil || graph.Shape(rows).Len()*graph.Shape(cols).Len() > 200_000 {
		axis := func() int { return pick(r, 1, 1, 2, 3, 4, 8, 16, 17, 40, 96, 250, 1024, 2200) }
		rows, cols = []int{axis(), axis()}, []int{axis(), axis()}
	}
	d := pick(r, bf16, bf16, f16, f32, f64)
	b := plantest.Loop(graph.Shape(rows).Len(), graph.Shape(cols).Len(), d)
	load := func() int { return b.Apply(graph.Abs, b.Load(randomView(r, d, rows, cols, true))) }
	x := b.Apply(graph.Add, load(), load())
	if r.IntN(3) == 0 {
		x = b.Dropout(x)
	}
	for range r.IntN(3) {
		reduced := pick(r, b.Mean, func(x int) int { return b.Reduce(plan.RowMax, x) })(x)
		if r.IntN(2) == 0 {
			b.Store(plan.PerRow, randomView(r, d, rows, nil, false), reduced)
		}
		x = b.Apply(graph.Add, x, reduced)
	}
	sums := r.IntN(2) == 0
	if sums {
		b.Store(plan.ColumnSum, randomView(r, b.Compute, nil, cols, false), x)
	}
	if !sums || r.IntN(2) == 0 {
		b.Store(plan.Each, randomView(r, d, rows, cols, false), x)
	}
	if r.IntN(4) == 0 {
		b.Store(plan.AbsMax, scalar(), x)
	}
	return &b.Loop
}

func randomLoops(n int) loops {
	steps := loops{}
	for seed := range n {
		steps[fmt.Sprint("seed ", seed)] = randomLoop(rand.New(rand.NewPCG(uint64(seed), 1)))
	}
	return steps
}

func TestRandomLoops(t *testing.T) { cases(randomLoops(120)).Check(t) }

// A block must be whole warps, since its threads shuffle and meet.
func TestBlocksAreWholeWarps(t *testing.T) {
	for _, recipe := range cases(randomLoops(3000)).Recipes(t, kerneltest.H100) {
		for _, l := range recipe.Launches {
			if threads := l.Block[0]; threads == 0 || threads%arch.WarpSize != 0 || threads > maxThreads || l.Grid[0] < 1 {
				t.Fatalf("%d blocks of %d threads:\n%s", l.Grid[0], threads, l.Source)
			}
		}
	}
}

// Few random loops suit patches, so these are sought out.
func TestRandomPatches(t *testing.T) {
	steps := randomLoops(4000)
	maps.DeleteFunc(steps, func(_ string, l *plan.Loop) bool {
		_, ok := patched(l)
		return !ok
	})
	if len(steps) < 5 {
		t.Fatalf("only %d loops run in patches", len(steps))
	}
	cases(steps).Check(t)
}
