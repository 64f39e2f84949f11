package lower_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// current defines name as x, quantized by its own maximum and dequantized.
func current(name, x string) string {
	return fmt.Sprintf(`%[1]s_in = %[2]s
		%[1]s_scale = scale_for(abs_max(%[1]s_in), fill(type=f32[1] value=1)) format=e4m3
		%[1]s = dequantize(quantize(%[1]s_in, %[1]s_scale format=e4m3), div(fill(type=f32[1] value=1), %[1]s_scale)) format=e4m3
		`, name, x)
}

// inBlocks defines name as a new [rows, cols] input in MXFP8, with blocks along an axis.
func inBlocks(name string, rows, cols, axis int) string {
	shape := graph.Shape{rows, cols}
	return fmt.Sprintf(`%[1]s_in = input() type=f32%[2]v
		%[1]s_descale = block_scale(%[1]s_in) format=e4m3 axes=(%[4]d)
		%[1]s_codes = quantize(%[1]s_in, div(fill(type=f32%[3]v value=1), %[1]s_descale)) format=e4m3 axes=(%[4]d)
		%[1]s = dequantize(%[1]s_codes, %[1]s_descale) format=e4m3 axes=(%[4]d)
		`, name, shape, shape.With(axis, shape[axis]/plan.Block), axis)
}

func gemms(p *plan.Plan) (all []*plan.GEMM) {
	for _, s := range p.Steps {
		switch w := s.Work.(type) {
		case *plan.GEMM:
			all = append(all, w)
		case *plan.Joined:
			all = append(all, w.GEMMs...)
		}
	}
	return all
}

var xw = current("x", "input() type=f32[16,32]") + current("w", "input() type=f32[32,48]")

