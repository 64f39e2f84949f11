package codegen_test

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func source(t *testing.T, l *plan.Loop) string {
	t.Helper()
	body, err := codegen.New(l)
	if err != nil {
		t.Fatal(err)
	}
	return body.Struct("Body", codegen.Shape{Width: 8})
}

func TestRunIsContiguousAndAligned(t *testing.T) {
	modes := plantest.Modes
	for _, c := range []struct {
		view plan.View
		want int
	}{
		{plan.View{Rows: modes(5, 16), Cols: modes(16, 1)}, 8},
		{plan.View{Cols: modes(1001, 1)}, 8},
		{plan.View{Rows: modes(2, 3), Cols: modes(3, 1)}, 1},
		{plan.View{Offset: 4, Rows: modes(5, 16), Cols: modes(16, 1)}, 4},
		{plan.View{Offset: 64, Rows: modes(5, -16), Cols: modes(16, 1)}, 8},
		{plan.View{Cols: modes(4, 32, 6, 1)}, 2},
		{plan.View{Offset: 15, Cols: modes(16, -1)}, 1},
	} {
		if got := codegen.Run(c.view, 8); got != c.want {
			t.Errorf("%v has runs of %d, want %d", c.view, got, c.want)
		}
	}
}

func TestApproximatesOnlyWhatRoundingHides(t *testing.T) {
	for _, c := range []struct {
		stores []graph.DType
		then   graph.Op
		want   string
	}{
		{[]graph.DType{graph.BF16}, graph.Neg, "= fast::coarse_tanh("},
		{[]graph.DType{graph.BF16, graph.F16}, graph.Neg, "= fast::tanh("},
		{[]graph.DType{graph.BF16, graph.F32}, graph.Neg, "= tanh("},
		{[]graph.DType{graph.E4M3}, graph.RoundE4M3, "= fast::coarse_tanh("},
		{[]graph.DType{graph.BF16}, graph.Floor, "= tanh("},
	} {
		b := plantest.Loop(2, 8, graph.BF16)
		y := b.Apply(c.then, b.Apply(graph.Tanh, b.Load(b.Matrix(graph.BF16))))
		for _, d := range c.stores {
			b.Store(plan.Each, b.Matrix(d), y)
		}
		if text := source(t, &b.Loop); !strings.Contains(text, c.want) {
			t.Errorf("%s of tanh, stored as %v, lacks %q:\n%s", c.then, c.stores, c.want, text)
		}
	}
}

func TestScalesAreExactBesideAnApproximation(t *testing.T) {
	b := plantest.Loop(2, 8, graph.BF16)
	x := b.Load(b.Matrix(graph.BF16))
	gated := b.Apply(graph.Div, x, b.Apply(graph.Exp, x))
	scale := b.Apply(graph.Div, b.Const(448), b.Load(b.Strided(graph.F32, 0, 0)))
	b.Store(plan.AbsMax, b.Strided(graph.F32, 0, 0), gated)
	text := source(t, b.Store(plan.Each, b.Matrix(graph.E5M2), b.Apply(graph.Mul, gated, scale)))
	if !strings.Contains(text, "r2 = fast::div(r0, r1);") || !strings.Contains(text, "r5 = r3 / r4;") {
		t.Errorf("want the gate approximated and the scale exact:\n%s", text)
	}
}

func TestIndicesAreWideOnlyWhenNeeded(t *testing.T) {
	for rows, want := range map[int]string{1 << 16: "Index = u32", 1<<16 + 1: "Index = u64"} {
		b := plantest.Loop(rows, 1<<15, graph.F32)
		if text := source(t, b.Store(plan.Each, b.Matrix(graph.F32), b.Const(1))); !strings.Contains(text, want) {
			t.Errorf("%d rows lack %q:\n%s", rows, want, text)
		}
	}
}

func TestSourceIgnoresBufferIdentity(t *testing.T) {
	build := func(id int, name string) string {
		b := plantest.Loop(2, 8, graph.F32)
		v := b.Matrix(graph.F32)
		v.Buffer.ID, v.Buffer.Name, v.Buffer.Offset = id, name, id*plan.Align
		return source(t, b.Store(plan.Each, v, b.Const(1)))
	}
	if a, b := build(1, "x"), build(7, "*/ evil"); a != b {
		t.Errorf("equal work has two sources:\n%s\n%s", a, b)
	}
}
