package frontend

import (
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// checkMerges refuses a node that stands for several which the user meant to differ.
// Nothing shows which of them each use wanted, so no right value can be given.
func (h *history) checkMerges(runs func(*G.Node) bool, eval bool) error {
	var unused G.Nodes
	for _, n := range h.nodes {
		if len(h.uses[n]) == 0 && !isConstant(n) && !isStatement(n) {
			unused = append(unused, n)
		}
	}
	for _, n := range h.nodes {
		if !runs(n) {
			continue
		}
		fault := h.mergeOf(n, eval)
		if fault == "" {
			fault = h.collisionAt(n, unused)
		}
		if fault != "" {
			return fmt.Errorf("node %q: %s", Name(n), fault)
		}
	}
	return nil
}

// mergeOf describes what went wrong at n because Gorgonia's hash leaves something out, or returns "".
func (h *history) mergeOf(n *G.Node, eval bool) string {
	kind, calls := kindOf(n), h.calls(n)
	switch {
	case n.Op() == nil && calls > 1 && len(h.uses[n]) > 0 && wasUnnamed(n):
		return fmt.Sprintf("Gorgonia has made this one node of %d unnamed inputs of shape %v; give each a name of its own with WithName",
			calls, n.Shape())
	case kind == "randomOp" && calls > 1:
		return fmt.Sprintf("Gorgonia has made this one node of %d random nodes of shape %v; give each another shape and Reshape it, "+
			"or cut one larger node with nn.Split", calls, n.Shape())
	case kind == "dropoutOp" && !eval:
		if end, _ := h.follow(n); calls > 1 || h.lostCalls(n) > 0 && h.meetsItself(end) {
			return fmt.Sprintf("Gorgonia has made this one node of several calls of Dropout on %q, so they have one mask and one probability; "+
				"use nn.Dropout", Name(operands(n)[0]))
		}
	case kind == "sparsemaxOp" && h.repeated(n) && n.Dims() > 1, kind == "ctcLossOp" && h.repeated(n):
		return fmt.Sprintf("Gorgonia has made this one node of %d calls on %q, whatever their axis or reduction; "+
			"call it once, or give the other calls a Reshape of that operand to its own shape", calls, Name(operands(n)[0]))
	case kind == "sliceOp":
		return h.mergedSlice(n)
	}
	for _, x := range operands(n) {
		if kindOf(x) == "constantTensor" && (!fitsOperands(n) || len(operands(n)) > 1 && h.repeated(n) && isAbbreviated(x)) {
			return fmt.Sprintf("its operand %q stands for several constants, since Gorgonia makes one node of those that have one name "+
				"or print alike; make each a named input with WithValue", Name(x))
		}
	}
	return ""
}

// wasUnnamed reports whether an input had no name when it was made.
func wasUnnamed(n *G.Node) bool {
	c := standIn(n, nil, nil)
	*nodeName.of(c) = ""
	return freshHash(c) == n.Hashcode()
}

// freshHash is Hashcode without its cache.
func freshHash(n *G.Node) uint32 {
	h := fnv.New32a()
	n.WriteHash(h)
	return h.Sum32()
}

// isAbbreviated reports whether the printout that identifies a constant leaves elements out.
func isAbbreviated(n *G.Node) bool {
	text := fmt.Sprintf("%v", n.Value())
	return strings.Contains(text, "...") || strings.Contains(text, "⋮")
}

// fitsOperands reports whether a built-in op's shape follows from the operands that it has now.
func fitsOperands(n *G.Node) bool {
	if kind := kindOf(n); kind != "elemBinOp" && kind != "linAlgBinOp" && kind != "concatOp" && kind != "byIndicesOp" {
		return true
	}
	var shapes []G.DimSizer
	for _, x := range operands(n) {
		shapes = append(shapes, x.Shape())
	}
	shape, err := n.Op().InferShape(shapes...)
	return err == nil && shape.TotalSize() == n.Shape().TotalSize()
}

// maxSuspects bounds the unused nodes that are tried in an operand's place. More would make a chance match likelier than a collision.
const maxSuspects = 8

// collisionAt looks for other operands that give n's 32-bit hash. Gorgonia answers a
// call on those with n, which leaves them unused unless they have other users.
func (h *history) collisionAt(n *G.Node, unused G.Nodes) string {
	in := operands(n)
	hasUnusedDuplicate := func(x *G.Node) bool {
		return len(h.collided) > 0 && slices.ContainsFunc(h.collided[x.Hashcode()], func(y *G.Node) bool { return slices.Contains(unused, y) })
	}
	if len(in) == 0 || len(in) > 2 || kindOf(n) == "sizeOp" || h.calls(n) == 1 && (h.lostCalls(n) == 0 || !slices.ContainsFunc(in, hasUnusedDuplicate)) {
		return ""
	}
	choices := []G.Nodes{nil}
	for _, x := range in {
		unlike := func(y *G.Node) bool { return y == x || !y.Type().Eq(x.Type()) || !y.Shape().Eq(x.Shape()) }
		suspects := slices.DeleteFunc(slices.Clone(unused), unlike)
		suspects = slices.Concat(G.Nodes{x}, suspects[:min(len(suspects), maxSuspects)],
			slices.DeleteFunc(slices.Clone(h.collided[x.Hashcode()]), unlike))
		var longer []G.Nodes
		for _, choice := range choices {
			for _, y := range suspects {
				longer = append(longer, append(slices.Clone(choice), y))
			}
		}
		choices = longer
	}
	for _, other := range choices[1:] {
		if freshHash(standIn(n, nil, other)) == n.Hashcode() {
			return fmt.Sprintf("it takes %q, but the same op on %q has the same 32-bit hash, and Gorgonia makes one node of the two; "+
				"rename an input that either depends on", names(in), names(other))
		}
	}
	return ""
}

func names(nodes G.Nodes) []string { return lists.Map(nodes, Name) }
