package frontend

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
)

func (a attrs) pair(first, second string) [2]int { return [2]int{a.int(first), a.int(second)} }

func patchStencil(op attrs) graph.Stencil {
	pad := op.pair("padH", "padW")
	return graph.Stencil{
		Size: op.pair("h", "w"), Stride: op.pair("strideH", "strideW"), Dilation: op.pair("dilationH", "dilationW"),
		Before: pad, After: pad,
	}
}

// poolStencil follows Gorgonia, which puts the south and east padding first.
func poolStencil(op attrs) graph.Stencil {
	return graph.Stencil{
		Size: op.pair("h", "w"), Stride: op.pair("strideH", "strideW"), Dilation: [2]int{1, 1},
		Before: op.pair("padSouth", "padEast"), After: op.pair("padNorth", "padWest"),
	}
}

func im2col(c call) *graph.Value {
	patches := c.Transpose(c.Windows(c.in[0], patchStencil(c.op), 0), 0, 2, 3, 1, 4, 5)
	return c.Reshape(patches, patches.Dim(0), patches.Dim(1), patches.Dim(2), patches.Shape[3:].Len())
}

// convolutionChain returns the nodes that Conv2d builds, from its result n down
// to the Im2Col, or nil if n is something else:
//
//	Transpose(Reshape(Reshape(Im2Col(images)) × Reshape(filters)ᵀ), 0, 3, 1, 2)
func convolutionChain(n *G.Node) G.Nodes {
	if kindOf(n) != "transposeOp" || !slices.Equal(attrsOf(n.Op()).ints("pattern"), []int{0, 3, 1, 2}) {
		return nil
	}
	chain := G.Nodes{n}
	for _, kind := range []string{"reshapeOp", "linAlgBinOp", "reshapeOp", "im2colOp"} {
		next := operands(chain[len(chain)-1])[0]
		if kindOf(next) != kind || !native(next) {
			return nil
		}
		chain = append(chain, next)
	}
	pixels, multiply, rows, patches := chain[1].Shape(), attrsOf(chain[2].Op()), chain[3].Shape(), chain[4].Shape()
	if multiply.int(linAlgKind) != matMul || multiply.bool("transA") || !multiply.bool("transB") ||
		rows[1] != patches[3] || !slices.Equal(pixels[:3], patches[:3]) {
		return nil
	}
	return chain
}

// convolution returns nil unless n ends a Conv2d whose inner nodes can be passed over.
func (im *importer) convolution(n *G.Node) *graph.Value {
	chain := convolutionChain(n)
	if chain == nil || slices.ContainsFunc(chain[1:], func(x *G.Node) bool { return im.watched[x] }) {
		return nil
	}
	multiply, patches := chain[2], chain[4]
	filters := use{multiply, 1}
	if flat := operands(multiply)[1]; kindOf(flat) == "reshapeOp" && !im.watched[flat] {
		filters = use{flat, 0}
	}
	x, w, s := im.operand(use{patches, 0}), im.operand(filters), patchStencil(attrsOf(patches.Op()))
	expose(x)
	expose(w)
	im.at(n)
	return im.With(graph.Conv2D, graph.Attrs{Stencil: s}, x, im.Reshape(w, n.Shape()[1], x.Dim(1), s.Size[0], s.Size[1]))
}

func maxPool(c call) *graph.Value {
	return c.With(graph.MaxPool, graph.Attrs{Stencil: poolStencil(c.op)}, c.in[0])
}

// averagePool counts padding as zeros.
func averagePool(c call) *graph.Value {
	mean := c.Mean(c.Windows(c.in[0], poolStencil(c.op), 0), 4, 5)
	return c.Reshape(mean, mean.Shape[:4]...)
}

func upsample(c call) *graph.Value {
	s, scale := c.in[0].Shape, c.op.int("stride")+1
	copies := c.Broadcast(c.Reshape(c.in[0], s[0], s[1], s[2], 1, s[3], 1), graph.Shape{s[0], s[1], s[2], scale, s[3], scale})
	return c.Reshape(copies, s[0], s[1], s[2]*scale, s[3]*scale)
}

// checkYOLOLoss refuses masks that Gorgonia's loss, which runs on the host, applies to one of its two uses of the anchors only.
func (im *importer) checkYOLOLoss(n *G.Node) {
	for i, mask := range attrsOf(n.Op()).ints("masks") {
		if mask != i {
			im.fail(n, "Gorgonia's YOLOv3 loss decodes with the first anchors, whatever the masks; "+
				"put this layer's anchors first, and give the masks 0, 1, 2 and so on")
		}
	}
}

// yolo decodes a detection layer into one row for each cell and anchor: the
// centre and the size in pixels, and then the scores.
func yolo(c call) *graph.Value {
	x, anchors, masks := c.in[0], c.op.floats("anchors"), c.op.ints("masks")
	batch, grid, boxes, width := x.Dim(0), x.Dim(2), len(masks), 5+c.op.int("numClasses")
	if x.Dim(1) != boxes*width || x.Dim(3) != grid || slices.Min(masks) < 0 || 2*(slices.Max(masks)+1) > len(anchors) {
		c.Fail(fmt.Errorf("YOLOv3 with masks %v and %d anchors wants a square input of %d channels, got %v",
			masks, len(anchors)/2, boxes*width, x.Type))
	}
	x = c.Transpose(c.Reshape(x, batch, boxes, width, grid, grid), 0, 3, 4, 1, 2)
	stride := float64(c.op.int("dimensions") / grid)
	centre := func(column, gridAxis int) *graph.Value {
		within := c.Op(graph.Sigmoid, c.Slice(x, 4, column, 1, 1))
		return c.Scalar(graph.Mul, c.Op(graph.Add, within, c.Iota(within.Type, gridAxis)), stride)
	}
	var chosen []float64
	for _, mask := range masks {
		chosen = append(chosen, anchors[2*mask:2*mask+2]...)
	}
	priors := c.Const(graph.NewTensor(graph.Type{DType: x.DType, Shape: graph.Shape{boxes, 2}}, chosen))
	extent := c.Op(graph.Exp, c.Slice(x, 4, 2, 1, 2))
	extent = c.Op(graph.Mul, extent, c.Broadcast(priors, extent.Shape))
	return c.Concat(4, centre(0, 2), centre(1, 1), extent, c.Op(graph.Sigmoid, c.Slice(x, 4, 4, 1, width-4)))
}
