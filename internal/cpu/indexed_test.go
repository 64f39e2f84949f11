package cpu

import (
	"bytes"
	"errors"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func indexedSteps(x plan.Indexed) []plan.Work {
	return []plan.Work{&plan.Gather{Indexed: x}, &plan.Scatter{Indexed: x}, &plan.Overwrite{Indexed: x}}
}

func TestIndexedSteps(t *testing.T) {
	eachCase(t, 60, func(t *testing.T, d dice) {
		outer, size, count, inner := 1+d.IntN(2), pick(d, 1, 7, 40), pick(d, 1, 9, 50), pick(d, 1, 5, 64, 1100)
		compute := d.compute()
		for _, w := range indexedSteps(plantest.Indexed(outer, size, count, inner, d.storage(compute), d.storage(compute))) {
			check(t, w, compute, plantest.Random(w, d.Uint64()))
		}
	})
}

func TestBadIndexFailsAndTouchesNothing(t *testing.T) {
	for _, index := range []float64{-2, 4} {
		for _, w := range indexedSteps(plantest.Indexed(1, 4, 3, 2, graph.F32, graph.F32)) {
			p, in := plantest.PlanOf(w), plantest.Random(w, 1)
			in.Tensor(p.Params[1]).Set(2, index)
			in.Fill(p.Params[2], 2, 1, 2)
			before := bytes.Clone(in[p.Params[2]])
			var bad *plan.IndexError
			if err := compiled(t, p).Run(hostArgs(p, in), random); !errors.As(err, &bad) || bad.Index != int64(index) || bad.Step != p.Steps[0] {
				t.Errorf("%v with index %v: got error %v", w, index, err)
			}
			if !bytes.Equal(before, in[p.Params[2]]) {
				t.Errorf("%v wrote its result", w)
			}
		}
	}
}

func compiled(t testing.TB, p *plan.Plan) target.Executable {
	t.Helper()
	e, err := Open().Compile(p)
	must(t, err)
	t.Cleanup(func() { must(t, e.Close()) })
	return e
}

func hostArgs(p *plan.Plan, m plantest.Memory) (args []target.Arg) {
	for _, b := range p.Params {
		args = append(args, target.Arg{Host: m[b]})
	}
	return args
}
