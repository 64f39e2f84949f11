package frontend

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// A subgraph has each run whole, with operands that its roots do not depend on, such as the labels when it predicts.
// Gorgonia's machines refuse an input without a value, so those get a stand-in, and only a result that needs one fails.

// unbound is the value of such an input until Let replaces it.
type unbound struct {
	name  string
	t     graph.Type
	dtype tensor.Dtype
}

func (u *unbound) Shape() tensor.Shape      { return tensor.Shape(slices.Clone(u.t.Shape)) }
func (u *unbound) Size() int                { return u.t.Len() }
func (u *unbound) Dtype() tensor.Dtype      { return u.dtype }
func (*unbound) Data() any                  { return nil }
func (*unbound) Uintptr() uintptr           { return 0 }
func (*unbound) MemSize() uintptr           { return 0 }
func (*unbound) Format(s fmt.State, _ rune) { _, _ = fmt.Fprint(s, "<unbound>") }
func (u *unbound) Clone() (any, error)      { return u, nil }
func (u *unbound) ZeroValue() G.Value       { return gvalue.New(graph.NewTensor(u.t, nil)) }

// standInForUnbound gives a stand-in to each input without a value that only runs read, and that some step can do without.
func (r *run) standInForUnbound() {
	outside := func(user *G.Node) bool { return runOf(user) == nil }
	for i, x := range operands(r.node) {
		if x.Op() != nil || x.Value() != nil || slices.ContainsFunc((*graphUsers.of(x.Graph()))[x], outside) {
			continue
		}
		u := &unbound{r.names[i], r.in[i], x.Dtype()}
		slots := make([]*unbound, len(r.in))
		if slots[i] = u; slices.Contains(r.spread(slots), nil) {
			Bind(x, u)
		}
	}
}

// lacking has, by result, an unbound input that it depends on, or nil. It is empty if all operands are bound.
type lacking []*unbound

// spread follows the unbound operands through the steps.
func (r *run) spread(slots []*unbound) lacking {
	for _, s := range r.steps {
		var u *unbound
		if k := slices.IndexFunc(s.in, func(slot int) bool { return slots[slot] != nil }); k >= 0 {
			u = slots[s.in[k]]
		}
		slots = append(slots, u)
	}
	return slots[len(r.in):]
}

func (l lacking) has(result int) bool { return l != nil && l[result] != nil }

// check fails if one of the results cannot be computed.
func (l lacking) check(results ...int) error {
	if k := slices.IndexFunc(results, l.has); k >= 0 {
		return l[results[k]].err()
	}
	return nil
}

// without returns the results that can be computed.
func (l lacking) without(results []int) []int {
	if l == nil {
		return results
	}
	return slices.DeleteFunc(slices.Clone(results), l.has)
}

func (u *unbound) err() error {
	return fmt.Errorf("input %q has no value; bind one with Let", u.name)
}

func isUnbound(v G.Value) bool {
	_, ok := v.(*unbound)
	return ok
}

// tensors converts op's operands, with zeros for those that are unbound. It returns what the run then lacks.
func (op *tupleOp) tensors(values []G.Value) (in []graph.Tensor, l lacking, err error) {
	if slices.ContainsFunc(values, isUnbound) {
		values = slices.Clone(values)
		slots := make([]*unbound, len(op.run.in))
		for i, v := range values {
			u, ok := v.(*unbound)
			if !ok {
				continue
			}
			if op.of != nil && op.of.of != nil { // a second derivative may depend on any operand
				return nil, nil, u.err()
			}
			slots[i], values[i] = u, u.ZeroValue()
		}
		l = op.run.spread(slots)
	}
	in, err = irop.Tensors(values, op.in)
	return in, l, err
}

// reads lists the operands that a result depends on, and that seen has not yet. seen is by slot.
func (op *tupleOp) reads(result int, seen []bool) (found []int) {
	var visit func(slot int)
	visit = func(slot int) {
		if seen[slot] {
			return
		}
		if seen[slot] = true; slot < len(op.in) {
			found = append(found, slot)
			return
		}
		for _, from := range op.run.steps[slot-len(op.in)].in {
			visit(from)
		}
	}
	if op.of == nil {
		visit(len(op.in) + result)
	} else {
		for slot := range op.in {
			visit(slot)
		}
	}
	slices.Sort(found)
	return found
}
