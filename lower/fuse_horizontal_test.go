package lower

import (
	"errors"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// answering is a target that gives one answer to every fusion.
type answering struct {
	plan.Target
	answer error
}

func (a answering) CanFuse(plan.Work) error { return a.answer }

func TestOnlyIndependentLoopsShareAStep(t *testing.T) {
	buffer := func(class plan.StorageClass) *plan.Buffer {
		return &plan.Buffer{DType: graph.F32, Len: 4, Class: class}
	}
	copying := func(from, to *plan.Buffer) *plan.Step {
		l := plantest.Loop(2, 2, graph.F32)
		return &plan.Step{Work: l.Store(plan.Each, plan.Dense(to, 2, 2), l.Load(plan.Dense(from, 2, 2)))}
	}
	reducing := func(from, to *plan.Buffer) *plan.Step {
		l := plantest.Loop(2, 2, graph.F32)
		return &plan.Step{Work: l.Store(plan.Each, plan.Dense(to, 2, 2), l.Reduce(plan.RowMax, l.Load(plan.Dense(from, 2, 2))))}
	}
	in, a, b, c := buffer(plan.Input), buffer(plan.InOut), buffer(plan.InOut), buffer(plan.InOut)
	out, x, y := buffer(plan.Output), buffer(plan.Arena), buffer(plan.Arena)
	for name, test := range map[string]struct {
		steps []*plan.Step
		want  []int // the loops in each step
	}{
		"a shared input":               {[]*plan.Step{copying(in, a), copying(in, b), copying(in, out)}, []int{3}},
		"no update to start with":      {[]*plan.Step{copying(in, out), copying(in, a), copying(in, b)}, []int{1, 2}},
		"a result that is read":        {[]*plan.Step{copying(in, a), copying(in, b), copying(a, c)}, []int{2, 1}},
		"an input that is overwritten": {[]*plan.Step{copying(a, b), copying(in, a)}, []int{1, 1}},
		"a result written twice":       {[]*plan.Step{copying(in, a), copying(in, a)}, []int{1, 1}},
		"an update and a reduction":    {[]*plan.Step{copying(in, a), reducing(in, b)}, []int{1, 1}},
		"an update and a temporary":    {[]*plan.Step{copying(in, a), copying(in, x)}, []int{1, 1}},
		"three reductions":             {[]*plan.Step{reducing(in, x), reducing(in, y), reducing(in, out)}, []int{2, 1}},
		"a reduction of a reduction":   {[]*plan.Step{reducing(in, x), reducing(x, y), reducing(x, out)}, []int{1, 2}},
	} {
		var got []int
		for _, s := range fuseHorizontally(test.steps, answering{}) {
			if h, ok := s.Work.(*plan.Horizontal); ok {
				got = append(got, len(h.Loops))
			} else {
				got = append(got, 1)
			}
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("with %s, the steps hold %v loops, want %v", name, got, test.want)
		}
		if declined := fuseHorizontally(test.steps, answering{answer: errors.New("no")}); !slices.Equal(declined, test.steps) {
			t.Errorf("with %s, a target that declines gets other steps", name)
		}
	}
}
