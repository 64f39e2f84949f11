package lower_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
)

func mustParse(t *testing.T, body string) *graph.Graph {
	t.Helper()
	g, err := graph.Parse("fusegraph 1\n" + body)
	if err != nil {
		t.Fatal(err)
	}
	return g
}

func stepNames(p *plan.Plan) string {
	var names []string
	for _, s := range p.Steps {
		names = append(names, s.Name)
	}
	return strings.Join(names, " ")
}

const (
	operands = `x = input() type=f32[16,32]
		dy = input() type=f32[16,32]
		w = input() type=f32[32,32]
		u = input() type=f32[32,32]
		b = input() type=f32[1,32]
		bias = broadcast(b) type=f32[16,32]
		`
	norm = `scale = rsqrt(add(reduce_sum(mul(x, x) axes=(1)), fill(type=f32[16,1] value=1)))
		y = mul(mul(x, broadcast(scale type=f32[16,32])), bias)
		`
	heads = `qkv = reshape(matmul(x, input(type=f32[32,48]))) type=f32[2,8,6,8]
		h = transpose(qkv) axes=(0,2,1,3)
		q = slice(h) type=f32[2,4,8,8] start=(0,0,0,0) step=(1,1,1,1)
		k = slice(h) type=f32[2,1,8,8] start=(0,4,0,0) step=(1,1,1,1)
		v = slice(h) type=f32[2,1,8,8] start=(0,5,0,0) step=(1,1,1,1)
		o = attention(q, k, v, fill(type=f32[] value=0.01), fill(type=f32[2,4,8,8]) window=(3,0))
		`
)

func TestSteps(t *testing.T) {
	for name, c := range map[string]struct {
		text, want string
		arena      int
	}{
		"softmax":       {"return softmax(x axes=(1))", "softmax", 0},
		"norm":          {norm + "return y", "reduction", 0},
		"norm backward": {norm + "dx, db = grad(y, dy, x, b) count=1\nreturn dx, db", "reduction", 0},
		"dropout backward with its bias gradient": {
			"y = residual_dropout_bias(x, bias, x) p=0.5 training=true\ndx, db = grad(y, dy, x, b) count=1\nreturn dx, db", "", 0},
		"cross-entropy and its gradient": {"loss = reduce_sum(mul(log_softmax(x axes=(1)), dy)) axes=(1)\n" +
			"return loss, grad(loss, fill(type=f32[16,1] value=-1), x count=1)", "", 0},
		"GEMM with a residual": {
			"return residual_dropout_bias(matmul(x, w), bias, x p=0.5 training=true)", "matmul_residual_dropout_bias", 0},
		"gate":       {"return dual_gemm_glu(x, w, u, bias, bias act=silu)", "dual_gemm_glu", 0},
		"concat":     {"return concat(matmul(x, w), matmul(dy, u) axes=(1))", "matmul matmul", 0},
		"reuse":      {"return matmul(matmul(matmul(matmul(matmul(x, w), w), w), w), w)", "matmul matmul matmul matmul matmul", 2 * 2048},
		"head split": {strings.Replace(heads, "o =", "o, lse =", 1) + "return matmul(reshape(transpose(o axes=(0,2,1,3)) type=f32[16,32]), w)", "matmul attention matmul", 3072 + 2048},
		"convolution": {"i = reshape(x) type=f32[2,4,8,8]\nf = input() type=f32[5,4,3,3]\n" +
			"return activate(conv2d(i, f stencil=(3,3)(1,1)(1,1)(0,0)(0,0)) act=relu)", "conv2d", 0},
	} {
		t.Run(name, func(t *testing.T) {
			g := mustParse(t, operands+c.text)
			p := mustLower(t, g, plan.Options{})
			if got := stepNames(p); c.want != "" && got != c.want || c.want == "" && len(p.Steps) != 1 || p.ArenaBytes != c.arena {
				t.Errorf("want steps %q and an arena of %d bytes, got\n%v", c.want, c.arena, p)
			}
			if err := withInputs(g).Check(cpu.Open(), p, 1e-4); err != nil {
				t.Error(err)
			}
		})
	}
}

func withInputs(g *graph.Graph) randgraph.Case {
	c := randgraph.Case{Graph: g}
	for k, v := range g.Inputs {
		data := make([]float64, v.Len())
		for i := range data {
			data[i] = float64((i*37+k*11)%17-8) / 16
		}
		c.Inputs = append(c.Inputs, data)
	}
	return c
}

func TestLongSumRunsInTwoStages(t *testing.T) {
	g := mustParse(t, "x = input() type=f64[300,200]\nreturn reduce_sum(x axes=(0,1))")
	p := mustLower(t, g, plan.Options{})
	if first := p.Steps[0].Work.(*plan.Loop); len(p.Steps) != 2 || first.Rows != 300 {
		t.Errorf("got\n%v", p)
	}
	if err := withInputs(g).Check(cpu.Open(), p, 1e-12); err != nil {
		t.Error(err)
	}
}

