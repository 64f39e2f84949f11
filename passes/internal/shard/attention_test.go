package shard_test

import (
	"fmt"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/passes/internal/shard"
)

func attentionBody(qkv string, heads, length int, attrs string) string {
	return fmt.Sprintf("y, lse = attention(%s, fill(type=f64[] value=0.5), fill(type=f64[2,%d,%d,%[3]d])) %s\n", qkv, heads, length, attrs)
}

func TestAttentionLayouts(t *testing.T) {
	inputs := func(q, kv string) []string {
		return []string{"dy [2,4,12,3]", "q [2,4,12,3] " + q, "k " + kv, "v " + kv}
	}
	body := func(attrs string) string {
		return attentionBody("q, k, v", 4, 12, attrs+" p=0.25 ordinal=1 training=true") + "dq, dk, dv = grad(y, dy, q, k, v) count=1\nreturn y, dk"
	}
	const sp = "(-,-,sp,-) (-,-,sp,-)"
	run(t, []example{
		{name: "batch and heads", mesh: "dp=2 tp=2", inputs: inputs("dp,tp", "[2,2,12,3]"), body: body(""), out: "(dp,tp,-,-) (dp,tp,-,-)"},
		{name: "one KV head", mesh: "tp=2", inputs: inputs("-,tp", "[2,1,12,3]"), body: body(""), out: "(-,tp,-,-) (-,-,-,-)", collectives: "all_reduce/tp[2,1,12,3]"},
		{name: "more ranks than KV heads", mesh: "tp=4", inputs: inputs("-,tp", "[2,2,12,3]"), body: body(""), out: "(-,tp,-,-) (-,-,-,-)", collectives: "all_reduce/tp[2,2,12,3]"},
		{name: "and a halo", mesh: "sp=2 tp=4", inputs: inputs("-,tp,sp", "[2,2,12,3]"), body: body("window=(1,0)"), out: "(-,tp,sp,-) (-,-,sp,-)",
			collectives: "exchange/sp[2,2,1,3] exchange/sp[2,2,1,3] exchange/sp[2,2,1,3] all_reduce/tp[2,2,6,3]"},
		{name: "a halo", mesh: "sp=3", inputs: inputs("-,-,sp", "[2,2,12,3]"), body: body("window=(3,0)"), out: sp,
			collectives: "exchange/sp[2,2,3,3] exchange/sp[2,2,3,3] exchange/sp[2,2,3,3]", cause: "3 before and 0 after"},
		{name: "a wide halo on both sides", mesh: "sp=3", inputs: inputs("-,-,sp", "[2,2,12,3]"), body: body("window=(5,2)"), out: sp,
			collectives: "exchange/sp[2,2,1,3] exchange/sp[2,2,4,3] exchange/sp[2,2,2,3] exchange/sp[2,2,1,3] exchange/sp[2,2,4,3] exchange/sp[2,2,2,3] " +
				"exchange/sp[2,2,1,3] exchange/sp[2,2,4,3] exchange/sp[2,2,2,3]"},
		{name: "no window", mesh: "sp=3", inputs: inputs("-,-,sp", "[2,2,12,3] -,-,sp"), body: body("window=(-1,0)"), out: sp,
			collectives: "all_gather/sp[3,2,2,4,3] all_gather/sp[3,2,2,4,3] reduce_scatter/sp[3,2,2,4,3]"},
	})
}

func TestEveryWindowOnEverySequenceSplit(t *testing.T) {
	for _, layout := range [][2]string{{"sp=2", "sp"}, {"sp=4", "sp"}, {"sp=8", "sp"}, {"a=2 b=2", "a+b"}, {"a=2 b=2", "b+a"}} {
		for _, left := range []int{-1, 0, 1, 2, 5} {
			for _, right := range []int{0, 1, 3} {
				for _, offset := range []int{0, -3, 2} {
					window := fmt.Sprintf("window=(%d,%d,%d) p=0.25 ordinal=1 training=true", left, right, offset)
					g, opts := example{
						mesh: layout[0], inputs: []string{"dy [2,1,8,2]", "q [2,1,8,2] -,-," + layout[1], "k [2,1,8,2]", "v [2,1,8,2]"}, gradients: 3,
						body: attentionBody("q, k, v", 1, 8, window) + "dq, dk, dv = grad(y, dy, q, k, v) count=1\nreturn y, dq, dk, dv",
					}.build(t)
					if _, err := verify(g, randomInputs(g), opts); err != nil {
						t.Fatalf("%v, %s: %v", layout, window, err)
					}
				}
			}
		}
	}
}

func TestJoinedProjections(t *testing.T) {
	body := "z = add(matmul(x, w), broadcast(b type=f64[12,24]))\n"
	for _, part := range []struct {
		name         string
		start, heads int
	}{{"q", 0, 8}, {"k", 16, 2}, {"v", 20, 2}} {
		body += fmt.Sprintf("%s = transpose(reshape(slice(z type=f64[12,%d] start=(0,%d) step=(1,1)) type=f64[2,6,%d,2]) axes=(0,2,1,3))\n",
			part.name, 2*part.heads, part.start, part.heads)
	}
	body += attentionBody("q, k, v", 8, 6, "window=(2,0)") + "out = matmul(reshape(transpose(y axes=(0,2,1,3)) type=f64[12,16]), o)\n" +
		"dx, dw, db, do = grad(out, dy, x, w, b, o) count=1\nreturn out, dx, dw, db, do"
	const in, out, sums = "(-,-) (-,-) (-,tp[4:1:1]) (-,tp[4:1:1]) (tp,-)", "(-,-) (-,-) (-,tp[4:1:1]) (-,tp[4:1:1]) (tp,-)", "all_reduce/tp[12,5] all_reduce/tp[12,5]"
	var examples []example
	for _, specs := range [][3]string{{"-,tp", "-,tp", "tp"}, {"-,tp", "", ""}, {"", "", "tp"}} {
		examples = append(examples, example{
			name: fmt.Sprint(specs), mesh: "tp=2", inputs: []string{"dy [12,5]", "x [12,5]", "w [5,24] " + specs[0], "b [1,24] " + specs[1], "o [16,5] " + specs[2]},
			body: body, gradients: 4, in: in, out: out, collectives: sums,
		})
	}
	run(t, examples)
}

// The work for each node is constant, so the allocations are as good a measure as the time.
func TestPartitionIsLinear(t *testing.T) {
	cost := func(layers int) float64 {
		g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
			square := graph.Type{DType: graph.F32, Shape: graph.Shape{4, 4}}
			x, sum := b.Input(square), b.Input(square)
			for range layers {
				x = b.Op(graph.Tanh, b.Op(graph.MatMul, x, b.Input(square)))
				sum = b.Op(graph.Add, b.Op(graph.Add, sum, b.Op(graph.MatMul, b.Transpose(x), x)), b.Input(square))
			}
			return []*graph.Value{sum}
		})
		check(t, err)
		m := meshOf(t, "dp=2")
		opts := shard.Options{Mesh: m, Inputs: map[int]mesh.Spec{0: specOf(t, m, g.Inputs[0].Shape, "dp")}}
		return testing.AllocsPerRun(1, func() {
			r, err := shard.Partition(g, opts)
			if check(t, err); len(r.Collectives) != 1 {
				t.Fatalf("got %d collectives, want 1", len(r.Collectives))
			}
		})
	}
	if small, large := cost(100), cost(1000); large > 11*small {
		t.Errorf("10 times the nodes take %.0f allocations instead of %.0f", large, small)
	}
}
