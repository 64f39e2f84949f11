package match

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
)

const header = "fusegraph 1\nx = input() type=f32[2]\ny = input() type=f32[2]\n"

func parse(t *testing.T, body string) *graph.Graph {
	t.Helper()
	g, err := graph.Parse(header + body)
	if err != nil {
		t.Fatal(err)
	}
	return g
}

// The engine does not know whether a rule is true, so these need not be.
func TestSweep(t *testing.T) {
	x := Any("x")
	unary := func(op graph.Op) func(*Match) *graph.Value {
		return func(m *Match) *graph.Value { return m.B.Op(op, m.Value("x")) }
	}
	sinOfExp := &Rule{Name: "r", Match: Op(graph.Sin, Op(graph.Exp, x)), Rewrite: unary(graph.Abs), Explains: true}
	shared := *sinOfExp
	shared.Shared = true
	dropNeg := &Rule{Name: "drop", Match: Op(graph.Neg, x), Rewrite: func(m *Match) *graph.Value { return m.Value("x") }}
	for _, c := range []struct {
		name, in, want, remark, err string
		rules                       []*Rule
	}{
		{name: "either order", in: "return add(y, exp(x)), sub(y, exp(y))", want: "return abs(x), sub(y, exp(y))",
			rules: []*Rule{{Match: Either(Op(graph.Add, Op(graph.Exp, x), Any("y")), Op(graph.Sub, Op(graph.Exp, x), Any("y"))), Rewrite: unary(graph.Abs)}}},
		{name: "a name twice", in: "return mul(x, x), mul(x, y)", want: "return abs(x), mul(x, y)",
			rules: []*Rule{{Match: Op(graph.Mul, x, x), Rewrite: unary(graph.Abs)}}},
		{name: "escape", in: "return sin(exp(x)), cos(exp(x))", want: "return sin(exp(x)), cos(exp(x))",
			remark: "the result of exp is also used by cos", rules: []*Rule{sinOfExp}},
		{name: "escape through a merge", in: "return exp(neg(x)), sin(exp(x))", want: "return exp(x), sin(exp(x))",
			remark: "the result of exp is also read; to fuse, do not Read it or make it an output", rules: []*Rule{dropNeg, sinOfExp}},
		{name: "shared", in: "return sin(exp(x)), exp(x)", want: "e = exp(x)\nreturn abs(x), e", rules: []*Rule{&shared}},
		{name: "a dropped draft is no user", in: "return sin(exp(x))", want: "return abs(x)",
			rules: []*Rule{{Match: Op(graph.Sin, x), Rewrite: func(m *Match) *graph.Value { unary(graph.Cos)(m); return nil }}, sinOfExp}},
		{name: "what a rule builds is rewritten", in: "return cos(x)", want: "return abs(x)", rules: []*Rule{sinOfExp, dropNeg,
			{Match: Op(graph.Cos, x), Rewrite: func(m *Match) *graph.Value { return m.B.Op(graph.Sin, m.B.Op(graph.Neg, unary(graph.Exp)(m))) }}}},
		{name: "cycle", in: "return cos(x)", want: "return cos(x)",
			rules: []*Rule{{Match: Op(graph.Cos, x), Rewrite: func(m *Match) *graph.Value { return m.B.Op(graph.Abs, m.Root) }}}},
		{name: "rules that undo each other", in: "return cos(x)", want: "return sin(x)",
			rules: []*Rule{{Match: Op(graph.Cos, x), Rewrite: unary(graph.Sin)}, {Match: Op(graph.Sin, x), Rewrite: unary(graph.Cos)}}},
		{name: "a detour", in: "return cos(x)", want: "return cos(x)", rules: []*Rule{dropNeg,
			{Match: Op(graph.Cos, x), Rewrite: func(m *Match) *graph.Value { return m.B.Op(graph.Cos, unary(graph.Neg)(m)) }}}},
		{name: "endless", in: "return cos(x)", err: `"grow" never settles`,
			rules: []*Rule{{Name: "grow", Match: Op(graph.Cos, x), Rewrite: func(m *Match) *graph.Value { return m.B.Op(graph.Cos, unary(graph.Neg)(m)) }}}},
		{name: "another type", in: "return cos(x)", err: "replaced f32[2] by f32[1,2]",
			rules: []*Rule{{Match: Op(graph.Cos, x), Rewrite: func(m *Match) *graph.Value { return m.B.Reshape(m.Value("x"), 1, 2) }}}},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := parse(t, c.in)
			out, err := Sweep(g, c.rules, probe.New(g, nil))
			if err != nil || c.err != "" {
				if err == nil || c.err == "" || !strings.Contains(err.Error(), c.err) {
					t.Fatalf("got the error %v, want %q", err, c.err)
				}
				return
			}
			if got, want := out.Graph.String(), parse(t, c.want).String(); got != want {
				t.Errorf("got\n%s\nwant\n%s", got, want)
			}
			var remarks string
			for _, r := range out.Remarks {
				remarks += r.Detail
			}
			if remarks != c.remark {
				t.Errorf("got the remarks %q, want %q", remarks, c.remark)
			}
		})
	}
}
