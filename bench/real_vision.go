package main

import (
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// peer_vision.py has the same models.
var (
	resnetTraining  = architecture{name: "resnet", mode: train, build: resnetLoss}
	resnetInference = architecture{name: "resnet", mode: forward, build: resnetLogits}
	mnist           = architecture{name: "mnist", mode: train, build: mnistLoss, double: true, drops: true}
)

const (
	normMomentum = 0.9
	expansion    = 4    // of a bottleneck block's channels
	branchGain   = 0.25 // a block's last gain starts small, as is usual, so that the sums do not grow
)

// convolve keeps the size of the image, apart from the stride.
func (n *net) convolve(x node, channels, side, stride int) node {
	before := x.Shape()[1]
	filter := n.learn(n.random("filter", 0, math.Sqrt(2/float64(before*side*side)), channels, before, side, side))
	return G.Must(G.Conv2d(x, filter, tensor.Shape{side, side}, []int{side / 2, side / 2}, []int{stride, stride}, []int{1, 1}))
}

// batchNorm starts with random running statistics, which stand for a trained model's.
func (n *net) batchNorm(x node, gain float64) node {
	channels := x.Shape()[1]
	scale, bias := n.learn(n.random("gain", gain, gain/10, 1, channels, 1, 1)), n.learn(n.random("bias", 0, 0.1, 1, channels, 1, 1))
	y, _, _, op, err := G.BatchNorm(x, scale, bias, normMomentum, normEpsilon)
	if err == nil {
		err = op.SetStats(n.unattached(0, 0.1, channels), n.unattached(1, 0.1, channels))
	}
	return G.Must(y, err)
}

// bottleneck has its stride in the 3×3 convolution, as torchvision's does.
func (n *net) bottleneck(x node, channels, stride int) node {
	h := G.Must(G.Rectify(n.batchNorm(n.convolve(x, channels, 1, 1), 1)))
	h = G.Must(G.Rectify(n.batchNorm(n.convolve(h, channels, 3, stride), 1)))
	h = n.batchNorm(n.convolve(h, expansion*channels, 1, 1), branchGain)
	if !h.Shape().Eq(x.Shape()) {
		x = n.batchNorm(n.convolve(x, expansion*channels, 1, stride), 1)
	}
	return G.Must(G.Rectify(G.Must(G.Add(h, x))))
}

func resnetLogits(n *net, s size) node {
	x := n.input("images", s["batch"], 3, s["side"], s["side"])
	x = G.Must(G.Rectify(n.batchNorm(n.convolve(x, s["channels"], 7, 2), 1)))
	x = G.Must(G.MaxPool2D(x, tensor.Shape{3, 3}, []int{1, 1}, []int{2, 2}))
	for stage, blocks := range []int{s["blocks1"], s["blocks2"], s["blocks3"], s["blocks4"]} {
		for block := range blocks {
			stride := 1
			if stage > 0 && block == 0 {
				stride = 2
			}
			x = n.bottleneck(x, s["channels"]<<stage, stride)
		}
	}
	shape := x.Shape()
	return n.dense(G.Must(G.Mean(G.Must(G.Reshape(x, tensor.Shape{shape[0], shape[1], shape[2] * shape[3]})), 2)), s["classes"])
}

func resnetLoss(n *net, s size) node { return n.crossEntropy(resnetLogits(n, s)) }

// mnistLoss is the model of Gorgonia's convnet example, with its rates of dropout and its one-hot labels.
func mnistLoss(n *net, s size) node {
	batch, classes := s["batch"], s["classes"]
	x := n.input("images", batch, 1, s["side"], s["side"])
	for layer := range 3 {
		x = G.Must(G.Rectify(n.convolve(x, s["channels"]<<layer, 3, 1)))
		if x = G.Must(G.MaxPool2D(x, tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2})); layer == 2 {
			x = G.Must(G.Reshape(x, tensor.Shape{batch, x.Shape().TotalSize() / batch}))
		}
		x = G.Must(G.Dropout(x, 0.2))
	}
	x = G.Must(G.Dropout(G.Must(G.Rectify(G.Must(G.Mul(x, n.weights(x.Shape()[1], s["hidden"]))))), 0.55))
	chances := G.Must(G.SoftMax(G.Must(G.Mul(x, n.weights(s["hidden"], classes)))))
	labels := n.fill("labels", []int{batch, classes}, func(i int) float32 {
		if i%classes == token(i/classes+1, classes) {
			return 1
		}
		return 0
	})
	return G.Must(G.Mean(G.Must(G.HadamardProd(G.Must(G.Neg(G.Must(G.Log(chances)))), labels))))
}
