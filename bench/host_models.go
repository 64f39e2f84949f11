package main

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

// crossEntropy is the mean loss of rows of logits on fixed labels.
func (n *net) crossEntropy(logits node) node {
	rows, classes := logits.Shape()[0], logits.Shape()[1]
	labels := n.ints("labels", rows, func(i int) int { return i*classes + token(i+1, classes) })
	logs := G.Must(G.Reshape(G.Must(nn.LogSoftMax(logits, 1)), tensor.Shape{rows * classes}))
	return G.Must(G.Neg(G.Must(G.Mean(G.Must(G.ByIndices(logs, labels, 0))))))
}

func convnetLoss(n *net, s size) node { return n.crossEntropy(buildConvnet(n, s)) }

func perceptronLoss(n *net, s size) node {
	return G.Must(G.Mean(G.Must(G.Square(buildPerceptron(n, s)))))
}
