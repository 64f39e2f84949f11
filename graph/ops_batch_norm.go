package graph

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

const (
	// Moments gives the mean and the biased variance over Attrs.Axes, which stay with size 1. A large mean does not cancel the variance.
	Moments Op = "moments"
	// BatchNorm takes x, mean, variance, gain and bias, and gives (x - mean) / sqrt(variance + Attrs.Value) · gain + bias.
	// The last four have one shape, which broadcasts to x's. A mean or bias that is a Fill of 0 stands for none.
	BatchNorm Op = "batch_norm"
)

// minMomentsRun is the shortest run of neighbouring elements whose own moments are worth finding first.
const minMomentsRun = 16

// moments reads x once if it reduces long rows, since each has its mean before the others are read.
func (b *Builder) moments(x *Value, axes []int) (mean, variance *Value) {
	last, outer := x.Rank()-1, axes[:len(axes)-1]
	if len(outer) == 0 || axes[len(outer)] != last || x.Dim(last) < minMomentsRun {
		mean = b.Mean(x, axes...)
		return mean, b.Mean(b.square(b.centre(x, mean)), axes...)
	}
	rows := b.Node(Moments, Attrs{Axes: []int{last}}, x).Out
	mean = b.Mean(rows[0], outer...)
	return mean, b.Mean(b.Op(Add, rows[1], b.square(b.centre(rows[0], mean))), outer...)
}

func (b *Builder) momentsGrad(n *Node, dy []*Value, _ []bool) []*Value {
	x, mean := n.In[0], n.Out[0]
	share := float64(mean.Len()) / float64(x.Len())
	var dx *Value
	if dy[0] != nil {
		dx = b.Broadcast(b.Scalar(Mul, dy[0], share), x.Shape)
	}
	if dy[1] != nil {
		dx = b.accumulate(dx, b.Op(Mul, b.centre(x, mean), b.Broadcast(b.Scalar(Mul, dy[1], 2*share), x.Shape)))
	}
	return []*Value{dx}
}

func (b *Builder) centre(x, mean *Value) *Value {
	if mean.isZero() {
		return x
	}
	return b.Op(Sub, x, b.Broadcast(mean, x.Shape))
}

// NormFactors returns, for the operands of a BatchNorm, the reciprocal of the deviation and its product with the gain.
func (b *Builder) NormFactors(in []*Value, epsilon float64) (inverse, scale *Value) {
	inverse = b.Op(Rsqrt, b.Scalar(Add, in[2], epsilon))
	if gain, uniform := in[3].Uniform(); uniform && gain == 1 {
		return inverse, inverse
	}
	return inverse, b.Op(Mul, inverse, in[3])
}

// batchNormGrad takes all five gradients from two sums, which are the bias's and the gain's.
func (b *Builder) batchNormGrad(n *Node, dys []*Value, _ []bool) []*Value {
	x, mean, dy := n.In[0], n.In[1], dys[0]
	axes := slices.DeleteFunc(lists.Iota(x.Rank()), func(axis int) bool { return mean.Dim(axis) == x.Dim(axis) })
	inverse, scale := b.NormFactors(n.In, n.Value)
	dBias := b.Reduce(ReduceSum, dy, axes...)
	dGain := b.Reduce(ReduceSum, b.Op(Mul, dy, b.Op(Mul, b.centre(x, mean), b.Broadcast(inverse, x.Shape))), axes...)
	dVariance := b.Scalar(Mul, b.Op(Mul, b.Op(Mul, dGain, scale), inverse), -0.5)
	return []*Value{b.Op(Mul, dy, b.Broadcast(scale, x.Shape)), b.Op(Neg, b.Op(Mul, dBias, scale)), dVariance, dGain, dBias}
}

func init() {
	defs[Moments] = &def{
		class: Composite, arity: 1, attrs: "axes",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if _, err := sameFloat(in, a); err != nil {
				return nil, err
			}
			out, err := defs[ReduceSum].infer(in, a)
			return slices.Repeat(out, 2), err
		},
		decompose: func(b *Builder, n *Node) []*Value {
			mean, variance := b.moments(n.In[0], n.Axes)
			return []*Value{mean, variance}
		},
		grad: (*Builder).momentsGrad,
		shard: func(n *Node) *mesh.Rule {
			if n.Axes[0] == 0 { // ranks usually split the batch, and the decomposition's sums allow that
				return nil
			}
			each := byAxis(n.Out[0], n.Axes...)
			return &mesh.Rule{In: []factors{byAxis(n.In[0], n.Axes...)}, Out: []factors{each, each}}
		},
	}
	defs[BatchNorm] = &def{
		class: Composite, arity: 5, attrs: "value",
		infer: func(in []Type, a *Attrs) ([]Type, error) {
			if _, err := sameFloat(in[1:], a); err != nil {
				return nil, err
			}
			if _, err := defs[Broadcast].infer(in[1:], &Attrs{Type: in[0]}); err != nil {
				return nil, fmt.Errorf("the statistics do not fit: %w", err)
			}
			return in[:1], nil
		},
		decompose: func(b *Builder, n *Node) []*Value {
			x, bias := n.In[0], n.In[4]
			_, scale := b.NormFactors(n.In, n.Value)
			y := b.Op(Mul, b.centre(x, n.In[1]), b.Broadcast(scale, x.Shape))
			if !bias.isZero() {
				y = b.Op(Add, y, b.Broadcast(bias, x.Shape))
			}
			return []*Value{y}
		},
		grad: (*Builder).batchNormGrad,
	}
}
