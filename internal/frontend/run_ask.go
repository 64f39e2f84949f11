package frontend

import (
	"errors"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// A step inside a run gets a node only when the user asks for it. From then on the run computes its value
// and its gradient, and binds them itself, since the machine may be older than the node.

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
	case !s.inner, r.outcomes.last != nil && r.outcomes.last.lacks.has(i):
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
