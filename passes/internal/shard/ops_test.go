package shard_test

import (
	"fmt"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/passes"
	"github.com/fusegraph/fusegraph/passes/internal/shard"
)

// imported returns a Gorgonia case with its gradients as the partitioner gets it, and its inputs.
func imported(t *testing.T, build func(*optest.Kit) (*G.Node, error)) (g *graph.Graph, inputs [][]float64) {
	optest.Start(t, build, G.Float64, true, func(t *testing.T, source *G.ExprGraph) G.VM {
		m, err := optest.Interpret(source, frontend.Options{})
		check(t, err)
		optimized, err := passes.Run(m.Program.Graph, passes.Options{})
		check(t, err)
		g = optimized.Graph
		for _, in := range m.Program.Inputs {
			data, err := in.Data()
			check(t, err)
			inputs = append(inputs, data.Float64s())
		}
		return m
	})
	return g, inputs
}

// verifyEachAxis splits each axis of one input in turn, over as many ranks as divide it.
func verifyEachAxis(t *testing.T, g *graph.Graph, inputs [][]float64, input int) (collectives []shard.Collective) {
	shape := g.Inputs[input].Shape
	for axis, size := range shape {
		for _, ranks := range []int{2, 3, 4} {
			if size%ranks != 0 {
				continue
			}
			m := mesh.Mesh{{Name: "a", Size: ranks}}
			r, err := verify(g, inputs, shard.Options{Mesh: m, Inputs: map[int]mesh.Spec{input: {{Stride: shape[axis:].Len() / ranks}}}})
			if err != nil {
				t.Fatalf("axis %d of input %d over %d ranks: %v", axis, input, ranks, err)
			}
			collectives = append(collectives, r.Collectives...)
		}
	}
	return collectives
}

func TestEveryOpOnEveryAxis(t *testing.T) {
	unruly := 0
	for _, c := range optest.Cases() {
		if c.Float32Only {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			g, inputs := imported(t, c.Build)
			for input := range inputs {
				for _, collective := range verifyEachAxis(t, g, inputs, input) {
					var op string
					if _, err := fmt.Sscanf(collective.Cause, "host op %q has no sharding rule", &op); err == nil {
						unruly++
					}
				}
			}
		})
	}
	if unruly == 0 {
		t.Error("no gather was blamed on a host op")
	}
}

func TestEveryAttentionOnEveryAxis(t *testing.T) {
	for _, a := range optest.Attentions() {
		for _, keys := range []int{6, 8} {
			t.Run(fmt.Sprint(a.Name, " with ", keys, " keys"), func(t *testing.T) {
				g, inputs := imported(t, func(k *optest.Kit) (*G.Node, error) {
					nodes, err := a.Build(k, optest.AttentionSize{Heads: 4, KVHeads: 2, Queries: 6, Keys: keys, Head: 2, Unit: 1})
					return nodes.Out, err
				})
				for input, v := range g.Inputs {
					if v.Rank() == 4 && v.Len()/v.Dim(0) >= 4*6*2 { // the queries, and the seed of their gradient
						verifyEachAxis(t, g, inputs, input)
					}
				}
			})
		}
	}
}
