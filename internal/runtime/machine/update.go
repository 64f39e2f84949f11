package machine

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// findUpdates lets the ops that overwrite an input, such as a KV cache, do so in
// its resident memory. One that is also read out goes through the host, as
// do all where a run may be repeated to find its loss scale.
func (p *program) findUpdates(sig *passes.Signature, scalesLoss bool) {
	repeats := scalesLoss && slices.ContainsFunc(p.Program.Graph.Nodes, func(n *graph.Node) bool { return n.Op == graph.Grad || n.Op == graph.Seed })
	p.updates, p.updated = map[int]int{}, map[int][]resident.Copy{}
	for i, out := range p.Outputs {
		if out.Kind != frontend.UpdateOutput {
			continue
		}
		input := slices.IndexFunc(p.Inputs, func(in *frontend.Input) bool { return in.Node == out.Node })
		read := slices.ContainsFunc(p.Outputs, func(o *frontend.Output) bool { return o != out && o.Node == out.Node })
		if sig.Inputs[input].Resident && !read && !repeats {
			p.updates[i], sig.Outputs[i] = input, sig.Inputs[input]
		}
	}
	sig.Update, p.repeatable = p.updates, onlyOverwrites(p.Program.Graph, p.updates)
}

// onlyOverwrites reports whether g reads each updated input only after it has replaced some of its rows, as it does a cache.
func onlyOverwrites(g *graph.Graph, updates map[int]int) bool {
	if len(updates) == 0 {
		return true
	}
	users := map[*graph.Value][]*graph.Node{}
	for _, n := range g.Nodes {
		for _, v := range n.In {
			users[v] = append(users[v], n)
		}
	}
	for output, input := range updates {
		v := g.Inputs[input]
		for len(users[v]) == 1 && len(users[v][0].In) == 1 {
			v = users[v][0].Out[0]
		}
		if len(users[v]) != 1 || users[v][0].Op != graph.Overwrite || users[v][0].In[0] != v || !isCache(g.Outputs[output]) {
			return false
		}
	}
	return true
}

// forUpdate returns the memory in which a run overwrites a resident input.
func (p *program) forUpdate(input int, device target.Device, d graph.DType) (_ target.Memory, err error) {
	if p.updated[input], err = p.held[input].Tensor.ForUpdate(device, d, p.updated[input][:0]); err != nil {
		return nil, err
	}
	return p.updated[input][0].Memory, nil
}