func TestQuantizedGEMMs(t *testing.T) {
	const casts = "abs_max quantize abs_max quantize "
	for name, c := range map[string]struct {
		text, want string
		fp8        bool
	}{
		"one scale each":       {xw + "return matmul(x, w)", casts + "matmul", true},
		"both ways, one cast":  {current("x", "input() type=f32[16,32]") + "t = transpose(x) axes=(1,0)\nreturn matmul(x, t), matmul(t, x)", "abs_max quantize matmul matmul", true},
		"columns of a weight":  {xw + "return matmul(x, slice(w type=f32[32,16] start=(0,24) step=(1,1)))", casts + "matmul", true},
		"rows of a weight":     {xw + "return matmul(reshape(x type=f32[32,16]), slice(w type=f32[16,48] start=(8,0) step=(1,1)))", casts + "quantize matmul", true},
		"a weight upside down": {xw + "return matmul(x, slice(w type=f32[32,48] start=(31,47) step=(-1,-1)))", casts + "quantize matmul", true},
		"batches":              {xw + "return matmul(reshape(x type=f32[4,8,16]), transpose(reshape(w type=f32[16,4,24]) axes=(1,0,2)))", casts + "matmul", true},
		"gate": {xw + current("u", "exp(w_in)") + "none = fill() type=f32[16,48]\nreturn dual_gemm_glu(x, w, u, none, none act=silu)",
			"abs_max quantize abs_max quantize dual_gemm_glu", true},
		"maximum in the epilogue": {xw + current("y", "tanh(matmul(x, w))") + "return matmul(y, transpose(w axes=(1,0)))", casts + "matmul quantize matmul", true},
		"blocks":                  {inBlocks("x", 16, 64, 1) + inBlocks("w", 24, 64, 1) + "return matmul(x, transpose(w axes=(1,0)))", "quantize quantize matmul", true},
		"blocks down columns":     {inBlocks("x", 16, 64, 1) + inBlocks("w", 64, 24, 0) + "return matmul(x, w)", "quantize quantize matmul", true},
		"blocks across the sum":   {inBlocks("x", 16, 64, 1) + inBlocks("w", 64, 32, 1) + "return matmul(x, w)", "", false},
		"one operand":             {xw + "return matmul(x, w_in)", "", false},
	} {
		t.Run(name, func(t *testing.T) {
			g := mustParse(t, c.text)
			p := mustLower(t, g, plan.Options{Promote: 64})
			if c.want != "" && stepNames(p) != c.want {
				t.Errorf("want the steps %q, got %q:\n%v", c.want, stepNames(p), p)
			}
			for _, gemm := range gemms(p) {
				a, _ := gemm.A.Cols.Stride()
				b, _ := gemm.B.Rows.Stride()
				if fp8 := gemm.A.Buffer.DType.IsFP8(); fp8 != c.fp8 || fp8 && (a != 1 || b != 1 || gemm.Promote != 64) {
					t.Errorf("want FP8 to be %v, with K contiguous, got %v", c.fp8, gemm)
				}
			}
			if err := withInputs(g).Check(cpu.Open(), p, 1e-4); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestRotaryEmbeddingSurvivesInFP8(t *testing.T) {
	g := mustParse(t, xw+`qv = matmul(x, w)
		q = slice(qv) type=f32[16,32] start=(0,0) step=(1,1)
		other = slice(reshape(q type=f32[64,2,4])) type=f32[64,2,4] start=(0,1,0) step=(1,-1,1)
		return sub(q, reshape(other type=f32[16,32])), slice(qv type=f32[16,16] start=(0,32) step=(1,1))`)
	p := mustLower(t, g, plan.Options{Target: eager{}, Storage: graph.BF16})
	if all := gemms(p); !strings.HasSuffix(stepNames(p), "quantize joined_matmul") || all[0].Swap()+all[1].Swap() != 4 || all[0].B.Buffer.DType != graph.E4M3 {
		t.Errorf("got\n%v", p)
	}
}

func TestInvariantInputsAreQuantizedApart(t *testing.T) {
	g := mustParse(t, xw+current("e", "exp(x_in)")+"return matmul(x, w), matmul(e, w)")
	invariant := slices.Repeat([]plan.Param{{Resident: true, Invariant: true}}, 2)
	p := mustLower(t, g, plan.Options{Storage: graph.BF16, Inputs: invariant, Outputs: make([]plan.Param, 2)})
	if stepNames(p) != "abs_max quantize matmul matmul" || len(p.Preparations) != 2 || stepNames(p.Preparations[1]) != "abs_max quantize" {
		t.Errorf("want a preparation for each input, and exp(x) cast in each run, got\n%v", p)
	}
}

func TestCodesThatAreOutputsTakeOnePass(t *testing.T) {
	const x = "x = input() type=f32[4,32,64]\n"
	for text, want := range map[string]string{
		x + "q = quantize(x, input(type=f32[1])) format=e4m3\nreturn q, transpose(q axes=(2,0,1))":                                           "quantize",
		x + "q = quantize(x, input(type=f32[1])) format=e4m3\nreturn transpose(q axes=(1,2,0)), q":                                           "quantize",
		x + "q = quantize(x, scale_for(abs_max(x), fill(type=f32[1] value=1) format=e4m3)) format=e4m3\nreturn q, transpose(q axes=(2,0,1))": "abs_max quantize",
		inBlocks("x", 64, 96, 1) + "return x_codes, x_descale":                                                                               "quantize",
		inBlocks("x", 64, 96, 0) + "return x_codes, x_descale":                                                                               "quantize",
	} {
		g := mustParse(t, text)
		p := mustLower(t, g, plan.Options{
			Inputs:  slices.Repeat([]plan.Param{{Resident: true, Invariant: true}}, len(g.Inputs)),
			Outputs: slices.Repeat([]plan.Param{{Resident: true}}, 2),
		})
		if stepNames(p) != want || len(p.Preparations) > 0 {
			t.Errorf("want the steps %q and no others, got\n%v", want, p)
		}
	}
}

func TestCodesStayResidentAsBytes(t *testing.T) {
	g := mustParse(t, `w = dequantize(input(type=f32[8,8]), input(type=f32[1])) format=e5m2
		return quantize(matmul(w, transpose(w axes=(1,0))), fill(type=f32[1] value=2) format=e4m3)`)
	resident := []plan.Param{{Resident: true}, {Resident: true}}
	p := mustLower(t, g, plan.Options{Inputs: resident, Outputs: resident[:1]})
	var types []graph.DType
	for _, b := range p.Buffers {
		types = append(types, b.DType)
	}
	if slices.Sort(types); len(p.Steps) != 1 || !slices.Equal(types, []graph.DType{graph.F32, graph.E4M3, graph.E5M2}) {
		t.Errorf("got\n%v", p)
	}
}
