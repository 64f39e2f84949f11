package main

import (
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

// ints adds a vector of integers.
func (n *net) ints(name string, count int, value func(i int) int) node {
	data := make([]int, count)
	for i := range data {
		data[i] = value(i)
	}
	x := G.NewVector(n.graph, tensor.Int, G.WithShape(count), G.WithName(fmt.Sprint(name, len(n.inputs))), G.WithValue(tensor.New(tensor.WithBacking(data))))
	n.inputs = append(n.inputs, x)
	return x
}

// token is a fixed pseudo-random number below limit.
func token(i, limit int) int { return int(math.Abs(bell(uint64(i)))*1e6) % limit }

// crossEntropy is the mean loss of rows of logits on fixed labels.
func (n *net) crossEntropy(logits node) node {
	rows, classes := logits.Shape()[0], logits.Shape()[1]
	labels := n.ints("labels", rows, func(i int) int { return i*classes + token(i+1, classes) })
	logs := G.Must(G.Reshape(G.Must(nn.LogSoftMax(logits, 1)), tensor.Shape{rows * classes}))
	return G.Must(G.Neg(G.Must(G.Mean(G.Must(G.ByIndices(logs, labels, 0))))))
}

func (n *net) layerNorm(x node) node {
	width := x.Shape()[1]
	return G.Must(nn.LayerNorm(x, n.learn(n.random("gain", 1, 0.1, 1, width)), n.learn(n.random("bias", 0, 0.1, 1, width)), normEpsilon))
}

// gpt2Loss is GPT-2 with a tied embedding.
func gpt2Loss(n *net, s size) node {
	batch, length, width := s["batch"], s["length"], s["width"]
	embed := func(rows int, ids func(int) int) (table, embedded node) {
		table = n.learn(n.random("embedding", 0, 0.02, rows, width))
		return table, G.Must(G.ByIndices(table, n.ints("ids", batch*length, ids), 0))
	}
	table, x := embed(s["vocabulary"], func(i int) int { return token(i, s["vocabulary"]) })
	_, positions := embed(s["positions"], func(i int) int { return i % length })
	x = G.Must(G.Add(x, positions))
	for range s["layers"] {
		qkv := G.Must(G.Reshape(n.dense(n.layerNorm(x), 3*width), tensor.Shape{batch, length, 3 * width}))
		h := G.Must(nn.SelfAttention(qkv, s["heads"], s["heads"], nn.AttentionOptions{MaskType: nn.Causal}))
		x = G.Must(G.Add(x, n.dense(G.Must(G.Reshape(h, x.Shape())), width)))
		x = G.Must(G.Add(x, n.dense(n.gelu(n.dense(n.layerNorm(x), 4*width)), width)))
	}
	return n.crossEntropy(G.Must(G.Mul(n.layerNorm(x), G.Must(G.Transpose(table)))))
}

func convnetLoss(n *net, s size) node { return n.crossEntropy(buildConvnet(n, s)) }

func perceptronLoss(n *net, s size) node {
	return G.Must(G.Mean(G.Must(G.Square(buildPerceptron(n, s)))))
}
