package passes

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/precision"
)

// FP8 says what is to run in FP8, and how.
type FP8 struct {
	Blocks  bool     // matmuls use MXFP8
	Force   bool     // use FP8 even where it is slower
	Without []string // names of the user's matmuls, attentions and weights that keep 16 bits
}

func inFP8(c *compilation) bool { return c.opts.FP8 != nil }

func markForward(c *compilation) error {
	c.precision = precision.Pass{Options: precision.Options(*c.opts.FP8), Cost: c.opts.FP8Cost, Recasts: c.opts.Mesh != nil}
	for _, p := range c.Signature.Inputs {
		c.precision.Invariant = append(c.precision.Invariant, p.Invariant)
	}
	c.set(c.precision.Start(c.Graph))
	return nil
}

func assignFP8(c *compilation) error {
	r, err := c.precision.Finish(c.Graph)
	if err != nil {
		return err
	}
	c.set(r.Graph)
	c.Choices = r.Choices
	c.Counts[graph.Quantize] += r.Casts
	return nil
}
