package tests

import (
	"fmt"
	"maps"
	"math"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

// spelling is a program, and how to run it.
type spelling struct {
	write                  func(s *speller) *G.Node
	choose                 func() func(topic string, options []string) string // makes the same choices each time
	grad, eval, accumulate bool
	costExponent           float64                             // gradients are near this power of two
	hostile, stock         bool                                // as in a speller
	options                func(s *speller) []fusegraph.Option // may be nil
}

// build returns the program's speller, and a function that takes away what a run gave. The gradients come last.
func (p spelling) build(t tester, dt tensor.Dtype) (*speller, func() []list) {
	s := &speller{net: newNet(dt), choose: p.choose(), counts: map[string]int{}, hostile: p.hostile, stock: p.stock}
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
	if !p.grad {
		s.weights = nil
	}
	if s.weights != nil {
		cost := must(G.Sum(must(G.HadamardProd(y, s.random(1, y.Shape()...)))))
		if p.costExponent != 0 {
			cost = must(G.Mul(cost, s.constant(math.Exp2(p.costExponent))))
		}
		_, err := G.Grad(cost, s.weights...)
		accepted(err)
	}
	return s, func() (results []list) {
		for _, v := range values {
			results = append(results, take(t, v))
		}
		for _, n := range s.states {
			results = append(results, floats(t, n.Value()))
		}
		if s.weights != nil { // on one scale, since some are 0 but for rounding, such as that of K's bias
			var all list
			for _, w := range s.weights {
				v, err := w.Grad()
				check(t, err)
				if all = append(all, floats(t, v)...); !p.accumulate {
					G.ZeroValue(v)
				}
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

// statefulRuns is how often a program runs if it carries anything from run to run.
const statefulRuns = 4

// play runs the program, and joins the results of all its runs but the second, whose state stays where the machine keeps it.
func (p spelling) play(t tester, s *speller, vm G.VM, results func() []list) (all []list) {
	t.Helper()
	runs := 1
	if p.accumulate || s.states != nil || s.feeds != nil {
		runs = statefulRuns
	}
	for run := range runs {
		for _, feed := range s.feeds {
			feed(run)
		}
		if check(t, vm.RunAll()); run != 1 {
			all = append(all, results()...)
		}
	}
	return all
}

const (
	spellingSeed     = 11
	float32Tolerance = 5e-5
)

// countingInterpreter draws new random numbers on each run, as a machine does.
type countingInterpreter struct{ *optest.Interpreter }

func (m countingInterpreter) RunAll() error {
	defer func() { m.Run++ }()
	return m.Interpreter.RunAll()
}

// interpret gives the results of the float64 interpreter on the imported graph. With rounding, that is perturbed.
func (p spelling) interpret(t tester, rounding *noise) []list {
	t.Helper()
	s, results := p.build(t, tensor.Float64)
	reference, err := optest.Interpret(s.ExprGraph, frontend.Options{Eval: p.eval, Accumulate: p.accumulate})
	check(t, err)
	defer func() { check(t, reference.Close()) }()
	reference.Seed = spellingSeed
	if rounding != nil {
		reference.Program.Graph = perturbed(t, reference.Program.Graph, s.exact, rounding)
	}
	return p.play(t, s, countingInterpreter{reference}, results)
}

// run gives the results of a machine.
func (p spelling) run(t tester, dt tensor.Dtype, opts ...fusegraph.Option) (*speller, *fusegraph.Report, []list) {
	t.Helper()
	s, results := p.build(t, dt)
	opts = append(opts, fusegraph.WithSeed(spellingSeed))
	if p.eval {
		opts = append(opts, fusegraph.EvalMode())
	}
	if p.accumulate {
		opts = append(opts, fusegraph.BindDualValues(), fusegraph.WithDeterministic())
	}
	if p.options != nil {
		opts = append(opts, p.options(s)...)
	}
	m := machine(t, s.ExprGraph, opts...)
	got := p.play(t, s, m, func() []list {
		check(t, m.Download())
		return results()
	})
	return s, m.Report(), got
}

// verify compares a machine with the float64 interpreter on the unoptimized graph, whose results it returns.
func (p spelling) verify(t tester, dt tensor.Dtype, device fusegraph.Option) []list {
	t.Helper()
	want := p.interpret(t, nil)
	p.hostile = true
	s, report, results := p.run(t, dt, device)
	tolerance := map[tensor.Dtype]float64{tensor.Float32: float32Tolerance, tensor.Float64: 1e-11}[dt]
	for i, got := range results {
		wantClose(t, fmt.Sprintf("%v result %d, with gradients %v", dt, i, p.grad), got, want[i], tolerance)
	}
	if s.flawed || s.mixed {
		return want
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
	return want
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
