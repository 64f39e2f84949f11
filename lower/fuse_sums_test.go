package lower_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestBiasGradientJoinsTheWeights(t *testing.T) {
	const head = `x = input() type=f32[16,32]
		dy = input() type=f32[16,24]
		db = reduce_sum(dy axes=(0))
		`
	for name, c := range map[string]struct{ text, steps, sum string }{
		"right operand": {"return matmul(transpose(x axes=(1,0)), dy), db", "matmul", " sumB="},
		"left operand":  {"return db, matmul(transpose(dy axes=(1,0)), x)", "matmul", " sumA="},
		"with a reader": {"return exp(db), matmul(transpose(x axes=(1,0)), dy)", "matmul elementwise", " sumB="},
		"along M":       {"return matmul(dy, input(type=f32[24,8])), db", "reduction matmul", ""},
		"other rows": {"return matmul(input(type=f32[4,8]), slice(dy type=f32[8,24] start=(0,0) step=(1,1))), db",
			"reduction matmul", ""},
		"needed by the GEMM": {"return mul(matmul(transpose(x axes=(1,0)), dy), broadcast(db type=f32[32,24]))", "reduction matmul", ""},
	} {
		t.Run(name, func(t *testing.T) {
			p := mustLower(t, mustParse(t, head+c.text), plan.Options{Target: eager{}})
			if text := p.String(); stepNames(p) != c.steps || strings.Contains(text, " sumA=") != (c.sum == " sumA=") || strings.Contains(text, " sumB=") != (c.sum == " sumB=") {
				t.Errorf("want steps %q with %q, got\n%v", c.steps, c.sum, p)
			}
		})
	}
}

// A GEMM whose epilogue reads a late result waits for it, and the steps beside that result keep their turn.
func TestLateEpilogueHoldsNothingElseBack(t *testing.T) {
	g := mustParse(t, operands+`early = matmul(dy, u)
		h = matmul(x, w)
		beside = matmul(transpose(h axes=(1,0)), dy)
		late = reduce_sum(matmul(h, w) axes=(0))
		return beside, add(early, broadcast(late type=f32[16,32]))`)
	p := mustLower(t, g, plan.Options{})
	if beside, ok := p.Steps[1].Work.(*plan.GEMM); !ok || beside.M != 32 {
		t.Errorf("want the second step to be the transposed product, got\n%v", p)
	}
}

// shy takes no row reduction in an epilogue.
type shy struct{ eager }

func (shy) CanFuse(w plan.Work) error {
	if g, ok := w.(*plan.GEMM); ok && len(g.Epilogue.Reductions()) > 0 {
		return errors.New("no")
	}
	return nil
}

func TestNormJoinsItsOperandsGEMM(t *testing.T) {
	const head = operands + `h = add(matmul(x, w), dy)
		y = mul(h, broadcast(rsqrt(reduce_sum(mul(h, h) axes=(1))) type=f32[16,32]))
		`
	for name, c := range map[string]struct {
		text, steps string
		target      plan.Target
	}{
		"taken":            {"return y", "matmul", eager{}},
		"with its operand": {"return h, matmul(y, u)", "matmul matmul", eager{}},
		"declined":         {"return y", "matmul reduction", shy{}},
		"with column sums": {"return y, reduce_sum(y axes=(0))", "matmul reduction", eager{}},
	} {
		t.Run(name, func(t *testing.T) {
			p := mustLower(t, mustParse(t, head+c.text), plan.Options{Target: c.target})
			if first := p.Steps[0]; stepNames(p) != c.steps || len(first.Declined) > 0 || len(first.Work.(*plan.GEMM).Epilogue.Instrs) < 3 {
				t.Errorf("want steps %q, and the sum in the epilogue; got\n%v", c.steps, p)
			}
		})
	}
}
