package frontend

import (
	"errors"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/parallel"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// A step inside a run gets a node only when the user asks for it. From then on the run computes its value
// and its gradient, and binds them itself, since the machine may be older than the node. Those of the
// last execution are computed again, from what that was given, unless it was cheaper to keep all of them.

// latest is what the last execution of a run was given.
type latest struct {
	valid  bool
	served demand
	drawn  philox.State
	// inputs are copies, since a solver changes weights in place. Where keeper Keeps one, it is not filled in yet.
	inputs []graph.Tensor
	keeper Runner
	// These are empty until a backward pass has followed.
	lastSeeded []int
	lastSeeds  []graph.Tensor
	// all has each step's value, if the execution has kept those in the place of its inputs.
	all []graph.Tensor
}

func copyInto(dst *graph.Tensor, src graph.Tensor) {
	if len(dst.Bytes) != len(src.Bytes) || dst.DType != src.DType {
		*dst = graph.NewTensor(src.Type, nil)
	}
	parallel.Bytes(len(src.Bytes), func(from, to int) { copy(dst.Bytes[from:to], src.Bytes[from:to]) })
}

// smallInside lists all steps if their values are far smaller than the operands, as with a batch of one. Otherwise it returns nil.
func (r *run) smallInside() []int {
	const large, small = 1 << 16, 8
	elements := func(types []graph.Type) (n int) {
		for _, t := range types {
			n += t.Len()
		}
		return n
	}
	if elements(r.in) < max(large, small*elements(r.out)) {
		return nil
	}
	return lists.Tabulate(len(r.steps), func(i int) int { return i })
}

// remember follows a forward pass.
func (r *run) remember(p *runPlan, in []graph.Tensor, random philox.State) {
	if r.valid = slices.ContainsFunc(r.steps, func(s *step) bool { return s.inner && !s.asked }); !r.valid {
		return
	}
	if r.served, r.drawn, r.keeper = p.demand, random, p.Runner; len(r.inputs) != len(in) {
		r.inputs = make([]graph.Tensor, len(in))
	}
	for i, t := range in {
		if !p.Keeps(i) {
			copyInto(&r.inputs[i], t)
		}
		r.inputs[i].Type = t.Type
	}
}

func (r *run) rememberSeeds(seeded []int, seeds []graph.Tensor) {
	if r.lastSeeded = seeded; len(r.lastSeeds) != len(seeds) {
		r.lastSeeds = make([]graph.Tensor, len(seeds))
	}
	for i, t := range seeds {
		copyInto(&r.lastSeeds[i], t)
		r.lastSeeds[i].Type = t.Type
	}
}

// recall completes the inputs.
func (r *run) recall() error {
	if !r.valid || r.keeper == nil {
		return nil
	}
	for i, t := range r.inputs {
		if r.keeper.Keeps(i) {
			r.inputs[i] = graph.NewTensor(t.Type, nil)
			if err := r.keeper.Recall(i, r.inputs[i].Bytes); err != nil {
				return err
			}
		}
	}
	r.keeper = nil
	return nil
}

// nodeOf returns the node that gives a step's value to the rest of the graph.
func (r *run) nodeOf(i int) *G.Node {
	s := r.steps[i]
	if s.node != nil {
		return s.node
	}
	if s.slice == nil {
		s.node = r.pick(i, s.Name)
	} else { // only a node with Gorgonia's own op takes new bounds
		s.node = G.Must(G.ApplyOp(s.slice.op, r.nodeOf(s.in[0]-len(r.in))))
	}
	*nodeName.of(s.node) = s.name
	// The LispMachine takes a node without users for a cost, and Backpropagate refuses one whose only user has no gradient.
	if users := *graphUsers.of(r.node.Graph()); s.inner {
		users[s.node] = append(users[s.node], r.node)
	}
	return s.node
}

// ask makes a step's node ready for the user.
func (r *run) ask(i int) (*G.Node, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, n := r.steps[i], r.nodeOf(i)
	if s.asked {
		return n, nil
	}
	s.asked = true
	r.need(i)
	r.linkTotal(i)
	switch {
	case !s.inner:
	case r.valid:
		return n, r.replay(i)
	case r.all != nil:
		Bind(n, detached(r.all[i]))
	}
	return n, nil
}

// show delivers a result. Later steps are not its users in the graph, so a subgraph may lack its node and its Reads.
func (r *run) show(i int, t graph.Tensor, v G.Value) (err error) {
	s := r.steps[i]
	if !s.inner {
		return nil
	}
	if s.asked {
		Bind(s.node, detached(t))
	}
	for _, user := range (*graphUsers.of(r.node.Graph()))[s.node] {
		if kindOf(user) != "readOp" {
			continue
		}
		if into := attrsOf(user.Op()).readTarget(); r.underLisp() {
			*into = v
		} else {
			err = errors.Join(err, read(into, v))
		}
	}
	return err
}

// detached copies a result, which one of Gorgonia's ops may overwrite even under TraceExec.
func detached(t graph.Tensor) G.Value {
	return gvalue.New(graph.Tensor{Type: t.Type, Bytes: clone(t.Bytes)})
}

func (r *run) hasInnerGradient(i int) bool {
	return r.steps[i].asked && r.steps[i].inner && r.out[i].DType.IsFloat()
}

// innerSlots lists the steps whose gradient the user may look at, and Gorgonia cannot know.
func (op *tupleOp) innerSlots() (slots []int) {
	for _, i := range op.picked {
		if op.of == nil && op.run.hasInnerGradient(i) {
			slots = append(slots, len(op.in)+i)
		}
	}
	return slots
}

// linkTotal gives a step a Deriv that has the share of its uses inside the run too.
func (r *run) linkTotal(i int) {
	s := r.steps[i]
	if r.backward == nil || !r.hasInnerGradient(i) {
		return
	}
	name := "gradient of " + s.Name
	if outer := s.node.Deriv(); outer != nil {
		s.total = r.backward.pick(len(r.in)+i, name, outer)
		*nodeDeriv.of(s.node) = s.total
	} else {
		s.total = r.backward.pick(len(r.in)+i, name)
		G.SetDerivOf(s.total, s.node)
	}
	G.WithGroupName("gradients")(s.total)
}

// deriv is the Deriv that Backpropagate has given n.
func deriv(n *G.Node) *G.Node {
	d := n.Deriv()
	if d == nil {
		return nil
	}
	if p, ok := d.Op().(*pickOp); !ok || p.of.of == nil || p.index < len(p.of.of.in) || p.of.run.steps[p.index-len(p.of.of.in)].node != n {
		return d
	}
	if in := operands(d); len(in) > 1 {
		return in[1]
	}
	return nil
}

// showTotal follows a backward pass that has computed a step's inner gradient.
func (r *run) showTotal(i int, inner graph.Tensor) (err error) {
	s, total := r.steps[i], detached(inner)
	if k := slices.Index(r.lastSeeded, i); k >= 0 {
		err = gvalue.Add(total, r.lastSeeds[k].Bytes)
	}
	Bind(s.total, total)
	if err == nil && deriv(s.node) != nil && dualOf(s.node) != nil { // the machine adds up only the outer share
		err = addGradient(s.node, inner.Bytes)
	}
	return err
}

// replay gives a step that has just been asked for its value and gradient in the last execution.
func (r *run) replay(i int) (err error) {
	d := demand{training: r.served.training, moving: r.served.moving, results: []int{i}}
	if r.lastSeeded != nil && r.hasInnerGradient(i) {
		d.seeded, d.slots = r.lastSeeded, []int{len(r.in) + i}
	}
	p, err := r.newPlan(d)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.close()) }()
	if err := r.recall(); err != nil {
		return err
	}
	out, err := p.begin(r.inputs, r.drawn, nil)
	if err != nil {
		return err
	}
	if Bind(r.steps[i].node, gvalue.New(out[0])); d.seeded == nil {
		return nil
	}
	if out, err = p.finish(r.lastSeeds); err != nil {
		return err
	}
	switch n := r.steps[i].node; {
	case r.steps[i].total != nil:
		return r.showTotal(i, out[0])
	case dualOf(n) != nil:
		return addGradient(n, out[0].Bytes)
	default:
		bindGradient(n, gvalue.New(out[0]))
		return nil
	}
}
