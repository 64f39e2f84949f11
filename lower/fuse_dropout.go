package lower

import (
	"github.com/fusegraph/fusegraph/graph"
)

// minStoredMask elements take longer to draw one by one than two more loops take to start.
const minStoredMask = 1 << 21

// isMaskAcrossChannels reports whether n puts the channels of a large dropout mask last.
func isMaskAcrossChannels(n *graph.Node) bool {
	x := n.In[0]
	return n.Op == graph.Transpose && reshaped(x).Node.Op == graph.Keep && x.Len() >= minStoredMask && n.Axes[x.Rank()-1] != x.Rank()-1
}

// storeMask draws such a mask in its own order, where one random block serves several neighbours, and transposes its bytes.
func (c *cutter) storeMask(n *graph.Node) {
	out := n.Out[0]
	transposed, _ := c.copyOf(n.In[0], graph.Bool).compose(n.Walk())
	p := c.newNode(out, transposed, c.fresh(out, graph.Bool))
	p.converts = true // or its users would join it, and all become transpositions
	c.exprs.Set(out, p.result())
}
