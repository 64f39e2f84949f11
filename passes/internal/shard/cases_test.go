package shard_test

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/passes"
	"github.com/fusegraph/fusegraph/passes/internal/shard"
)

// example is a graph with its layout, and what must come of them.
type example struct {
	name, mesh string
	// inputs are "name shape spec", or "name shape" to leave the spec open. The element type is f64 unless it precedes the shape.
	inputs []string
	body   string
	// gradients makes the last outputs take the specs of as many last inputs.
	gradients int
	// The specs that the inputs (if it is set) and outputs end up with, and the collectives in order.
	in, out, collectives string
	cause                string // of the first collective
}

func (c example) build(t *testing.T) (*graph.Graph, shard.Options) {
	opts := shard.Options{Mesh: meshOf(t, c.mesh), Inputs: map[int]mesh.Spec{}, Like: map[int]int{}}
	text := "fusegraph 1\n"
	for _, input := range c.inputs {
		f := strings.Fields(input)
		if f[1][0] == '[' {
			f[1] = "f64" + f[1]
		}
		text += f[0] + " = input() type=" + f[1] + "\n"
	}
	g, err := graph.Parse(text + c.body + "\n")
	check(t, err)
	for i, input := range c.inputs {
		if f := strings.Fields(input); len(f) > 2 {
			opts.Inputs[i] = specOf(t, opts.Mesh, g.Inputs[i].Shape, f[2])
		}
	}
	for i := range c.gradients {
		opts.Like[len(g.Outputs)-1-i] = len(g.Inputs) - 1 - i
	}
	optimized, err := passes.Run(g, passes.Options{})
	check(t, err)
	return optimized.Graph, opts
}

func run(t *testing.T, examples []example) {
	for _, c := range examples {
		t.Run(c.name, func(t *testing.T) {
			g, opts := c.build(t)
			r, err := verify(g, randomInputs(g), opts)
			check(t, err)
			if got := formats(r.Mesh, g.Inputs, r.Inputs); c.in != "" && got != c.in {
				t.Errorf("the inputs are %s, want %s", got, c.in)
			}
			if got := formats(r.Mesh, g.Outputs, r.Outputs); got != c.out {
				t.Errorf("the outputs are %s, want %s", got, c.out)
			}
			if got := summary(r); got != c.collectives {
				t.Fatalf("the collectives are %q, want %q", got, c.collectives)
			}
			if c.cause != "" && !strings.Contains(r.Collectives[0].Cause, c.cause) {
				t.Errorf("the cause is %q, want %q", r.Collectives[0].Cause, c.cause)
			}
		})
	}
}

