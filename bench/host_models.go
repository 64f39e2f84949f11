package main

import (
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/nn"
)

// crossEntropy is the mean loss of rows of logits on fixed labels.
func (n *net) crossEntropy(logits node) node {
	labels := n.ints("labels", logits.Shape()[0], func(i int) int { return token(i+1, logits.Shape()[1]) })
	return G.Must(nn.CrossEntropy(logits, labels, nn.CrossEntropyOptions{}))
}

func convnetLoss(n *net, s size) node { return n.crossEntropy(buildConvnet(n, s)) }

func perceptronLoss(n *net, s size) node {
	return G.Must(G.Mean(G.Must(G.Square(buildPerceptron(n, s)))))
}
