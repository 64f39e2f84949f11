package machine

import (
	"bytes"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/passes"
)

// feedback is an input, and a result of its type that the program may hand to it between runs.
type feedback struct{ input, output *G.Node }

// markCarried keeps in float32 the state that one run leaves for the next, since its rounding errors would add up.
func (p *program) markCarried(sig *passes.Signature, fedBack []feedback) {
	g, routes := p.Program.Graph, map[int]map[*graph.Value]route{}
	advances := func(input, output int) bool {
		if routes[input] == nil {
			routes[input] = routesFrom(g, g.Inputs[input])
		}
		return routes[input][g.Outputs[output]] == elementwise
	}
	for o, out := range p.Outputs {
		if out.Accumulates && sig.Outputs[o].Resident {
			sig.Outputs[o].Exact = true // in every plan, so that a run adds the same whether or not it is the first
		}
		if out.Kind == frontend.GradientOutput || out.Kind == frontend.UpdateOutput && isCache(g.Outputs[o]) {
			continue
		}
		for i, in := range p.Inputs {
			switch pair := (feedback{in.Node, out.Node}); {
			case out.Replaces(in) || slices.Contains(fedBack, pair):
				sig.Inputs[i].Exact, sig.Outputs[o].Exact = true, true
			case out.Kind != frontend.ValueOutput || in.Node == nil || out.Node.Op() == nil ||
				in.Type.DType != graph.F32 || out.Type.DType != graph.F32 || in.Type.Len() != out.Type.Len() || in.Type.Len() <= 1:
			case (in.Type.Len() <= mostState || !sig.Inputs[i].Resident || !sig.Outputs[o].Resident) && advances(i, o):
				sig.Inputs[i].Exact, sig.Outputs[o].Exact = true, true
			default:
				p.mayFeedBack = append(p.mayFeedBack, pair)
			}
		}
	}
}

// mostState is the elements up to which float32 costs a resident pair no time. Nor does it cost a pair that crosses the bus.
const mostState = 16 << 10

// route is how a value depends on an input. The greatest of its operands' counts.
type route uint8

const (
	unrelated route = iota
	indirect
	// elementwise looks like the next value of a state, which should keep float32 even before it is first fed back.
	elementwise
	multiplied // a matmul rounds the input in any case
)

func routesFrom(g *graph.Graph, input *graph.Value) map[*graph.Value]route {
	routes := map[*graph.Value]route{input: elementwise}
	for _, n := range g.Nodes {
		r := unrelated
		for _, v := range n.In {
			r = max(r, routes[v])
		}
		switch class := n.Op.Class(); {
		case r == unrelated:
			continue
		case n.Op.Has(graph.Multiplies) || n.Op.Has(graph.Attends):
			r = multiplied
		case r == elementwise && class != graph.Elementwise && class != graph.View && n.Op != graph.Concat && n.Op != graph.Pad:
			r = indirect
		}
		for _, v := range n.Out {
			routes[v] = r
		}
	}
	return routes
}

// isCache reports whether an update stores rows that it never computes with again.
func isCache(v *graph.Value) bool {
	for len(v.Node.In) == 1 {
		v = v.Node.In[0]
	}
	return v.Node.Op == graph.Overwrite
}

// noteFeedback looks for inputs that now hold what the last run gave.
func (m *Machine) noteFeedback() {
	for _, pair := range m.current.mayFeedBack {
		given, result := resident.OnHost(pair.input.Value()), resident.OnHost(pair.output.Value())
		if given == nil || result == nil || slices.Contains(m.fedBack, pair) {
			continue
		}
		a, _ := gvalue.Bytes(given)
		b, _ := gvalue.Bytes(result)
		if a != nil && bytes.Equal(a, b) {
			m.fedBack = append(m.fedBack, pair)
		}
	}
}
