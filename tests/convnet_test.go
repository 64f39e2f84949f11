package tests

import (
	"fmt"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
)

// convNorm is a convolution that keeps the size of its images, apart from the stride, and then a BatchNorm.
func convNorm(x *G.Node, weight func(shape ...int) *G.Node, channels, side, stride int) *G.Node {
	x = must(G.Conv2d(x, weight(channels, x.Shape()[1], side, side), tensor.Shape{side, side}, []int{side / 2, side / 2}, []int{stride, stride}, []int{1, 1}))
	y, _, _, _, err := G.BatchNorm(x, weight(1, channels, 1, 1), weight(1, channels, 1, 1), 0.1, 1e-5)
	return must(y, err)
}

// familyBatchNorm follows a norm's result with another norm, whose sums no convolution can take.
func familyBatchNorm(k *optest.Kit) *G.Node {
	x := must(G.Tanh(convNorm(k.Data(4, 8, 24, 25), k.Var, 24, 1, 1)))
	y, _, _, _, err := G.BatchNorm(x, k.Var(1, 24, 1, 1), k.Var(1, 24, 1, 1), 0.1, 1e-5)
	return must(G.Tanh(must(y, err)))
}

// resnet is made of bottleneck blocks. Its inputs have no values.
func resnet(batch, side, width int, blocks ...int) (features *G.Node, weights G.Nodes) {
	g := G.NewGraph()
	weight := func(shape ...int) *G.Node {
		weights = append(weights, G.NewTensor(g, G.Float32, 4, G.WithShape(shape...), G.WithName(fmt.Sprint("w", len(weights)))))
		return weights[len(weights)-1]
	}
	x := G.NewTensor(g, G.Float32, 4, G.WithShape(batch, 3, side, side), G.WithName("images"))
	x = must(G.MaxPool2D(must(G.Rectify(convNorm(x, weight, width, 7, 2))), tensor.Shape{3, 3}, []int{1, 1}, []int{2, 2}))
	for stage, count := range blocks {
		for block := range count {
			stride, channels := 1, width<<stage
			if stage > 0 && block == 0 {
				stride = 2
			}
			h := must(G.Rectify(convNorm(x, weight, channels, 1, 1)))
			h = convNorm(must(G.Rectify(convNorm(h, weight, channels, 3, stride))), weight, 4*channels, 1, 1)
			if block == 0 {
				x = convNorm(x, weight, 4*channels, 1, stride)
			}
			x = must(G.Rectify(must(G.Add(h, x))))
		}
	}
	shape := x.Shape()
	return must(G.Mean(must(G.Reshape(x, tensor.Shape{batch, shape[1], shape[2] * shape[3]})), 2)), weights
}

func TestAResNetKeepsToItsLaunchBudget(t *testing.T) {
	for name, c := range map[string]struct {
		batch, side, width int
		blocks             []int
		trains             bool
		most               int
	}{
		"ResNet-50 training":  {128, 224, 64, []int{3, 4, 6, 3}, true, 340},
		"ResNet-50 inference": {128, 224, 64, []int{3, 4, 6, 3}, false, 70},
		"other sizes":         {24, 150, 40, []int{2, 2}, true, 120},
	} {
		features, weights := resnet(c.batch, c.side, c.width, c.blocks...)
		options := []fusegraph.Option{fusegraph.WithTarget("sm_90a"), fusegraph.WithPrecision(fusegraph.BF16), fusegraph.WithResident(weights...)}
		if c.trains {
			_, err := G.Grad(must(G.Mean(features)), weights...)
			check(t, err)
		} else {
			options = append(options, fusegraph.EvalMode())
		}
		r, err := fusegraph.Explain(features.Graph(), options...)
		check(t, err)
		if r.Launches > c.most {
			t.Errorf("%s takes %d launches, want at most %d:\n%v", name, r.Launches, c.most, r)
		}
	}
}
