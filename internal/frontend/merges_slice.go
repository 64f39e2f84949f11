package frontend

import (
	"cmp"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
)

// sliceHashPeriod is how far apart the bounds of two slices are when Gorgonia
// merges them: it hashes one byte of each.
const sliceHashPeriod = 256

// span is the part of an axis between a slice's bounds.
type span struct{ start, end int }

// spanOf returns a slice's axis, that axis's size, and its part of it.
func spanOf(n *G.Node) (axis, size int, s span) {
	axis, b := attrsOf(n.Op()).int("along"), boundsOf(n.Op().(slicer))
	if shape := operands(n)[0].Shape(); axis < len(shape) {
		size = shape[axis]
	}
	if b.end <= b.start || b.start < 0 {
		return axis, size, span{0, size}
	}
	return axis, size, span{b.start, min(b.end, size)}
}

// aliases lists the other parts of the axis for which Gorgonia would return the slice n.
func aliases(n *G.Node) (parts []span) {
	_, size, s := spanOf(n)
	for start := s.start % sliceHashPeriod; start+s.end-s.start <= size; start += sliceHashPeriod {
		if start != s.start {
			parts = append(parts, span{start, start + s.end - s.start})
		}
	}
	return parts
}

// mergedSlice describes the slices that Gorgonia has merged into n, or returns "".
func (h *history) mergedSlice(n *G.Node) string {
	parts := aliases(n)
	repeated := h.calls(n) > h.results(n)
	if len(parts) == 0 || !repeated && h.lostCalls(n) == 0 {
		return ""
	}
	x := operands(n)[0]
	axis, size, own := spanOf(n)
	// Where Grad has overwritten the count of calls, the nodes before and after may still show it.
	end, repeatedLater := h.follow(n)
	repeated = repeated || repeatedLater || kindOf(x) == "sliceOp" && h.calls(x) > h.onward(x, h.demand)
	other, siblings := h.nextPart(n)
	// A cut into more parts than calls are lost would have left a trace.
	isCut := other != span{} && (repeated || siblings > 1 || size/(own.end-own.start) <= 1+h.lostCalls(n))

	var evidence string
	switch joins := h.joins(end); {
	case len(joins) > 1 && h.isCorner(n) && dependsOn(joins[1], joins[0]): // each layer takes the start of one mask
		return ""
	case repeated && (isCut || own.start > 0 || len(joins) < 2):
		evidence = "several calls gave this one"
	case h.meetsItself(end):
		evidence = "this one is combined with itself"
	case isCut && len(h.roles(end)) > 1:
		evidence = "this one has several uses while the other part has none"
	default:
		return ""
	}
	other = cmp.Or(other, parts[0])
	for kindOf(x) == "sliceOp" && *nodeName.of(x) == "" && x.Dims() == operands(x)[0].Dims() { // the user's node, not one for an earlier axis
		x = operands(x)[0]
	}
	return fmt.Sprintf("Gorgonia makes one node of slices whose bounds agree modulo 256, such as %d:%d and %d:%d on axis %d of %q, and %s; "+
		"cut the axis with nn.Split, whose parts never merge, even if you meant only one part",
		own.start, own.end, other.start, other.end, axis, Name(x), evidence)
}

// results counts the different results of Slice that the slice n is on the way to. Slice
// makes a node for each axis, so x[0, 1] and x[0, 2] both ask for x[0].
func (h *history) results(n *G.Node) int { return h.onward(n, h.results) }

// demand counts the calls of Slice that are known to have passed through n.
func (h *history) demand(n *G.Node) int { return max(h.calls(n), h.onward(n, h.demand)) }

// onward adds up count over the slices of n, and 1 if n is a result itself.
func (h *history) onward(n *G.Node, count func(*G.Node) int) int {
	total, own := 0, 0
	for _, u := range h.uses[n] {
		if kindOf(u.user) == "sliceOp" {
			total += count(u.user)
		} else {
			own = 1
		}
	}
	return max(total+own, 1)
}

// joins lists where each use of n combines it with another tensor, or returns nil if some use does not.
// That is how the start of a table or a mask is used when each layer slices it again.
func (h *history) joins(n *G.Node) (joins G.Nodes) {
	for _, user := range h.roles(n) {
		for len(slices.DeleteFunc(slices.Clone(operands(user)), isConstant)) == 1 {
			next := h.roles(user)
			if len(next) != 1 {
				return nil
			}
			user = next[0]
		}
		if slices.Contains(joins, user) {
			return nil
		}
		joins = append(joins, user)
	}
	return joins
}

// isCorner reports whether n is one of the two steps of x[0:k, 0:k], for a square x.
func (h *history) isCorner(n *G.Node) bool {
	corner := func(rows, columns *G.Node) bool {
		if kindOf(rows) != "sliceOp" || kindOf(columns) != "sliceOp" || len(h.roles(rows)) > 1 {
			return false
		}
		first, height, down := spanOf(rows)
		second, width, across := spanOf(columns)
		return second == first+1 && height == width && down == across && down.start == 0
	}
	return corner(operands(n)[0], n) || len(h.roles(n)) == 1 && corner(n, h.roles(n)[0])
}

func dependsOn(n, x *G.Node) bool {
	before, _ := closure(G.Nodes{n}, map[*G.Node]bool{})
	return slices.Contains(before, x)
}

// nextPart returns an alias of n, if any, that no slice reads and that borders on one. It also counts the slices of that axis.
func (h *history) nextPart(n *G.Node) (next span, siblings int) {
	axis, _, _ := spanOf(n)
	var read []span
	for _, u := range h.uses[operands(n)[0]] {
		if kindOf(u.user) == "sliceOp" {
			if along, _, s := spanOf(u.user); along == axis {
				read = append(read, s)
			}
		}
	}
	for _, a := range aliases(n) {
		overlaps := func(s span) bool { return s.start < a.end && a.start < s.end }
		touches := func(s span) bool { return s.start == a.end || s.end == a.start }
		if !slices.ContainsFunc(read, overlaps) && slices.ContainsFunc(read, touches) {
			return a, len(read)
		}
	}
	return span{}, len(read)
}
