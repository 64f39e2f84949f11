package graph_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
)

func TestQuantizationInText(t *testing.T) {
	const (
		x     = "x = watch(const(type=f32[2,2] data=(1,-2,0.3,4)))\none = fill() type=f32[1] value=1\n"
		scale = x + "s = scale_for(abs_max(x), one) format=e4m3\nq = quantize(x, s) format=e4m3\n"
		block = "x = fill() type=f32[32,1] value=500\n"
	)
	for name, c := range map[string]struct {
		text string
		want []float64
	}{
		"scale":                   {scale + "return s", []float64{112}},
		"codes":                   {scale + "return q", []float64{112, -224, 32, 448}},
		"margin":                  {x + "return scale_for(abs_max(x), one format=e5m2 count=2 round_down=true)", []float64{2048}},
		"codes are rounded again": {x + "return dequantize(x, fill(type=f32[1] value=2) format=e5m2)", []float64{2, -4, 0.625, 8}},
		"gradient": {scale + "y = dequantize(q, div(one, s)) format=e4m3\nreturn grad(y, fill(type=f32[2,2] value=3), x count=1)",
			[]float64{3, 3, 3, 3}},
		"a scale for each row": {x + "return quantize(x, div(fill(type=f32[2,1] value=8), abs_max(x axes=(1))) format=e4m3)", []float64{4, -8, 0.625, 8}},
		"finite maximum":       {"return abs_max(finite_abs(const(type=f32[4] data=(NaN,-3,-Inf,2))))", []float64{3}},
		"block":                {block + "return block_scale(x format=e4m3 axes=(0))", []float64{2}},
		"OCP block":            {block + "return block_scale(x format=e4m3 axes=(0) round_down=true)", []float64{1}},
		"float32 scale":        {"x = const() type=f32[1] data=(3)\nreturn scale_for(x, x format=e4m3)", []float64{float64(float32(448.0 / 3))}},
	} {
		g := mustParse(t, c.text)
		if got := mustEval(t, g)[0]; !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
		checkRoundTrip(t, g)
	}
}

func TestQuantizationRejectsBadOperands(t *testing.T) {
	const head = "fusegraph 1\nx = input() type=f32[64,48]\ns = input() type=f32[1]\nreturn "
	for call, want := range map[string]string{
		"quantize(x, s)":                        "want the format e4m3 or e5m2",
		"quantize(x, s format=e8m0)":            "e4m3",
		"quantize(s, x format=e4m3)":            "takes a scale of type f32[1], got f32[64,48]",
		"dequantize(x, s format=e4m3 axes=(0))": "takes a scale of type f32[2,48], got f32[1]",
		"block_scale(x format=e4m3 axes=(1))":   "axis 1 of f32[64,48], whose size 48 is not a multiple of 32",
		"block_scale(x format=e4m3 axes=(2))":   "want ascending axes",
		"block_scale(x format=e4m3)":            "got 0 axes",
		"scale_for(s, s format=e4m3 count=-1)":  "the margin is -1",
		"abs_max(convert(x type=i32[64,48]))":   "want a floating-point tensor",
		"convert(x type=e4m3[64,48])":           "cannot have the element type e4m3",
	} {
		if _, err := graph.Parse(head + call); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", call, err, want)
		}
	}
}

func TestEveryDequantizeDecomposesIntoTheCanonicalOne(t *testing.T) {
	const x = "x = add(iota(type=f32[2,64] axes=(1)), fill(type=f32[2,64] value=0.3))\nreturn "
	for name, call := range map[string]string{
		"one descale": "dequantize(x, const(type=f32[1] data=(3)) format=e4m3)",
		"rows":        "dequantize(round_e5m2(x), const(type=f32[2,1] data=(3,5)) format=e4m3)",
		"elements":    "dequantize(x, x format=e5m2)",
		"blocks":      "dequantize(x, const(type=f32[2,2] data=(1,3,5,9)) format=e4m3 axes=(1))",
	} {
		g := mustParse(t, x+call)
		legal, err := graph.Expand(g, (*graph.Node).CanonicalDequantize)
		if err != nil {
			t.Fatal(err)
		}
		if !legal.Outputs[0].Node.CanonicalDequantize() || !slices.Equal(mustEval(t, legal)[0], mustEval(t, g)[0]) {
			t.Errorf("%s: got\n%v", name, legal)
		}
	}
	scalar := mustParse(t, "return dequantize(fill(type=f32[] value=0.3), fill(type=f32[1] value=2) format=e5m2)")
	if got := mustEval(t, scalar)[0]; !slices.Equal(got, []float64{0.625}) {
		t.Errorf("a scalar gives %v, want 0.625", got)
	}
}