func TestMatMuls(t *testing.T) {
	const dot, backward = "return matmul(x, w)", "y = matmul(x, w)\ndx, dw = grad(y, dy, x, w) count=1\nreturn y, dx, dw"
	run(t, []example{
		{name: "free axes", mesh: "dp=2 tp=2", inputs: []string{"x [4,6] dp", "w [6,8] -,tp"}, body: dot, out: "(dp,tp)"},
		{name: "a contracted pair", mesh: "tp=2", inputs: []string{"x [4,6] -,tp", "w [6,8] tp"}, body: dot,
			out: "(-,-)", collectives: "all_reduce/tp[4,8]", cause: "matmul sums over a sharded axis"},
		{name: "a pair on two mesh axes", mesh: "a=2 b=3", inputs: []string{"x [4,6] -,a+b", "w [6,8] a+b"}, body: dot,
			out: "(-,-)", collectives: "all_reduce/a+b[4,8]"},
		{name: "an open weight joins the pair", mesh: "tp=2", inputs: []string{"x [4,6] -,tp", "w [6,8]"}, body: dot,
			in: "(-,tp) (tp,-)", out: "(-,-)", collectives: "all_reduce/tp[4,8]"},
		{name: "a lone contracted axis is gathered", mesh: "tp=2", inputs: []string{"x [4,6] -,tp", "w [6,8] -"}, body: dot,
			out: "(-,-)", collectives: "all_gather/tp[2,4,3]", cause: "f64[4,6] is (-,tp), and matmul needs it as (-,-)"},
		{name: "a clash gathers x", mesh: "tp=2", inputs: []string{"x [4,6] tp", "w [6,8] -,tp"}, body: dot,
			out: "(-,tp)", collectives: "all_gather/tp[2,2,6]"},
		{name: "a clash beside a reduction gathers w", mesh: "dp=2 tp=2", inputs: []string{"x [4,6] dp,tp", "w [6,8] tp,dp"}, body: dot,
			out: "(dp,-)", collectives: "all_gather/dp[2,3,4] all_reduce/tp[2,8]"},
		{name: "a sharded consumer gets a reduce-scatter", mesh: "tp=2", inputs: []string{"x [4,6] -,tp", "w [6,8] tp", "r [4,8] tp"},
			body: "return tanh(add(matmul(x, w), r))", out: "(tp,-)", collectives: "reduce_scatter/tp[2,2,8]"},
		{name: "a division by zero comes after the sum", mesh: "tp=2", inputs: []string{"x [4,6] -,tp", "w [6,8] tp"},
			body: "return div(matmul(x, w), fill(type=f64[4,8]))", out: "(-,-)", collectives: "all_reduce/tp[4,8]"},
		{name: "partial sums are added first", mesh: "tp=2", inputs: []string{"x [4,6] -,tp", "w [6,8] tp", "u [6,8] tp", "r [4,8]"},
			body: "return add(add(r, matmul(x, w)), matmul(tanh(x), u))", out: "(-,-)", collectives: "all_reduce/tp[4,8]"},
		{name: "gradients take their operands' specs", mesh: "dp=2 tp=2", inputs: []string{"dy [4,8]", "x [4,6] dp", "w [6,8] -,tp"},
			body: backward, gradients: 2, in: "(dp,tp) (dp,-) (-,tp)", out: "(dp,tp) (dp,-) (-,tp)", collectives: "all_reduce/tp[2,6] all_reduce/dp[6,4]"},
		{name: "a stored weight is gathered once", mesh: "dp=2", inputs: []string{"dy [4,8] dp", "x [4,6] dp", "w [6,8] dp"},
			body: backward, gradients: 2, out: "(dp,-) (dp,-) (dp,-)", collectives: "all_gather/dp[2,3,8] reduce_scatter/dp[2,3,8]"},
		{name: "so are free axes on the storing mesh axis", mesh: "dp=2", inputs: []string{"x [4,6] dp", "w [6,8] dp", "u [8,6] -,dp"},
			body: "return matmul(tanh(matmul(x, w)), u)", out: "(dp,-)", collectives: "all_gather/dp[2,3,8] all_gather/dp[2,8,3]"},
	})
}

