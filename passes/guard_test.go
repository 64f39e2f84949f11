package passes

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
)

const maskedAttention = `fusegraph 1
q = input() type=f64[4,2] "q"
mask = input() type=f64[4,4] "mask"
scale = input() type=f64[1,1] "scale"
s = add(mul(matmul(q, transpose(q axes=(1,0))), broadcast(scale type=f64[4,4])), mask)
return matmul(softmax(s axes=(1)), q)
`

const scaledAfterMask = `fusegraph 1
q = input() type=f64[2,2] "q"
scale = input() type=f64[1,1] "scale"
s = add(matmul(q, q), const(type=f64[2,2] data=(0,-1e9,0,0)))
return matmul(softmax(mul(s, broadcast(scale type=f64[2,2])) axes=(1)), q)
`

const padded = `fusegraph 1
q = input() type=f64[2,2] "q"
padding = input() type=f64[1,2] "padding"
s = add(matmul(q, q), const(type=f64[2,2] data=(0,-1e8,0,0)))
return matmul(softmax(add(s, broadcast(padding type=f64[2,2])) axes=(1)), q)
`

const oneQuery = `fusegraph 1
q = input() type=f64[1,4] "q"
k = input() type=f64[4,4] "k"
mask = input() type=f64[1,4] "mask"
return matmul(softmax(add(matmul(q, k), mask) axes=(1)), k)
`

const powered = `fusegraph 1
x = input() type=f64[2] "x"
y = input() type=f64[2] "y"
return pow(abs(x), y)
`

const halved = `fusegraph 1
z = input() type=f64[2] "z"
half = input() type=f64[2] "half"
return mul(half, mul(z, add(erf(z), fill(type=f64[2] value=1))))
`

func rows(pattern, fill string) string {
	return "mask: " + strings.Join(strings.Fields(strings.NewReplacer("1", " 0 ", "0", " "+fill+" ").Replace(pattern)), " ")
}

// TestGuards compiles for one set of values and then meets another. The guards
// must hold exactly when the outcome is the same, and then the graph must be right.
func TestGuards(t *testing.T) {
	const causal, window, scattered = "1000 1100 1110 1111", "1000 1100 0110 0011", "1010 1100 0110 0011"
	for _, c := range []struct {
		name, graph, before, after string
		holds                      bool
	}{
		{"another scale", maskedAttention, rows(causal, "-1e9") + "\nscale: 1", rows(causal, "-1e9") + "\nscale: -0.5", true},
		{"another fill", maskedAttention, rows(causal, "-1e9"), rows(causal, "-1e10"), true},
		{"mixed fills and zeros", maskedAttention, rows(causal, "-1e9"), "mask: 0 -1e9 -Inf -1e9 -0 0 -2e9 -1e9 0 0 -0 -1e8 0 0 0 0", true},
		{"a weak fill", maskedAttention, rows(causal, "-1e9"), rows(causal, "-1e4"), false},
		{"another window", maskedAttention, rows(causal, "-1e9"), rows(window, "-1e9"), false},
		{"a hole in the middle", maskedAttention, rows(causal, "-1e9"), rows("1000 1100 1010 1111", "-1e9"), false},
		{"a NaN in the last place", maskedAttention, rows(causal, "-1e9"), strings.TrimSuffix(rows(causal, "-1e9"), "0") + "NaN", false},
		{"one general mask for another", maskedAttention, rows(scattered, "-1e9"), "mask: 1 2 3", true},
		{"a general mask turns into a band", maskedAttention, rows(scattered, "-1e9"), rows(window, "-1e9"), false},
		{"an empty row becomes finite", maskedAttention, rows("0000 1000 1100 1110", "-Inf"), rows("0000 1000 1100 1110", "-1e8"), false},
		{"an unbound mask", maskedAttention, "mask: unbound", rows(scattered, "-1e9"), false},
		{"a late scale changes", scaledAfterMask, "scale: 1", "scale: 0.01", true},
		{"a late scale vanishes", scaledAfterMask, "scale: 1", "scale: 0", false},
		{"a late scale turns negative", scaledAfterMask, "scale: 1", "scale: -1", false},
		{"harmless padding", padded, "padding: 0 -1e5", "padding: 0 -Inf", true},
		{"padding hides a whole window", padded, "padding: 0 -1e8", "padding: -1e8 0", false},
		{"decoding moves on", oneQuery, rows("1100", "-1e9"), rows("1110", "-1e9"), true},
		{"the exponent changes", powered, "y: 3", "y: 2", false},
		{"one exponent changes", powered, "y: 3", "y: 3 2", false},
		{"an odd exponent keeps changing", powered, "y: 1.1", "y: 1.2", true},
		{"a GELU constant changes", halved, "half: 0.5", "half: 0.501", false},
		{"a mere factor keeps changing", halved, "half: 0.3", "half: 0.2", true},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := parse(t, c.graph, c.before).check(t, 1e-6)
			after := parse(t, c.graph, c.after)
			if got := after.accepts(r); got != c.holds {
				t.Fatalf("the guards give %v, want %v\n%v", got, c.holds, r.Graph)
			}
			if c.holds {
				after.agrees(t, r, 1e-6)
			} else {
				after.check(t, 1e-6)
			}
		})
	}
}

