package graph_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
)

func TestMeanings(t *testing.T) {
	const (
		z      = "z = const() type=f64[4] data=(-3,-1,1,2)\n"
		image  = "x = const() type=f64[1,1,3,3] data=(1,2,3,4,5,6,7,8,9)\n"
		zeros  = "q = fill() type=f64[1,1,4,1]\nv = const() type=f64[1,1,4,1] data=(0,1,2,3)\n"
		attend = "o, lse = attention(q, q, v, fill(type=f64[] value=1), fill(type=f64[1,1,4,4])) "
	)
	inf := math.Inf(1)
	for name, c := range map[string]struct {
		text string
		want []float64
	}{
		"silu":      {z + "return activate(z act=silu)", []float64{-0.1422776, -0.2689414, 0.7310586, 1.7615942}},
		"gelu tanh": {z + "return activate(z act=gelu_tanh)", []float64{-0.0036374, -0.1588080, 0.8411920, 1.9545977}},
		"gelu erf":  {z + "return activate(z act=gelu_erf)", []float64{-0.0040497, -0.1586553, 0.8413447, 1.9544997}},
		"downgrade": {z + "return dropout(z p=0.75 downgrade=true)", []float64{-0.75, -0.25, 0.25, 0.5}},
		"drop all":  {z + "return dropout(z p=1 training=true)", []float64{0, 0, 0, 0}},
		"empty softmax row": {"x = const() type=f64[2,2] data=(-Inf,-Inf,200,-Inf)\nreturn softmax(x axes=(1))",
			[]float64{0, 0, 1, 0}},
		"window":     {zeros + attend + "window=(1,0)\nreturn o", []float64{0, 0.5, 1.5, 2.5}},
		"window lse": {zeros + attend + "window=(1,0)\nreturn lse", []float64{0, math.Ln2, math.Ln2, math.Ln2}},
		"window dv": {zeros + "w = watch(v)\n" + strings.Replace(attend, "q, v", "q, w", 1) +
			"window=(1,0)\nreturn grad(o, fill(type=f64[1,1,4,1] value=1), w count=1)", []float64{1.5, 1, 1, 0.5}},
		"empty rows": {zeros + attend + "window=(-1,0,-2)\nreturn o", []float64{0, 0, 0, 0.5}},
		"band": {"return band(type=f64[2,5] value=-Inf window=(1,0,3))",
			[]float64{-inf, -inf, 0, 0, -inf, -inf, -inf, -inf, 0, 0}},
		"widest right side": {"return band(type=f64[1,3] value=-Inf window=(1,9223372036854775807,2))", []float64{-inf, 0, 0}},
		"widest left side":  {"return band(type=f64[3,1] value=-Inf window=(9223372036854775807,1,-2))", []float64{-inf, 0, 0}},
		"convolution": {image + "return conv2d(x, const(type=f64[1,1,2,2] data=(1,0,0,10)) stencil=(2,2)(2,2)(1,1)(1,1)(0,0))",
			[]float64{10, 30, 70, 95}},
		"first maximum": {"x = watch(const(type=f64[2,2] data=(1,5,5,5)))\ny = max_pool(x) stencil=(2,2)(2,2)(1,1)(0,0)(0,0)\n" +
			"return grad(y, fill(type=f64[1,1] value=1), x count=1)", []float64{0, 1, 0, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			got := mustEval(t, mustParse(t, c.text))[0]
			if !slices.EqualFunc(got, c.want, func(a, b float64) bool { return a == b || math.Abs(a-b) < 1e-7 }) {
				t.Fatalf("got %v, want %v", got, c.want)
			}
		})
	}
}

func TestEvalRejectsBadInputs(t *testing.T) {
	g := mustParse(t, "x = input() type=f32[2] \"table\"\ni = input() type=i64[1]\nreturn gather(x, i axes=(0))")
	for want, inputs := range map[string][][]float64{
		"want 2 inputs":             {{1, 2}},
		`"table"`:                   {{1}, {0}},
		"index 2 is outside [0, 2)": {{1, 2}, {2}},
	} {
		if _, err := graph.Eval(g, inputs, 0, 0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestVerifyFindsDamage(t *testing.T) {
	for want, damage := range map[string]func(g *graph.Graph){
		"before it is defined": func(g *graph.Graph) { slices.Reverse(g.Nodes) },
		"want results":         func(g *graph.Graph) { g.Nodes[0].Out[0].Shape = graph.Shape{3} },
		"takes no attribute":   func(g *graph.Graph) { g.Nodes[0].Attrs = &graph.Attrs{Count: 1} },
		"not a value":          func(g *graph.Graph) { g.Nodes = g.Nodes[:1] },
	} {
		g := mustParse(t, "x = input() type=f32[2]\nreturn sin(exp(x))")
		if err := graph.Verify(g); err != nil {
			t.Fatal(err)
		}
		if damage(g); graph.Verify(g) == nil || !strings.Contains(graph.Verify(g).Error(), want) {
			t.Errorf("got %v, want an error with %q", graph.Verify(g), want)
		}
	}
}