func TestViews(t *testing.T) {
	run(t, []example{
		{name: "batch and sequence as rows", mesh: "dp=2 sp=3", inputs: []string{"x [4,6,5] dp,sp", "w [5,7]"},
			body: "rows = matmul(reshape(x type=f64[24,5]), w)\nreturn rows, reshape(rows type=f64[4,6,7])", out: "(dp+2+sp,-) (dp,sp,-)"},
		{name: "heads", mesh: "tp=2", inputs: []string{"x [6,8] -,tp"},
			body: "return transpose(reshape(x type=f64[2,3,4,2]) axes=(0,2,1,3))", out: "(-,tp,-,-)"},
		{name: "a reshape across shards", mesh: "tp=2", inputs: []string{"x [6] tp"}, body: "return exp(reshape(x type=f64[3,2]))",
			out: "(-,-)", collectives: "all_gather/tp[2,3]", cause: "f64[6] is (tp)"},
		{name: "a slice across shards", mesh: "tp=2", inputs: []string{"x [8] tp"}, body: "return slice(x type=f64[3] start=(2) step=(1))",
			out: "(-)", collectives: "all_gather/tp[2,4]"},
		{name: "even and odd columns", mesh: "tp=2", inputs: []string{"x [8] tp"},
			body: "return mul(slice(x type=f64[4] start=(0) step=(2)), slice(x type=f64[4] start=(1) step=(2)))", out: "(tp)"},
		{name: "unequal batches", mesh: "dp=2", inputs: []string{"x [4,3] dp", "y [2,3] dp"}, body: "return concat(x, y axes=(0))", out: "(dp[2:1],-)"},
		{name: "data is not interleaved", mesh: "dp=2", inputs: []string{"x [8,3] dp", "w [3,2]"},
			body: "z = matmul(x, w)\nreturn mul(slice(z type=f64[4,2] start=(0,0) step=(1,1)), slice(z type=f64[4,2] start=(4,0) step=(1,1)))",
			in:   "(dp,-) (-,-)", out: "(-,-)", collectives: "all_gather/dp[2,4,2]"},
		{name: "a gathered bias is not repeated first", mesh: "dp=2", inputs: []string{"x [4,6] dp", "b [1,6] -,dp"},
			body: "return add(broadcast(b type=f64[4,6]), x)", out: "(dp,-)", collectives: "all_gather/dp[2,1,3]"},
		{name: "labels alone shard the batch", mesh: "dp=2", inputs: []string{"x [4,6]", "w [6,8]", "y [4,8] dp"},
			body: "return reduce_sum(mul(tanh(matmul(x, w)), y) axes=(0,1))", in: "(dp,-) (-,-) (dp,-)", out: "(-,-)", collectives: "all_reduce/dp[1,1]"},
	})
}

func TestGatedActivations(t *testing.T) {
	const down = "\nreturn h, reshape(matmul(h, w2) type=f64[2,4,6])"
	const rows = "rows = reshape(x type=f64[8,6])\n"
	halves := func(w string) string {
		return rows + "z = matmul(rows, " + w + ")\nh = mul(activate(slice(z type=f64[8,4] start=(0,0) step=(1,1)) act=silu), slice(z type=f64[8,4] start=(0,4) step=(1,1)))" + down
	}
	const out, sum = "(dp,tp) (dp,-,-)", "all_reduce/tp[1,4,6]"
	run(t, []example{
		{name: "separate weights", mesh: "dp=2 tp=2", inputs: []string{"x [2,4,6] dp", "g [6,4] -,tp", "u [6,4] -,tp", "w2 [4,6] tp"},
			body: rows + "h = mul(activate(matmul(rows, g) act=silu), matmul(rows, u))" + down, out: out, collectives: sum},
		{name: "an axis of two", mesh: "dp=2 tp=2", inputs: []string{"x [2,4,6] dp", "w1 [6,2,4] -,-,tp", "w2 [4,6] tp"},
			body: halves("reshape(w1 type=f64[6,8])"), out: out, collectives: sum},
		{name: "a merged axis is interleaved", mesh: "dp=2 tp=2", inputs: []string{"x [2,4,6] dp", "w1 [6,8] -,tp", "w2 [4,6] tp"},
			body: halves("w1"), in: "(dp,-,-) (-,2+tp) (tp,-)", out: out, collectives: sum},
		{name: "the second weight alone", mesh: "dp=2 tp=2", inputs: []string{"x [2,4,6] dp", "w1 [6,8]", "w2 [4,6] tp"},
			body: halves("w1"), in: "(dp,-,-) (-,2+tp) (tp,-)", out: out, collectives: sum},
		{name: "the gate's gradient and its bias", mesh: "dp=2 tp=2", inputs: []string{"dy [4,1,6]", "z [4,2,6] dp,-,tp", "b [1,2,6]"},
			body: "s = add(z, broadcast(b type=f64[4,2,6]))\n" +
				"y = mul(activate(slice(s type=f64[4,1,6] start=(0,0,0) step=(1,1,1)) act=gelu_tanh), slice(s type=f64[4,1,6] start=(0,1,0) step=(1,1,1)))\n" +
				"dz, db = grad(y, dy, z, b) count=1\nreturn y, dz, db",
			out: "(dp,-,tp) (dp,-,tp) (-,-,tp)", collectives: "all_reduce/dp[1,2,3]"},
	})
}

