package main

import (
	G "gorgonia.org/gorgonia"
)

// peer_recurrent.py has the same model.
var lstm = architecture{name: "lstm", mode: train, build: lstmLoss}

// lstmLayer has the four gates side by side in its weights: input, forget, cell and output.
type lstmLayer struct {
	fromInput, fromState, bias node
	state, cell                node
}

func (l *lstmLayer) step(x node) node {
	sums := G.Must(G.Add(G.Must(G.Mul(x, l.fromInput)), G.Must(G.Mul(l.state, l.fromState))))
	sums = G.Must(G.BroadcastAdd(sums, l.bias, nil, []byte{0}))
	width := l.state.Shape()[1]
	gate := func(i int, activation func(node) (node, error)) node {
		return G.Must(activation(G.Must(G.Slice(sums, nil, G.S(i*width, (i+1)*width)))))
	}
	kept, added := G.Must(G.HadamardProd(gate(1, G.Sigmoid), l.cell)), G.Must(G.HadamardProd(gate(0, G.Sigmoid), gate(2, G.Tanh)))
	l.cell = G.Must(G.Add(kept, added))
	l.state = G.Must(G.HadamardProd(gate(3, G.Sigmoid), G.Must(G.Tanh(l.cell))))
	return l.state
}

// lstmLoss is a language model that is unrolled by hand, with an input of tokens for each step.
func lstmLoss(n *net, s size) node {
	batch, width := s["batch"], s["width"]
	table := n.learn(n.input("embedding", s["vocabulary"], width))
	layers := make([]lstmLayer, s["layers"])
	for i := range layers {
		layers[i] = lstmLayer{
			n.weights(width, 4*width), n.weights(width, 4*width), n.learn(n.random("bias", 0, 0.1, 1, 4*width)),
			n.random("state", 0, 0.1, batch, width), n.random("cell", 0, 0.1, batch, width),
		}
	}
	outputs := make(G.Nodes, s["length"])
	for t := range outputs {
		x := G.Must(G.ByIndices(table, n.ints("tokens", batch, func(i int) int { return token(t*batch+i, s["vocabulary"]) }), 0))
		for i := range layers {
			x = layers[i].step(x)
		}
		outputs[t] = x
	}
	return n.crossEntropy(n.dense(G.Must(G.Concat(0, outputs...)), s["vocabulary"]))
}