func TestTrainedInputsAreNotRead(t *testing.T) {
	for text, values := range map[string]string{maskedAttention: rows("1000 1100 1110 1111", "-1e8"), powered: "y: 3", halved: "half: 0.5"} {
		p := parse(t, text, values)
		p.fixed = nil
		p = p.withGradients(t)
		r := p.optimize(t)
		if len(r.Guards) > 0 {
			t.Errorf("got %d guards for\n%s", len(r.Guards), text)
		}
		p.agrees(t, r, 1e-9)
	}
}

func TestGuardsRefuseTheWrongType(t *testing.T) {
	guard := parse(t, powered, "y: 1.1").optimize(t).Guards[0]
	for _, wrong := range []graph.Tensor{{}, graph.NewTensor(typeOf(3), nil), graph.NewTensor(graph.Type{DType: graph.F32, Shape: graph.Shape{4}}, nil)} {
		if guard.Holds(wrong) {
			t.Errorf("the guard holds for a tensor of type %v", wrong.Type)
		}
	}
}

// largeMask returns attention layers that share a float32 mask of n × n, and a value for it.
func largeMask(t testing.TB, n, layers int) (*Result, graph.Tensor) {
	mask := graph.NewTensor(graph.Type{DType: graph.F32, Shape: graph.Shape{n, n}}, nil)
	for at := range n * n {
		if d := at%n - at/n; d > 0 || d < -99 {
			mask.Set(at, math.Inf(-1))
		}
	}
	g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		m, x := b.Input(mask.Type), b.Input(graph.Type{DType: graph.F32, Shape: graph.Shape{n, 8}})
		for range layers {
			x = b.Op(graph.MatMul, b.With(graph.Softmax, graph.Attrs{Axes: []int{1}}, b.Op(graph.Add, b.Op(graph.MatMul, x, b.Transpose(x)), m)), x)
		}
		return []*graph.Value{x}
	})
	if err != nil {
		t.Fatal(err)
	}
	r, err := Run(g, Options{Value: func(i int) (graph.Tensor, bool) { return mask, i == 0 }})
	if err != nil {
		t.Fatal(err)
	}
	return r, mask
}

func TestLayersShareOneScan(t *testing.T) {
	const n = 1100 // enough for several threads
	r, mask := largeMask(t, n, 3)
	if len(r.Guards) != 1 || len(r.Remarks) != 3 || slices.ContainsFunc(r.Remarks, func(r Remark) bool { return !strings.Contains(r.Detail, "window=(99,0)") }) {
		t.Fatalf("got %d guards and the remarks %v", len(r.Guards), r.Remarks)
	}
	for _, at := range []int{0, n - 1, n + 1, n*n/2 + 7, n*n/2 - n + 7, n*n - n, n*n - 1} {
		old := mask.At(at)
		if mask.Set(at, 1); r.Guards[0].Holds(mask) {
			t.Errorf("the guard misses a change of element %d", at)
		}
		mask.Set(at, old)
	}
	if !r.Guards[0].Holds(mask) {
		t.Error("the guard fails for the original mask")
	}
}

func BenchmarkMaskGuard(b *testing.B) {
	r, mask := largeMask(b, 4096, 1)
	b.SetBytes(int64(len(mask.Bytes)))
	for b.Loop() {
		r.Guards[0].Holds(mask)
	}
}
