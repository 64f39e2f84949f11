package lower_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/lower"
)

// chain returns n values, each computed from the one before.
func chain(n int) string {
	text, names := "y0 = sin(x)\n", []string{"y0"}
	for i := 1; i < n; i++ {
		text, names = text+fmt.Sprintf("y%d = sin(y%d)\n", i, i-1), append(names, fmt.Sprint("y", i))
	}
	return text + "return " + strings.Join(names, ", ")
}

func TestThePlanSaysWhichConditionFailed(t *testing.T) {
	declines := plan.Options{Target: wary{cpu.Open().Target()}}
	cases := map[string]struct {
		text, with string // the graph, and the step that refuses
		opts       plan.Options
	}{
		"fusible kernel": {text: "return exp(gather(x, convert(iota(type=f32[4] axes=(0)) type=i64[4]) axes=(0)))", with: "gather"},
		"padding":        {text: "return pad(exp(x) type=f32[18,32] start=(1,0) step=(1,1))", with: "elementwise"},
		"compute type":   {text: "return exp(convert(x type=f64[16,32]))", with: "elementwise"},
		"run-invariant": {
			text: current("q", "input() type=f32[16,32]") + "return add(q, dy)", with: "quantize",
			opts: plan.Options{Inputs: []plan.Param{5: {Resident: true, Invariant: true}}, Outputs: make([]plan.Param, 1)},
		},
		"registers":        {text: chain(17), with: "elementwise"},
		"one writer":       {text: "return exp(concat(sin(x), cos(dy) axes=(1)))", with: "elementwise"},
		"conversion":       {text: "return convert(convert(x type=bool[16,32]) type=f32[16,32])", with: "elementwise"},
		"global reduction": {text: "return sub(x, broadcast(reduce_sum(x axes=(0)) type=f32[16,32]))", with: "reduction"},
		"GEMM operand":     {text: "y = matmul(w, u)\nreturn add(y, matmul(w, y))", with: "matmul"},
		"epilogue":         {text: "return softmax(matmul(x, w) axes=(1))", with: "matmul"},
		"statistics": {
			text: "y = conv2d(reshape(x type=f32[2,4,8,8]), reshape(dy type=f32[32,4,2,2]) stencil=(2,2)(1,1)(1,1)(0,0)(0,0))\nreturn reduce_sum(y axes=(0,2,3))",
			with: "conv_nhwc", opts: plan.Options{Target: convolving{cpu.Open().Target(), isPlainForward}, Inputs: make([]plan.Param, 5), Outputs: make([]plan.Param, 1)},
		},
		"two GEMMs": {
			text: "y = matmul(x, w)\nreturn mul(y, matmul(x, u)), add(y, matmul(x, input(type=f32[32,32])))", with: "matmul",
		},
		"grid":             {text: "y = exp(x)\nreturn y, sin(slice(y type=f32[3,32] start=(0,0) step=(1,1)))", with: "elementwise"},
		"rows":             {text: "y = exp(transpose(input(type=f32[6,4]) axes=(1,0)))\nreturn y, reduce_sum(reshape(y type=f32[6,4]) axes=(1))", with: "elementwise"},
		"transposed codes": {text: inBlocks("q", 16, 64, 1) + "return q_codes, transpose(q_codes axes=(1,0))", with: "quantize"},
		"same point":       {text: "y = exp(w)\nreturn y, add(y, transpose(y axes=(1,0)))", with: "elementwise"},
		"update in place": {
			text: "return u, exp(transpose(w axes=(1,0)))", with: "elementwise", opts: plan.Options{InPlace: map[int]int{0: 2}},
		},
		"target's dual GEMM": {text: "return mul(matmul(x, w), matmul(x, u))", with: "matmul", opts: declines},
		"target's epilogue":  {text: "return exp(matmul(x, w))", with: "matmul", opts: declines},
		"acyclic":            {text: "y = exp(x)\nreturn y, add(y, gather(y, convert(iota(type=f32[16] axes=(0)) type=i64[16]) axes=(0)))", with: "elementwise"},
	}
	for name, reason := range lower.Conditions() {
		t.Run(name, func(t *testing.T) {
			c, ok := cases[name]
			if !ok {
				t.Fatal("no case fails this condition")
			}
			g := mustParse(t, operands+c.text)
			p := mustLower(t, g, c.opts)
			if want := fmt.Sprintf("not fused with %s (%s): %s\n", c.with, name, reason); !strings.Contains(p.String(), want) {
				t.Errorf("want %q in\n%v", want, p)
			}
			if c.opts.Inputs == nil && c.opts.InPlace == nil {
				if err := withInputs(g).Check(cpu.Open(), p, 1e-4); err != nil {
					t.Error(err)
				}
			}
		})
	}
}

func TestManyProducersGiveOneReason(t *testing.T) {
	g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		var parts []*graph.Value
		for range 100 {
			parts = append(parts, b.Op(graph.Sin, b.Input(graph.Type{DType: graph.F32, Shape: graph.Shape{8}})))
		}
		return []*graph.Value{b.Op(graph.Exp, b.Concat(0, parts...))}
	})
	if err != nil {
		t.Fatal(err)
	}
	var reasons []string
	for _, s := range mustLower(t, g, plan.Options{}).Steps {
		reasons = append(reasons, s.Unfused...)
	}
	if want := "elementwise (one writer): " + lower.Conditions()["one writer"]; !slices.Equal(reasons, []string{want}) {
		t.Errorf("got %q, want only %q", reasons, want)
	}
}
