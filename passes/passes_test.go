package passes

import (
	"os"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
)

func TestBadArguments(t *testing.T) {
	g := parse(t, powered, "").Graph
	for want, run := range map[string]func() (*Result, error){
		"the graph is nil": func() (*Result, error) { return Run(nil, Options{}) },
		`no rule "atention"; the rules are activation, attention,`: func() (*Result, error) {
			return Run(g, Options{Without: []string{"atention"}})
		},
		"before it is defined": func() (*Result, error) { return Run(&graph.Graph{Nodes: g.Nodes, Outputs: g.Outputs}, Options{}) },
	} {
		if _, err := run(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v, want one with %q", err, want)
		}
	}
}

func TestRunLeavesItsGraphAlone(t *testing.T) {
	p := parse(t, maskedAttention, rows("1000 1100 1110 1111", "-1e9")).withGradients(t)
	before := p.String()
	first, second := p.optimize(t).Graph.String(), p.optimize(t).Graph.String()
	if p.String() != before || first != second {
		t.Errorf("the graph went from\n%s\nto\n%v\nand gave\n%s\nand then\n%s", before, p.Graph, first, second)
	}
}

func TestDocsListEveryRule(t *testing.T) {
	page, err := os.ReadFile("../docs/internals/fusions.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range ruleNames() {
		if !strings.Contains(string(page), "| `"+name+"` |") {
			t.Errorf("docs/internals/fusions.md has no row for the rule %s", name)
		}
	}
}

// Lowering expands a fused node, and relies on its nodes being those that the gradient reads.
func TestGradientSharesTheForwardMatMuls(t *testing.T) {
	p := parse(t, `fusegraph 1
x = input() type=f64[2,3,4] "x"
w = input() type=f64[1,4,10] "w"
b = input() type=f64[1,1,10] "b"
p = add(broadcast(b type=f64[2,3,10]), matmul(x, broadcast(w type=f64[2,4,10])))
z = slice(p) type=f64[2,3,5] start=(0,0,0) step=(1,1,1)
return mul(mul(z, sigmoid(z)), slice(p type=f64[2,3,5] start=(0,0,5) step=(1,1,1)))
`, "").withGradients(t)
	optimized := p.optimize(t)
	p.agrees(t, optimized, 1e-12)
	g, err := graph.Expand(optimized.Graph, func(*graph.Node) bool { return false })
	if err != nil {
		t.Fatal(err)
	}
	r := &compilation{Result: &Result{Graph: g}}
	if err := count(r); err != nil {
		t.Fatal(err)
	}
	if r.Counts[graph.MatMul] != 4 || r.Counts[graph.ReduceSum] != 1 || r.Counts[graph.Sigmoid] != 1 || r.Counts[graph.Pad] != 0 {
		t.Errorf("want 2 forward and 2 backward matmuls, one sum, one sigmoid and no pad, got\n%v", g)
	}
}

// Allocations stand in for time, which is too noisy to test.
func TestWorkIsLinear(t *testing.T) {
	for _, kind := range randgraph.LargeKinds() {
		allocations := func(n int) float64 {
			g, err := randgraph.Large(kind, n)
			return testing.AllocsPerRun(1, func() {
				if _, failure := Run(g, Options{}); err != nil || failure != nil {
					t.Fatal(err, failure)
				}
			})
		}
		if small, big := allocations(250), allocations(1000); big > 4.5*small {
			t.Errorf("%s: four times the nodes take %.1f times the allocations", kind, big/small)
		}
	}
}