func TestRowsAndTables(t *testing.T) {
	const lookup = "y = gather(table, ids axes=(0))\nreturn y, grad(y, dy, table count=1)"
	run(t, []example{
		{name: "a softmax over a sharded vocabulary", mesh: "tp=2", inputs: []string{"x [3,8] -,tp"}, body: "return log_softmax(x axes=(1))",
			out: "(-,tp)", collectives: "all_reduce/tp[3,1] all_reduce/tp[3,1]", cause: "reduce_max of log_softmax takes the maximum"},
		{name: "sharded indices", mesh: "dp=2", inputs: []string{"ids i64[6] dp", "dy [6,3]", "table [4,3]"}, body: lookup, gradients: 1,
			out: "(dp,-) (-,-)", collectives: "all_reduce/dp[4,3]"},
		{name: "a sharded table", mesh: "a=2 b=2", inputs: []string{"ids i64[16]", "dy [16,3]", "table [4,3] b+a"}, body: lookup, gradients: 1,
			out: "(-,-) (b+a,-)", collectives: "all_reduce/a+b[16,3]"},
		{name: "a stored table", mesh: "dp=2", inputs: []string{"ids i64[6] dp", "dy [6,3]", "table [4,3] dp"}, body: lookup, gradients: 1,
			out: "(dp,-) (dp,-)", collectives: "all_gather/dp[2,2,3] reduce_scatter/dp[2,2,3]"},
	})
}

func TestSpecsOfQuantization(t *testing.T) {
	const current = "amax = abs_max(x)\nscale = scale_for(amax, fill(type=f64[1] value=1) format=e4m3)\nq = quantize(x, scale format=e4m3)\n"
	blocks := func(axis string) string {
		return "d = block_scale(x format=e4m3 axes=(" + axis + "))\nreturn quantize(x, exp(neg(log(d))) format=e4m3 axes=(" + axis + ")), d"
	}
	run(t, []example{
		{name: "per tensor", mesh: "dp=2 tp=2", inputs: []string{"x [4,3,6] dp,-,tp"},
			body: current + "return q, transpose(q axes=(2,0,1)), transpose(q axes=(1,2,0)), scale",
			out:  "(dp,-,tp) (tp,dp,-) (-,tp,dp) (-)", collectives: "all_reduce/dp+tp[1]", cause: "abs_max takes the maximum"},
		{name: "rowwise blocks", mesh: "dp=2 tp=2", inputs: []string{"x [2,32,64] dp,-,tp"}, body: blocks("2"), out: "(dp,-,tp) (dp,-,tp)"},
		{name: "colwise blocks", mesh: "sp=2 tp=2", inputs: []string{"x [2,64,6] -,sp,tp"}, body: blocks("1"), out: "(-,sp,tp) (-,sp,tp)"},
		{name: "maxima travel together", mesh: "dp=2 tp=2", inputs: []string{"x [4,6] dp", "w [6,8] -,tp", "u [3]"},
			body: "return concat(abs_max(u), abs_max(x), abs_max(w) axes=(0))", out: "(-)", collectives: "all_reduce/dp+tp[3]"},
	})
	for _, x := range []string{"x [2,32] -,tp", "x [2,96] -,tp"} {
		_, err := shard.Partition(example{mesh: "tp=2", inputs: []string{x}, body: `d = block_scale(x) format=e4m3 axes=(1) "scales"` + "\nreturn d"}.build(t))
		if err == nil || !strings.Contains(err.Error(), `"scales"`) || !strings.Contains(err.Error(), "multiple of 32") {
			t.Errorf("%s: got the error %v, want one about the blocks of the node", x, err)
		}
	}
}
