package lower_test

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestOddHeadsAreWidened(t *testing.T) {
	g, err := graph.Differentiate(mustParse(t, `q = input() type=f32[2,4,6,5]
		k = input() type=f32[2,2,7,5]
		v = input() type=f32[2,2,7,3]
		y, lse = attention(q, k, v, fill(type=f32[] value=0.4), fill(type=f32[2,4,6,7] value=0))
		dq, dk, dv = grad(y, tanh(y), q, k, v) count=1
		return y, dq, dk, dv`))
	if err != nil {
		t.Fatal(err)
	}
	p := mustLower(t, g, plan.Options{Target: aligning{cpu.Open().Target()}})
	var dims [][2]int
	for _, s := range p.Steps {
		switch w := s.Work.(type) {
		case *plan.Attention:
			dims = append(dims, [2]int{w.Dim, w.ValueDim})
		case *plan.AttentionGrad:
			dims = append(dims, [2]int{w.Dim, w.ValueDim})
		}
	}
	if want := [2]int{8, 4}; len(dims) != 2 || dims[0] != want || dims[1] != want {
		t.Errorf("want both passes with heads of %v, got\n%v", want, p)
	}
	if err := withInputs(g).Check(cpu.Open(), p, 1e-5); err != nil {
		t.Error(err)
	}
}
