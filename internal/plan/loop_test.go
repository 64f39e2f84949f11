package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

const f64, rows, cols = graph.F64, 6, 8

// features says what a random loop has beside elementwise work and Each stores.
type features struct{ reductions, perRow, columnSums, absMax bool }

// randomLoop has dead instructions, and views that are transposed, reversed, broadcast and of several modes.
func randomLoop(r *rand.Rand, has features) *plan.Loop {
	b := plantest.Loop(rows, cols, f64)
	views := []plan.View{
		b.Matrix(f64), b.Strided(f64, 1, rows), b.Strided(f64, -cols, 1), b.RowVector(f64), plantest.View(f64, 1, nil, nil),
		plantest.View(f64, 2, plantest.Modes(2, 4, 3, 40), plantest.Modes(2, 16, 4, 1)),
	}
	perRow := b.Load(b.ColumnVector(f64))
	x := b.Dropout(b.Apply(graph.Add, perRow, b.Index(plan.Dense(nil, rows, cols))))
	for range 1 + r.IntN(6) {
		y := b.Load(views[r.IntN(len(views))])
		b.Apply(graph.Sin, y)
		x = b.Apply([]graph.Op{graph.Add, graph.Mul, graph.Max}[r.IntN(3)], b.Apply(graph.Tanh, x), y)
		if has.reductions {
			perRow = b.Reduce([]plan.Kind{plan.RowSum, plan.RowMax}[r.IntN(2)], []int{x, y}[r.IntN(2)])
			x = b.Apply(graph.Sub, x, perRow)
		}
	}
	b.Store(plan.Each, b.Strided(f64, 1, rows), x)
	if has.perRow {
		b.Store(plan.PerRow, b.ColumnVector(f64), b.Apply(graph.Neg, perRow))
	}
	if has.columnSums {
		b.Store(plan.ColumnSum, b.RowVector(f64), x)
	}
	if has.absMax {
		b.Store(plan.AbsMax, plantest.View(graph.F32, 1, nil, nil), x)
	}
	return &b.Loop
}

// sameResults checks that some steps, run in order, store what w does.
func sameResults(t *testing.T, w plan.Work, steps ...plan.Work) {
	t.Helper()
	var random philox.State
	want, err := plantest.Eval(w, plantest.Random(w, 1), random, plantest.All)
	if err != nil {
		t.Fatal(err)
	}
	got := plantest.Random(w, 1)
	for _, step := range steps {
		if err := plantest.Run(step, got, random); err != nil {
			t.Fatal(err)
		}
	}
	for b := range want {
		if e, tolerance := want.BufferError(b, got[b]), map[graph.DType]float64{f64: 1e-14, graph.F32: 1e-7}[b.DType]; !(e <= tolerance) {
			t.Fatalf("off by %g\nwant %v\ngot %v", e, w, steps)
		}
	}
}

func TestRewritesKeepResults(t *testing.T) {
	type loops = []*plan.Loop
	everything := features{true, true, true, true}
	unflatten := func(cols, inner int) func(*plan.Loop) loops {
		return func(l *plan.Loop) loops {
			out, ok := l.Flatten().Unflatten(cols, inner)
			if !ok || out.Cols != cols {
				t.Errorf("cannot cut %v at %d and %d", l, cols, inner)
			}
			return loops{out}
		}
	}
	splitReductions := func(most int) func(*plan.Loop) loops {
		return func(l *plan.Loop) loops {
			all := l.Reductions()
			reduce, rest := l.SplitReductions(all[:min(most, len(all))], plantest.Buffer)
			if len(rest.Reductions()) > max(len(all)-most, 0) {
				t.Errorf("reductions are left in %v", rest)
			}
			return loops{reduce, rest}
		}
	}
	splitAbsMax := func(perRow bool) func(*plan.Loop) loops {
		return func(l *plan.Loop) loops {
			partial, totals := l.SplitAbsMax(perRow, plantest.Buffer)
			if partial.Has(plan.AbsMax) {
				t.Errorf("an AbsMax is left in %v", partial)
			}
			return append(loops{partial}, totals...)
		}
	}
	for name, c := range map[string]struct {
		has     features
		rewrite func(*plan.Loop) loops
	}{
		"Explicit":             {everything, func(l *plan.Loop) loops { return loops{l.Explicit()} }},
		"Prune":                {everything, func(l *plan.Loop) loops { return loops{l.Prune(l.Stores[1:]), l.Prune(l.Stores[:1])} }},
		"Flatten":              {features{perRow: true, absMax: true}, func(l *plan.Loop) loops { return loops{l.Flatten()} }},
		"Unflatten":            {features{absMax: true}, unflatten(4, 1)},
		"Unflatten down":       {features{}, unflatten(rows, cols)},
		"Transpose":            {features{absMax: true}, func(l *plan.Loop) loops { return loops{l.Transpose()} }},
		"Unroll":               {features{reductions: true, perRow: true}, func(l *plan.Loop) loops { return loops{l.Unroll()} }},
		"SplitPerRow":          {features{perRow: true, columnSums: true, absMax: true}, (*plan.Loop).SplitPerRow},
		"SplitReductions":      {everything, splitReductions(100)},
		"SplitReductions once": {everything, splitReductions(1)},
		"SplitAbsMax":          {everything, splitAbsMax(false)},
		"SplitAbsMax per row":  {everything, splitAbsMax(true)},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(40) {
				l := randomLoop(rand.New(rand.NewPCG(seed, 1)), c.has)
				before := l.String()
				var steps []plan.Work
				for _, step := range c.rewrite(l) {
					steps = append(steps, step)
				}
				if l.String() != before {
					t.Fatalf("the loop was changed from %s to %v", before, l)
				}
				sameResults(t, l, steps...)
			}
		})
	}
}

