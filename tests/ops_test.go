package tests

import (
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

func TestEveryOp(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, c := range optest.Cases() {
			t.Run(c.Name, func(t *testing.T) {
				t.Parallel() // on a GPU, most of the time goes to compiling
				c.Check(t, func(t *testing.T, g *G.ExprGraph) G.VM {
					m := machine(t, g, device)
					if r := m.Report(); (r.HostOps > 0) != c.Host {
						t.Errorf("want host ops: %v, got\n%v", c.Host, r)
					}
					return m
				})
			})
		}
	})
}

func TestEveryWayToDifferentiate(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, d := range optest.Derivations() {
			t.Run(d.Name, func(t *testing.T) {
				t.Parallel()
				d.Check(t, func(t *testing.T, g *G.ExprGraph) G.VM { return machine(t, g, device) })
			})
		}
	})
}
