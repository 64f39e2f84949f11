package tests

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/frontend"
	"github.com/fusegraph/fusegraph/internal/optest"
)

// spelling is a program, and how to run it.
type spelling struct {
	write        func(s *speller) *G.Node
	choose       func() func(topic string, options []string) string // makes the same choices each time
	grad, eval   bool
	views, stock bool                                // as in a speller
	options      func(s *speller) []fusegraph.Option // may be nil
}

// build returns the program's speller, and a function that takes away what a run gave.
func (p spelling) build(t tester, dt tensor.Dtype) (*speller, func() []list) {
	s := &speller{net: newNet(dt), choose: p.choose(), counts: map[string]int{}, views: p.views, stock: p.stock}
	defer func() {
		// Gorgonia takes a matrix with an axis of size 1 for a vector in some ops, and not in others. And a
		// second user of a broadcast's insides gives them gradients of two ranks.
		if s.flawed {
			if refusal := recover(); refusal != nil {
				if _, ok := refusal.(error); !ok {
					panic(refusal)
				}
				t.Skipf("Gorgonia cannot build this program: %v", refusal)
			}
		}
	}()
	y := p.write(s)
	s.read = append(G.Nodes{y}, s.read...)
	values := make([]G.Value, len(s.read))
	for i, n := range s.read {
		G.Read(n, &values[i])
	}
	if p.grad {
		_, err := G.Grad(must(G.Sum(must(G.HadamardProd(y, s.random(1, y.Shape()...))))), s.weights...)
		accepted(err)
	}
	return s, func() (results []list) {
		for _, v := range values {
			results = append(results, take(t, v))
		}
		if p.grad { // on one scale, since some are 0 but for rounding, such as that of K's bias
			var all list
			for _, w := range s.weights {
				v, err := w.Grad()
				check(t, err)
				all = append(all, take(t, v)...)
			}
			results = append(results, all)
		}
		return results
	}
}

// take returns v's elements and zeroes them, so that a later run cannot pass by leaving them alone.
func take(t tester, v G.Value) list {
	defer G.ZeroValue(v)
	return floats(t, v)
}

const spellingSeed = 11

// interpret gives the results of the float64 interpreter on the imported graph.
func (p spelling) interpret(t tester) []list {
	t.Helper()
	s, results := p.build(t, tensor.Float64)
	reference, err := optest.Interpret(s.ExprGraph, frontend.Options{Eval: p.eval})
	check(t, err)
	reference.Seed = spellingSeed
	check(t, reference.RunAll())
	defer func() { check(t, reference.Close()) }()
	return results()
}

// verify compares a machine with the float64 interpreter on the unoptimized graph.
func (p spelling) verify(t tester, dt tensor.Dtype, device fusegraph.Option) {
	t.Helper()
	want := p.interpret(t)
	opts := []fusegraph.Option{device, fusegraph.WithSeed(spellingSeed)}
	if p.eval {
		opts = append(opts, fusegraph.EvalMode())
	}
	p.views = true
	s, results := p.build(t, dt)
	if p.options != nil {
		opts = append(opts, p.options(s)...)
	}
	report := runOnce(t, s.ExprGraph, opts...).Report()
	tolerance := map[tensor.Dtype]float64{tensor.Float32: 5e-5, tensor.Float64: 1e-11}[dt]
	for i, got := range results() {
		wantClose(t, fmt.Sprintf("%v result %d, with gradients %v", dt, i, p.grad), got, want[i], tolerance)
	}
	if s.flawed {
		return
	}
	for _, op := range []string{"residual_dropout_bias", "dual_gemm_glu", "attention"} {
		if got := report.Count(op); got != s.counts[op] {
			t.Errorf("with gradients %v: got %d of %s, want %d\n%v", p.grad, got, op, s.counts[op], report)
		}
	}
	for _, text := range s.reports {
		if !strings.Contains(report.String(), text) {
			t.Errorf("the report does not mention %q:\n%v", text, report)
		}
	}
}

// eachChoice calls f with sets of choices in which every option of every topic occurs.
func eachChoice(t *testing.T, write func(*speller) *G.Node, f func(t *testing.T, p spelling)) {
	type variant struct {
		name   string
		forced map[string]string
	}
	variants, seen := []variant{{"usual", map[string]string{}}}, map[string]bool{}
	for i := 0; i < len(variants); i++ {
		forced := variants[i].forced
		p := spelling{write: write, choose: func() func(string, []string) string {
			return func(topic string, options []string) string {
				if !seen[topic] { // some topics only come up after an unusual choice
					seen[topic] = true
					for _, option := range options[1:] {
						next := variant{topic + " " + option, maps.Clone(forced)}
						next.forced[topic] = option
						variants = append(variants, next)
					}
				}
				if option, ok := forced[topic]; ok {
					return option
				}
				return options[0]
			}
		}}
		p.build(t, tensor.Float64) // finds the topics even if -run skips this variant
		t.Run(variants[i].name, func(t *testing.T) {
			t.Parallel()
			f(t, p)
		})
	}
}

func TestSpellings(t *testing.T) {
	for name, pattern := range map[string]func(*speller, *G.Node) *G.Node{
		"residual": (*speller).residual, "gate": (*speller).gate, "matrix gate": (*speller).matrixGate, "attention": (*speller).selfAttention,
	} {
		t.Run(name, func(t *testing.T) {
			eachChoice(t, func(s *speller) *G.Node { return pattern(s, s.weight(1, 2, 5, 6)) }, func(t *testing.T, p spelling) {
				for _, mode := range [][2]bool{{false, false}, {false, true}, {true, false}} {
					p.grad, p.eval = mode[0], mode[1]
					p.verify(t, tensor.Float64, fusegraph.WithDevice("cpu"))
				}
				eachDevice(t, func(t *testing.T, device fusegraph.Option) { p.verify(t, tensor.Float32, device) })
			})
		})
	}
}
