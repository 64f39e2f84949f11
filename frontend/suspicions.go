package frontend

import (
	"fmt"

	G "gorgonia.org/gorgonia"
)

// sliceHashPeriod is how far apart the bounds of two slices are when Gorgonia
// merges them: it hashes one byte of each.
const sliceHashPeriod = 256

// suspicions lists signs that Gorgonia built another graph than the user wrote.
// That happens before we see the graph, and cannot be undone.
func (s *Source) suspicions() (warnings []string) {
	users := map[*G.Node]G.Nodes{}
	for _, n := range s.nodes {
		if s.back.made[n] || isStatement(n) || kindOf(n) == "sizeOp" {
			continue
		}
		for _, x := range operands(n) {
			users[x] = append(users[x], n)
		}
		if powerOfLogSoftmax(n) {
			warnings = append(warnings, fmt.Sprintf("node %q raises a log-softmax to a power: if it was written as SoftMax, "+
				"Grad has changed it; use Square or HadamardProd instead of Pow", Name(n)))
		}
	}
	for _, n := range s.nodes {
		if axis, ok := mergedSlices(n, users[n]); ok {
			warnings = append(warnings, fmt.Sprintf("the slices of node %q leave part of axis %d unread: Gorgonia merges "+
				"slices whose bounds agree modulo 256, so one part may be read in place of another; cut it with nn.Split", Name(n), axis))
		}
	}
	return warnings
}

// powerOfLogSoftmax spots what Pow's gradient leaves behind: it takes the
// logarithm of the base, which turns a softmax into a log-softmax in place.
func powerOfLogSoftmax(n *G.Node) bool {
	if n.Deriv() == nil || kindOf(n) != "elemBinOp" {
		return false
	}
	base := operands(n)[0]
	return kindOf(base) == "softmaxOp" && attrsOf(base.Op()).bool("isLog") && binarySymbol(n.Op()) == "^"
}

// mergedSlices reports whether users are slices that cover at least a period of
// one axis of n, and leave unread a part that would have merged with one of them.
func mergedSlices(n *G.Node, users G.Nodes) (axis int, merged bool) {
	var cuts []bounds
	for i, u := range users {
		if kindOf(u) != "sliceOp" {
			return 0, false
		}
		along, b := attrsOf(u.Op()).int("along"), boundsOf(u.Op().(slicer))
		if b.end <= b.start || b.start < 0 || i > 0 && along != axis || along >= n.Dims() {
			return 0, false
		}
		axis, cuts = along, append(cuts, b)
	}
	if len(cuts) == 0 {
		return 0, false
	}
	size := n.Shape()[axis]
	read, count := make([]bool, size), 0
	for _, b := range cuts {
		for i := b.start; i < min(b.end, size); i++ {
			if !read[i] {
				read[i] = true
				count++
			}
		}
	}
	for _, b := range cuts {
		for start := b.start % sliceHashPeriod; start+b.end-b.start <= size; start += sliceHashPeriod {
			merged = merged || !read[start]
		}
	}
	return axis, merged && count >= sliceHashPeriod
}
