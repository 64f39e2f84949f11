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

// With many rows, the zeros go into the weights, and no step copies an activation.
func TestProjectionsMakeWideHeads(t *testing.T) {
	const rows = 48
	g, err := graph.Differentiate(mustParse(t, `x = input() type=f32[48,8]
		w = input() type=f32[8,30]
		bias = input() type=f32[1,30]
		u = input() type=f32[10,8]
		qkv = reshape(add(matmul(x, w), broadcast(bias type=f32[48,30])) type=f32[2,24,6,5])
		heads = transpose(qkv axes=(0,2,1,3))
		q = slice(heads type=f32[2,2,24,5] start=(0,0,0,0) step=(1,1,1,1))
		k = slice(heads type=f32[2,2,24,5] start=(0,2,0,0) step=(1,1,1,1))
		v = slice(heads type=f32[2,2,24,5] start=(0,4,0,0) step=(1,1,1,1))
		o, lse = attention(q, k, v, fill(type=f32[] value=0.4), fill(type=f32[2,2,24,24] value=0))
		y = matmul(reshape(transpose(o axes=(0,2,1,3)) type=f32[48,10]), u)
		dy = input() type=f32[48,8]
		do = transpose(reshape(matmul(dy, transpose(u axes=(1,0))) type=f32[2,24,2,5]) axes=(0,2,1,3))
		dq, dk, dv = attention_grad(q, k, v, fill(type=f32[] value=0.4), fill(type=f32[2,2,24,24] value=0), o, lse, do)
		dqkv = reshape(transpose(concat(dq, dk, dv axes=(1)) axes=(0,2,1,3)) type=f32[48,30])
		return y, matmul(dqkv, transpose(w axes=(1,0))), matmul(transpose(x axes=(1,0)), dqkv), reduce_sum(dqkv axes=(0))`))
	if err != nil {
		t.Fatal(err)
	}
	p := mustLower(t, g, plan.Options{Target: aligning{cpu.Open().Target()}})
	for _, s := range p.Steps {
		if l, ok := s.Work.(*plan.Loop); ok && !l.Has(plan.ColumnSum) && l.Rows*l.Cols >= rows*10 {
			t.Errorf("step %s copies an activation, in\n%v", s.Name, p)
		}
	}
	if err := withInputs(g).Check(cpu.Open(), p, 1e-5); err != nil {
		t.Error(err)
	}
}