func TestMasksAndStatisticsAreNeverNarrowed(t *testing.T) {
	g := mustParse(t, `q = input() type=f32[1,1,4,8]
		m = input() type=f32[1,1,4,4]
		o, lse = attention(q, q, q, fill(type=f32[] value=1), mul(m, fill(type=f32[1,1,4,4] value=-1e9)))
		return o, reduce_sum(o axes=(3))`)
	resident := []plan.Param{{Resident: true}, {Resident: true}}
	p := mustLower(t, g, plan.Options{Storage: graph.F16, Inputs: resident, Outputs: resident})
	for _, b := range p.Buffers {
		if want := map[bool]graph.DType{true: graph.F16, false: graph.F32}[b.Len == 32]; b.DType != want {
			t.Errorf("want %v for %v", want, b)
		}
	}
}

func TestUpdateInPlaceWaitsForEveryReader(t *testing.T) {
	g := mustParse(t, "x = input() type=f64[3,3]\nreturn add(x, x), exp(transpose(x axes=(1,0)))")
	p := mustLower(t, g, plan.Options{InPlace: map[int]int{0: 0}})
	last := len(p.Steps) - 1
	for i, s := range p.Steps {
		_, writes := s.Work.Buffers()
		if updates := slices.ContainsFunc(writes, func(b *plan.Buffer) bool { return b.Class == plan.InOut }); updates != (i == last) || last == 0 {
			t.Fatalf("the update must run alone and last, got\n%v", p)
		}
	}
}

// eager is a target that takes whatever it is offered.
type eager struct{}

func (eager) Traits() plan.Traits       { return plan.Traits{Joins: true} }
func (eager) CanFuse(plan.Work) error   { return nil }
func (eager) Select([]*plan.Step) error { return nil }

func TestRotaryEmbeddingJoinsTheProjections(t *testing.T) {
	g := mustParse(t, `x = input() type=f32[16,32]
		qv = add(matmul(x, input(type=f32[32,24])), broadcast(input(type=f32[1,24]) type=f32[16,24]))
		q = transpose(reshape(slice(qv type=f32[16,16] start=(0,0) step=(1,1)) type=f32[2,8,2,8])) axes=(0,2,1,3)
		v = reshape(slice(qv type=f32[16,8] start=(0,16) step=(1,1))) type=f32[2,1,8,8]
		cos = broadcast(input(type=f32[1,1,8,8])) type=f32[2,2,8,8]
		other = slice(reshape(q type=f32[32,2,4])) type=f32[32,2,4] start=(0,1,0) step=(1,-1,1)
		k = reshape(matmul(x, input(type=f32[32,8]))) type=f32[2,1,8,8]
		rotated = add(mul(q, cos), reshape(other type=f32[2,2,8,8]))
		return attention(rotated, k, v, fill(type=f32[] value=0.1), fill(type=f32[2,2,8,8]))`)
	resident := slices.Repeat([]plan.Param{{Resident: true}}, len(g.Inputs))
	p := mustLower(t, g, plan.Options{Target: eager{}, Storage: graph.BF16, Inputs: resident, Outputs: resident[:1]})
	if stepNames(p) != "joined_matmul attention" || p.Steps[0].Work.(*plan.Joined).GEMMs[0].Swap() != 4 {
		t.Errorf("got\n%v", p)
	}
	if err := withInputs(g).Check(cpu.Open(), mustLower(t, g, plan.Options{}), 1e-5); err != nil {
		t.Error(err)
	}
}

func TestCacheIsOverwrittenInPlace(t *testing.T) {
	g := mustParse(t, `cache = input() type=f32[2,4,8]
		next = overwrite(reshape(cache type=f32[8,8]), input(type=f32[2,8]), input(type=i64[2])) axes=(0)
		return reshape(next type=f32[2,4,8])`)
	if p := mustLower(t, g, plan.Options{Target: eager{}, InPlace: map[int]int{0: 0}}); stepNames(p) != "overwrite" || p.ArenaBytes != 0 {
		t.Errorf("got\n%v", p)
	}
}

func TestScoreFunctionTakesNoMemory(t *testing.T) {
	g := mustParse(t, `q = input() type=f32[1,2,64,8]
		bias = mul(broadcast(input(type=f32[1,2,1,1]) type=f32[1,2,64,64]), iota(type=f32[1,2,64,64] axes=(3)))
		f = add(tanh(score(type=f32[1,2,64,64])), bias)
		o, lse = attention(q, q, q, fill(type=f32[] value=1), fill(type=f32[1,2,64,64]), f) extra=(scored)
		return grad(o, o, q count=1)`)
	if p := mustLower(t, g, plan.Options{Target: eager{}}); p.ArenaBytes >= 2*64*64*4 || !strings.Contains(p.String(), "tanh") {
		t.Errorf("got\n%v", p)
	}
}
