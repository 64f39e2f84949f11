package plan

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
)

// ConvPass says which of a convolution's three tensors is computed from the other two.
type ConvPass uint8

const (
	Forward    ConvPass = iota // M = N·OH·OW, N = F, K = KH·KW·C; A is the images and B the filters
	ImageGrad                  // M = N·H·W, N = C, K = KH·KW·F; A is the result's gradient and B the filters
	FilterGrad                 // M = F, N = KH·KW·C, K = N·OH·OW; A is the result's gradient and B the images
)

func (p ConvPass) String() string { return [...]string{"forward", "image_grad", "filter_grad"}[p] }

// Conv is a pass of a convolution, as an implicit GEMM. Its tensors are dense with channels
// last: images [N, H, W, C], filters [F, KH, KW, C] and results [N, OH, OW, F].
type Conv struct {
	Pass                                     ConvPass
	Images, Height, Width, Channels, Filters int
	Stencil                                  graph.Stencil
	// Backwards asks that the last images be done first, since the step before has just left those in the cache.
	Backwards bool
	// GEMM is one product with neither B2 nor Sum. Of its A and B only Buffer and Offset are set.
	GEMM GEMM
}

// Positions is OH and OW.
func (c *Conv) Positions() (n [2]int) {
	for i, size := range [2]int{c.Height, c.Width} {
		s := c.Stencil
		n[i] = (size+s.Before[i]+s.After[i]-(s.Size[i]-1)*s.Dilation[i]-1)/s.Stride[i] + 1
	}
	return n
}

// Buffers implements Work.
func (c *Conv) Buffers() (reads, writes []*Buffer) { return c.GEMM.Buffers() }

func (c *Conv) String() string {
	g, s := &c.GEMM, c.Stencil
	text := fmt.Sprintf("conv %v images=%dx%dx%dx%d filters=%dx%dx%d stride=%v dilation=%v padding=%v%v A=%s B=%s",
		c.Pass, c.Images, c.Height, c.Width, c.Channels, c.Filters, s.Size[0], s.Size[1], s.Stride, s.Dilation, s.Before, s.After,
		place(g.A.Buffer, g.A.Offset), place(g.B.Buffer, g.B.Offset))
	if c.Backwards {
		text += " backwards"
	}
	if out, ok := g.Plain(); ok {
		return fmt.Sprintf("%s into %v", text, out)
	}
	return fmt.Sprintf("%s\n  then %v", text, &g.Epilogue)
}
