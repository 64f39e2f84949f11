package lower_test

import (
	"testing"

	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestAGEMMFindsTheRowMaximaOfACastThatIsAlsoTransposed(t *testing.T) {
	head := xw + `h = tanh(matmul(x, w))
		scale = scale_for(abs_max(finite_abs(h) axes=(1)), fill(type=f32[16,1] value=1)) format=e4m3
		codes = quantize(h, scale) format=e4m3
		rows = dequantize(codes, div(fill(type=f32[16,1] value=1), scale)) format=e4m3
		` + current("u", "input() type=f32[48,16]") + current("v", "input() type=f32[16,16]")
	const both = "return matmul(rows, u), matmul(transpose(codes axes=(1,0)), v)"
	for name, c := range map[string]struct {
		text   string
		target plan.Target
		finds  bool
	}{
		"both ways": {both, eager{}, true},
		"one way":   {"return matmul(rows, u)", eager{}, false},
		"declined":  {both, shy{}, false},
	} {
		t.Run(name, func(t *testing.T) {
			p := mustLower(t, mustParse(t, head+c.text), plan.Options{Target: c.target})
			if e := gemms(p)[0].Epilogue; e.Has(plan.PerRow) != c.finds || len(e.StoresOf(plan.Each)) != 1 {
				t.Errorf("want the maxima in the first epilogue: %t; got\n%v", c.finds, p)
			}
		})
	}
}
