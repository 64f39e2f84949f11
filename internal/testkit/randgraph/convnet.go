package randgraph

import (
	"math/rand/v2"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// Convnet returns the case for a seed of a network on images, whose numbers of channels are drawn from opts.Sizes.
// Three quarters of the cases also ask for gradients.
func Convnet(seed uint64, opts Options) (Case, error) {
	r := &generator{Rand: rand.New(rand.NewPCG(seed, 2)), Options: opts}
	var statistics []*graph.Value
	g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		r.Builder = b
		x := r.input(1+r.IntN(3), pick(r, r.Sizes), 4+r.IntN(8), 4+r.IntN(8))
		r.values = append(r.values, r.convolve(x, pick(r, r.Sizes), 1+r.IntN(3), 1))
		for range 2 + r.IntN(8) {
			_ = b.Try(func() { // a layer that does not fit its operand is left out
				if v, found := r.layer(r.values[len(r.values)-1]); v != nil && v.Len() <= maxLen {
					r.values, statistics = append(r.values, v), append(statistics, found...)
				}
			})
		}
		outputs := append([]*graph.Value{r.head(r.values[len(r.values)-1])}, statistics...)
		if r.IntN(3) == 0 {
			outputs = append(outputs, pick(r, r.values))
		}
		if r.IntN(4) > 0 {
			xs := slices.Clone(r.floats)
			operands := append([]*graph.Value{outputs[0], r.input(outputs[0].Shape...)}, xs...)
			outputs = append(outputs, b.Node(graph.Grad, graph.Attrs{Count: 1}, operands...).Out...)
		}
		return outputs
	})
	return Case{g, r.inputs}, err
}

// convolve keeps the size of the images, apart from the stride.
func (r *generator) convolve(x *graph.Value, filters, side, stride int) *graph.Value {
	s := graph.Stencil{
		Size: [2]int{side, side}, Stride: [2]int{stride, stride}, Dilation: [2]int{1, 1},
		Before: [2]int{side / 2, side / 2}, After: [2]int{(side - 1) / 2, (side - 1) / 2},
	}
	return r.With(graph.Conv2D, graph.Attrs{Stencil: s}, x, r.weights(x.Dim(1)*side*side, filters, x.Dim(1), side, side))
}

func (r *generator) perChannel(x *graph.Value) *graph.Value {
	return r.Broadcast(r.input(1, x.Dim(1), 1, 1), x.Shape)
}

func (r *generator) activate(x *graph.Value) *graph.Value {
	return r.With(graph.Activate, graph.Attrs{Act: r.act()}, x)
}

// batchNorm is written as the front end writes it. It also returns any statistics that it finds.
func (r *generator) batchNorm(images *graph.Value) (y *graph.Value, statistics []*graph.Value) {
	x := r.Reshape(images, images.Dim(0), images.Dim(1), images.Dim(2)*images.Dim(3))
	var mean, variance *graph.Value
	if r.IntN(3) == 0 {
		mean, variance = r.input(1, x.Dim(1), 1), r.Op(graph.Exp, r.input(1, x.Dim(1), 1))
	} else {
		statistics = r.Node(graph.Moments, graph.Attrs{Axes: []int{0, 2}}, x).Out
		mean, variance = statistics[0], statistics[1]
	}
	// The large epsilon keeps a channel that hardly varies from magnifying errors.
	y = r.Reshape(r.With(graph.BatchNorm, graph.Attrs{Value: 0.25}, x, mean, variance, r.Fill(mean.Type, 1), r.Fill(mean.Type, 0)), images.Shape...)
	return r.Op(graph.Add, r.Op(graph.Mul, r.perChannel(y), y), r.perChannel(y)), statistics
}

func (r *generator) layer(x *graph.Value) (y *graph.Value, statistics []*graph.Value) {
	n, c, h, w := x.Dim(0), x.Dim(1), x.Dim(2), x.Dim(3)
	switch r.IntN(15) {
	case 0, 1:
		return r.stencil(x), nil
	case 2, 3:
		y, statistics = r.batchNorm(r.convolve(x, pick(r, r.Sizes), 1+r.IntN(3), 1+r.IntN(2)))
		return r.activate(y), statistics
	case 4: // a residual block
		y, statistics = r.batchNorm(r.convolve(x, c, 1+r.IntN(3), 1))
		return r.activate(r.Op(graph.Add, y, x)), statistics
	case 5:
		return r.batchNorm(x)
	case 6:
		y = r.activate(r.Op(graph.Add, x, r.perChannel(x)))
		return r.With(graph.Dropout, graph.Attrs{Drop: r.drop()}, y), nil
	case 7:
		return r.Concat(1, x, r.convolve(x, pick(r, r.Sizes), 1+r.IntN(3), 1)), nil
	case 8, 9:
		return r.pool(x), nil
	case 10: // upsampling
		return r.Reshape(r.Broadcast(r.Reshape(x, n, c, h, 1, w, 1), graph.Shape{n, c, h, 2, w, 2}), n, c, 2*h, 2*w), nil
	case 11: // a gate for each channel, or for each pixel
		axes := [][]int{{2, 3}, {1}}[r.IntN(2)]
		return r.Op(graph.Mul, x, r.Broadcast(r.Op(graph.Sigmoid, r.Mean(x, axes...)), x.Shape)), nil
	case 12: // a norm of groups
		groups := r.factors(c)[0]
		y = r.With(graph.Standardize, graph.Attrs{Axes: []int{1}, Value: 0.25}, r.Reshape(x, n*groups, x.Len()/n/groups))
		return r.Reshape(y, x.Shape...), nil
	case 13:
		axis := r.IntN(4)
		return r.Slice(x, axis, r.IntN(2), 1+r.IntN(2), (x.Dim(axis)+1)/2), nil
	default:
		if y = r.step(x); y == nil || y.Rank() != 4 {
			return nil, nil
		}
		return y, nil
	}
}

func (r *generator) pool(x *graph.Value) *graph.Value {
	s := graph.Stencil{Dilation: [2]int{1, 1}}
	for i := range 2 {
		s.Size[i], s.Stride[i] = 1+r.IntN(4), 1+r.IntN(3)
		s.Before[i], s.After[i] = r.IntN(s.Size[i]), r.IntN(s.Size[i])
	}
	if !r.Smooth && r.IntN(3) > 0 {
		return r.With(graph.MaxPool, graph.Attrs{Stencil: s}, r.Op(graph.Add, x, r.input(x.Shape...))) // the noise breaks ties
	}
	mean := r.Mean(r.Windows(x, s, 0), 4, 5)
	return r.Reshape(mean, mean.Shape[:4]...)
}

// head ends the network with the images themselves, their averages, or a dense layer.
func (r *generator) head(x *graph.Value) *graph.Value {
	switch r.IntN(3) {
	case 0:
		return x
	case 1:
		return r.Mean(x, 2, 3)
	}
	features := x.Len() / x.Dim(0)
	return r.Op(graph.MatMul, r.Reshape(x, x.Dim(0), features), r.weights(features, features, pick(r, r.Sizes)))
}
