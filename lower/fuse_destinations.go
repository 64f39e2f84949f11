package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// destination is a place where a value has to end up: an output, or a part of a
// concatenation or of a padded tensor. Computing it there saves a copy.
type destination struct {
	at    memref
	after []*fusionNode // must run before anything is written there
}

// assembly is the result of a Concat or a Pad, with a destination for each operand.
type assembly struct {
	destination
	parts []destination
}

// findDestinations pushes destinations from the outputs back towards the nodes that compute them.
func (c *cutter) findDestinations(outputs []*plan.Buffer) {
	for i, v := range c.g.Outputs {
		if outputs[i].Class == plan.Output {
			c.offer(v, destination{at: dense(outputs[i], v.Len())})
		}
	}
	for _, n := range slices.Backward(c.g.Nodes) {
		c.node = n
		dst, placed := c.destinations[n.Out[0]]
		switch {
		case n.Op == graph.Concat || n.Op == graph.Pad:
			if !placed || !c.assemble(n, dst) {
				c.assemble(n, c.fresh(n.Out[0], c.storage(n.Out[0])))
			}
		case placed && n.Op.Class() == graph.Collective && dst.at.buffer.DType == n.Out[0].DType:
			c.usage.of(n.In[0]).exact = true // as it would be, if one rank computed it there
		case placed && (n.Op == graph.Reshape || n.Op == graph.Transpose):
			if at, ok := dst.at.compose(n.Walk().Inverse()); ok {
				c.offer(n.In[0], destination{at, dst.after})
			}
		}
	}
}

// offer gives v a destination, unless it has one or would lose precision that its other users need.
func (c *cutter) offer(v *graph.Value, dst destination) {
	u := c.usage.of(v)
	if _, taken := c.destinations[v]; !taken && (!u.exact || u.users == 1 || dst.at.buffer.DType == v.DType) {
		c.destinations[v] = dst
	}
}

// fresh is a new row-major temporary for v, with the element type d.
func (c *cutter) fresh(v *graph.Value, d graph.DType) destination {
	return destination{at: dense(c.temporary(v, d), v.Len())}
}

// destinationFor returns v's destination if it has one that suits, and otherwise a new buffer of the type d.
func (c *cutter) destinationFor(v *graph.Value, d graph.DType, suits func(memref) bool) destination {
	if dst, ok := c.destinations[v]; ok && suits(dst.at) {
		return dst
	}
	return c.fresh(v, d)
}

// assemble puts the result of a Concat or Pad at dst, if its parts can be addressed there.
func (c *cutter) assemble(n *graph.Node, dst destination) bool {
	out, start := n.Out[0], make([]int, n.Out[0].Rank())
	if n.Op == graph.Pad {
		start = n.Start
	}
	parts := make([]destination, len(n.In))
	for i, v := range n.In {
		var ok bool
		if parts[i].at, ok = dst.at.compose(layout.Slice(out.Shape, v.Shape, start, n.Step)); !ok {
			return false
		}
		if n.Op == graph.Concat {
			start[n.Axes[0]] += v.Dim(n.Axes[0])
		}
	}
	if n.Op == graph.Pad {
		dst.after = c.fillPadding(n, dst)
	}
	for i, v := range n.In {
		parts[i].after = dst.after
		c.offer(v, parts[i])
	}
	c.assemblies[n] = assembly{dst, parts}
	return true
}

// minSpared elements take about as long to fill as one more loop takes to start.
const minSpared = 1 << 21

// fillPadding adds the fusion nodes that store a Pad's value: in all of its result, or just in the borders of a large one.
func (c *cutter) fillPadding(n *graph.Node, dst destination) []*fusionNode {
	regions := borders(n, dst.at)
	if regions == nil || n.In[0].Len() < minSpared*len(regions) {
		regions = []memref{dst.at}
	}
	return lists.Map(regions, func(at memref) *fusionNode {
		region := &graph.Value{Type: graph.Type{DType: n.Type.DType, Shape: graph.Shape{at.Modes.Len()}}}
		fill := c.newNode(region, &expr{kind: plan.Const, value: n.Value}, destination{at, dst.after})
		fill.lazy = true
		return fill
	})
}

// borders lists the blocks around the operand of a Pad whose result is at `whole`, or is nil unless they are all of the padding, in whole rows.
func borders(n *graph.Node, whole memref) (blocks []memref) {
	inside, outside := n.In[0].Shape, n.Type.Shape
	if n.In[0].Dim(-1) != n.Type.Dim(-1) || slices.ContainsFunc(n.Step, func(step int) bool { return step != 1 }) {
		return nil
	}
	for axis := range inside {
		end := n.Start[axis] + inside[axis]
		for _, part := range [][2]int{{0, n.Start[axis]}, {end, outside[axis] - end}} {
			if part[1] == 0 {
				continue
			}
			start := slices.Concat(n.Start[:axis], part[:1], make([]int, len(inside)-axis-1))
			at, ok := whole.compose(layout.Slice(outside, slices.Concat(inside[:axis], part[1:], outside[axis+1:]), start, nil))
			if !ok {
				return nil
			}
			blocks = append(blocks, at)
		}
	}
	return blocks
}
