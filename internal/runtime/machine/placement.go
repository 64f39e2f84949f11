package machine

import (
	"math"

	"github.com/fusegraph/fusegraph/graph"
)

const tooSmall = "too little work to repay a trip to a GPU"

// repaysTrip reports whether g's matmuls take a CPU longer than a card needs to launch them, and to get their operands.
func repaysTrip(g *graph.Graph) bool {
	const perLaunch, perRun, perElement = 1 << 17, 1 << 21, 8 // in products
	var products, elements float64
	for _, n := range g.Nodes {
		if n.Op.Has(graph.Multiplies | graph.Attends) { // the root is m·n·k for two matrices
			products += max(0, math.Sqrt(float64(n.In[0].Len())*float64(n.In[1].Len())*float64(n.Out[0].Len()))-perLaunch)
		}
	}
	for _, v := range g.Inputs {
		elements += float64(v.Len())
	}
	return products >= max(perRun, perElement*elements)
}

// placeBySize moves a machine that has started on the CPU to the automatic device, if its first import repays that.
func (c *Config) placeBySize(g *graph.Graph) error {
	if !c.BySize {
		return nil
	}
	if c.BySize, c.deviceNote = false, tooSmall; !repaysTrip(g) {
		return nil
	}
	c.DeviceName = "auto"
	return c.chooseDevice(true)
}
