package fusegraph

import (
	"slices"

	"github.com/fusegraph/fusegraph/frontend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/engine"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/resident"
)

// findUpdates lets the ops that overwrite an input, such as a KV cache, do so in
// its resident memory. One that is also read out goes through the host, as
// do all where a run may be repeated to find its loss scale.
func (p *program) findUpdates(sig *engine.Signature, scalesLoss bool) {
	repeats := scalesLoss && slices.ContainsFunc(p.Program.Graph.Nodes, func(n *graph.Node) bool { return n.Op == graph.Grad || n.Op == graph.Seed })
	p.updates = map[int]int{}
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
	sig.Update = p.updates
}

// finishUpdate makes an input's new contents the truth for every machine.
func (p *program) finishUpdate(output int) error {
	out := p.Outputs[output]
	input, inPlace := p.updates[output]
	switch {
	case !inPlace:
		if err := out.Deliver(p.buffers[output]); err != nil {
			return err
		}
		if t := resident.Find(out.Node.Value()); t != nil {
			return t.Upload()
		}
	case p.foreign[out.Node] == nil:
		i := slices.IndexFunc(p.Plan.Params, func(b *plan.Buffer) bool { return b.Home == plan.InOut && b.Index == input })
		device, d, t := p.Device(engine.Role{Index: input}), p.Plan.Params[i].DType, p.held[input].tensor
		memory, err := t.On(device, d)
		if err != nil {
			return err
		}
		t.Updated([]resident.Copy{{Device: device, DType: d, Memory: memory}})
	}
	return nil
}