// The test does the back end's part, which is to sum each half of the rows into its own row of the temporary.
func TestSplitColumnSums(t *testing.T) {
	b := plantest.Loop(rows, cols, f64)
	l := b.Store(plan.ColumnSum, b.RowVector(f64), b.Load(b.Matrix(f64)))
	partial, total := l.SplitColumnSums(2, plantest.Buffer)
	var steps []plan.Work
	for part := range 2 {
		half := partial.Clone()
		half.Rows = rows / 2
		half.Instrs[0].View.Offset, half.Stores[0].View.Offset = part*half.Rows*cols, part*cols
		steps = append(steps, half)
	}
	sameResults(t, l, append(steps, total)...)
}

func TestSplitPerRowUpdatesLast(t *testing.T) {
	for _, cols := range []int{1, cols} {
		b := plantest.Loop(rows, cols, f64)
		state := b.ColumnVector(f64)
		old := b.Load(state)
		b.Store(plan.PerRow, state, b.Apply(graph.Neg, old))
		l := b.Store(plan.Each, b.Matrix(f64), old)
		var steps []plan.Work
		for _, part := range l.SplitPerRow() {
			if steps = append(steps, part); part.Has(plan.PerRow) {
				t.Errorf("a PerRow store is left in %v", part)
			}
		}
		sameResults(t, l, steps...)
	}
}

func TestInlineRunsAnEpilogueOnRowSums(t *testing.T) {
	const k = 5
	e := plantest.Loop(rows, cols, f64)
	x := e.Dropout(e.Apply(graph.Add, e.Accumulator(), e.Load(e.RowVector(f64))))
	e.Store(plan.AbsMax, plantest.View(graph.F32, 0, nil, nil), x)
	left, right := plantest.Dense(f64, rows, k), plantest.Dense(f64, cols, k)
	gemm := plantest.GEMM(plan.Matrix{View: left}, plan.Matrix{View: right.Transpose()}, e.Store(plan.Each, e.Strided(f64, 1, rows), x))

	b := plantest.Loop(rows*cols, k, f64)
	left.Rows, right.Rows = plantest.Modes(rows, k, cols, 0), plantest.Modes(rows, 0, cols, k)
	b.Inline(gemm.Epilogue.Flatten().Transpose(), b.Reduce(plan.RowSum, b.Apply(graph.Mul, b.Load(left), b.Load(right))))
	sameResults(t, gemm, &b.Loop)
}

func TestUnflattenRefusesToCutAMode(t *testing.T) {
	b := plantest.Loop(rows, cols, f64)
	if out, ok := b.Store(plan.Each, b.Strided(f64, 1, rows), b.Const(1)).Flatten().Unflatten(3, 1); ok {
		t.Errorf("got %v", out)
	}
}

func TestAnalyses(t *testing.T) {
	b := plantest.Loop(rows, cols, f64)
	one := b.Apply(graph.Add, b.Const(1), b.Load(plantest.View(f64, 0, nil, nil)))
	draw := b.Add(plan.Instr{Kind: plan.Uniform})
	x := b.Apply(graph.Mul, b.Accumulator(), one)
	bias := b.Load(b.RowVector(f64))
	most, total := b.Reduce(plan.RowMax, x), b.Reduce(plan.RowSum, bias)
	second := b.Reduce(plan.RowSum, b.Apply(graph.Sub, x, most))
	l := b.Store(plan.PerRow, b.ColumnVector(f64), second)

	varies, scalars, stages, accumulated := l.Varies(), l.Scalars(), l.Stages(), l.DependsOn(plan.Instr.IsAccumulator)
	for i, want := range map[int]string{
		one: "0 true 0 false", draw: "0 false 0 false", x: "3 false 0 true", bias: "2 false 0 false",
		most: "1 false 1 true", total: "0 false 1 false", second: "1 false 2 true",
	} {
		if got := fmt.Sprint(varies[i], scalars[i], stages[i], accumulated[i]); got != want {
			t.Errorf("r%d = %v has the axes, scalarness, stage and dependence %s, want %s", i, l.Instrs[i], got, want)
		}
	}
	if !slices.Equal(l.Reductions(), []int{most, total, second}) || !slices.Equal(l.Draws(), []int{draw}) {
		t.Errorf("the reductions are %v and the draws %v in %v", l.Reductions(), l.Draws(), l)
	}
	if pruned := l.Prune(l.Stores); len(pruned.Instrs) != len(l.Instrs)-3 {
		t.Errorf("want the draw, the bias and its sum pruned from %v", pruned)
	}
}
