package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// isImageOp reports whether n is a composite that the stages for images want whole.
func isImageOp(n *graph.Node) bool {
	return n.Op.Convolves() || n.Op == graph.MaxPool || n.Op == graph.MaxPoolGrad || n.Op == graph.Moments || n.Op == graph.BatchNorm
}

// legalizeImages unrolls pooling, and puts images' channels last if the target wants that. It leaves
// composites that are legal, and those for which `stays` then holds; the caller expands any others.
func legalizeImages(g *graph.Graph, opts plan.Options, legal func(*graph.Node) bool) (_ *graph.Graph, stays func(*graph.Node) bool, err error) {
	if !slices.ContainsFunc(g.Nodes, isImageOp) {
		return g, legal, nil
	}
	if g, err = graph.Expand(g, func(n *graph.Node) bool { return legal(n) || isImageOp(n) }); err != nil {
		return nil, nil, err
	}
	last := opts.Target.Traits().ChannelsLast && has(g, graph.Conv2D, graph.Conv2DImageGrad, graph.Conv2DFilterGrad)
	pools := newPooler(g, last)
	g, err = graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		if n.Op == graph.BatchNorm {
			return b.Decompose(n, foldedMean(b, n, in))
		}
		return pools.replace(b, n, in)
	})
	if err == nil && last {
		g, err = putChannelsLast(g)
	}
	if err == nil {
		g, err = legalizeConvs(g, opts)
	}
	return g, func(n *graph.Node) bool {
		return legal(n) || isChannelsLastConv(n) || n.Op == graph.FirstMax || last && isColumnMoments(n)
	}, err
}

// isColumnMoments reports whether n has the form that putChannelsLast gives the moments of images.
func isColumnMoments(n *graph.Node) bool {
	return n.Op == graph.Moments && n.In[0].Rank() == 2 && slices.Equal(n.Axes, []int{0})
}

// foldedMean returns the operands of a BatchNorm. If it applies given statistics to a convolution, their mean
// moves into the bias, which leaves the epilogue one multiply-add. That rounds no more than the convolution's sum has.
func foldedMean(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
	x, mean, variance, gain, bias := in[0], in[1], in[2], in[3], in[4]
	if reshaped(x).Node.Op != graph.Conv2D || reshaped(mean).Node.Op == graph.Moments {
		return in
	}
	_, scale := b.NormFactors(in, n.Value)
	return []*graph.Value{x, b.Fill(mean.Type, 0), variance, gain, b.Op(graph.Sub, bias, b.Op(graph.Mul, mean, scale))}
}
