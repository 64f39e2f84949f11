package frontend_test

import (
	"io"
	"log"
	"os"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

func interpret(t *testing.T, g *G.ExprGraph, opts frontend.Options) *optest.Interpreter {
	t.Helper()
	m, err := optest.Interpret(g, opts)
	optest.Must(t, err)
	return m
}

func interpreter(t *testing.T, g *G.ExprGraph) G.VM { return interpret(t, g, frontend.Options{}) }

func TestOps(t *testing.T) {
	for _, c := range append(optest.Cases(), optest.Programs(60)...) {
		t.Run(c.Name, func(t *testing.T) {
			c.Check(t, func(t *testing.T, g *G.ExprGraph) G.VM {
				m := interpret(t, g, frontend.Options{})
				if onHost := m.Count(graph.Host) > 0; onHost != c.Host {
					t.Errorf("on the host: %v", onHost)
				}
				return m
			})
		})
	}
}

// The docs say where Gorgonia is wrong, so the table must be right about that too.
func TestStockFaults(t *testing.T) {
	log.SetOutput(io.Discard) // GroupNorm's gradient logs its operand
	defer log.SetOutput(os.Stderr)
	for _, c := range optest.Cases() {
		if c.Stock == optest.Crashes || c.Float32Only {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			gradients := c.Stock == optest.None || c.Stock == optest.WrongGradient
			ours := optest.Start(t, c.Build, G.Float64, gradients, interpreter)
			stock := optest.Start(t, c.Build, G.Float64, gradients, optest.Stock)
			if right := optest.Near(stock.Value(t), ours.Value(t), 1e-9); right == (c.Stock == optest.WrongValue) {
				t.Fatalf("the TapeMachine's value is right: %v", right)
			}
			if !gradients {
				return
			}
			if right := optest.Near(stock.Gradients(t), ours.Gradients(t), 1e-9); right == (c.Stock == optest.WrongGradient) {
				t.Errorf("the TapeMachine's gradients are right: %v", right)
			}
		})
	}
}
