package main

import (
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

// architecture is a published model at any size. peer_real.py has the same, and makes the inputs in the same order.
type architecture struct {
	name, mode string
	// build returns the loss in training, the next tokens in decoding, and otherwise the output.
	build   func(*net, size) node
	decodes bool
	double  bool // it is in float64
	drops   bool // it has dropout, so a step may raise the loss
}

var (
	gpt2  = architecture{name: "gpt2", mode: train, build: gpt2Loss}
	bert  = architecture{name: "bert", mode: forward, build: bertStates}
	llama = architecture{name: "llama", mode: forward, build: llamaTokens, decodes: true}
)

const (
	embeddingDeviation = 0.02
	bertEpsilon        = 1e-12
	llamaRoPEBase      = 500000
)

func (n *net) layerNorm(x node, epsilon float64) node {
	width := x.Shape()[1]
	return G.Must(nn.LayerNorm(x, n.learn(n.random("gain", 1, 0.1, 1, width)), n.learn(n.random("bias", 0, 0.1, 1, width)), epsilon))
}

// embed adds a table and ids, and looks those up.
func (n *net) embed(name string, rows, width, count int, id func(int) int) (table, embedded node) {
	table = n.learn(n.random("embedding", 0, embeddingDeviation, rows, width))
	return table, G.Must(G.ByIndices(table, n.ints(name, count, id), 0))
}

// embedText adds the embeddings of tokens and of their positions.
func (n *net) embedText(s size) (table, embedded node) {
	count := s["batch"] * s["length"]
	table, x := n.embed("tokens", s["vocabulary"], s["width"], count, func(i int) int { return token(i, s["vocabulary"]) })
	_, positions := n.embed("positions", s["positions"], s["width"], count, func(i int) int { return i % s["length"] })
	return table, G.Must(G.Add(x, positions))
}

// selfAttend is attention between its two projections.
func (n *net) selfAttend(x node, s size, options nn.AttentionOptions) node {
	qkv := G.Must(G.Reshape(n.dense(x, 3*s["width"]), tensor.Shape{s["batch"], s["length"], 3 * s["width"]}))
	h := G.Must(nn.SelfAttention(qkv, s["heads"], s["heads"], options))
	return n.dense(G.Must(G.Reshape(h, x.Shape())), s["width"])
}

// gpt2Loss is GPT-2 with a tied embedding.
func gpt2Loss(n *net, s size) node {
	table, x := n.embedText(s)
	for range s["layers"] {
		x = G.Must(G.Add(x, n.selfAttend(n.layerNorm(x, normEpsilon), s, nn.AttentionOptions{MaskType: nn.Causal})))
		x = G.Must(G.Add(x, n.dense(n.gelu(n.dense(n.layerNorm(x, normEpsilon), 4*s["width"])), s["width"])))
	}
	return n.crossEntropy(G.Must(G.Mul(n.layerNorm(x, normEpsilon), G.Must(G.Transpose(table)))))
}

// bertStates is BERT's encoder. Up to a quarter of each sequence is padding.
func bertStates(n *net, s size) node {
	length := s["length"]
	_, x := n.embedText(s)
	_, types := n.embed("types", 2, s["width"], s["batch"]*length, func(i int) int { return 2 * (i % length) / length })
	lengths := n.ints("lengths", s["batch"], func(i int) int { return length - token(i+1, length/4+1) })
	x = n.layerNorm(G.Must(G.Add(x, types)), bertEpsilon)
	for range s["layers"] {
		x = n.layerNorm(G.Must(G.Add(x, n.selfAttend(x, s, nn.AttentionOptions{MaskType: nn.Padding, KeyLengths: lengths}))), bertEpsilon)
		x = n.layerNorm(G.Must(G.Add(x, n.dense(G.Must(nn.GELUErf(n.dense(x, 4*s["width"]))), s["width"]))), bertEpsilon)
	}
	return x
}

// llamaTokens decodes one token of each sequence, greedily, with a tied embedding.
func llamaTokens(n *net, s size) node {
	batch, width, dim := s["batch"], s["width"], s["dim"]
	table, x := n.embed("tokens", s["vocabulary"], width, batch, func(i int) int { return token(i+1, s["vocabulary"]) })
	start := n.ints("start", batch, func(int) int { return s["position"] })
	byHead := func(x node) node { return G.Must(G.Reshape(x, tensor.Shape{batch, 1, x.Shape()[1] / dim, dim})) }
	rotate := func(x node) node {
		return G.Must(nn.RoPE(byHead(x), nn.RoPEOptions{Layout: nn.BSHD, Base: llamaRoPEBase, Start: start}))
	}
	for range s["layers"] {
		qkv := n.project(n.rmsNorm(x), s["heads"]*dim, s["kv_heads"]*dim, s["kv_heads"]*dim)
		h := n.attendToPrompt(rotate(qkv[0]), rotate(qkv[1]), byHead(qkv[2]), start, s)
		x = G.Must(G.Add(x, G.Must(G.Mul(G.Must(G.Reshape(h, tensor.Shape{batch, s["heads"] * dim})), n.weights(s["heads"]*dim, width)))))
		parts := n.project(n.rmsNorm(x), s["ffn"], s["ffn"])
		x = G.Must(G.Add(x, G.Must(G.Mul(G.Must(G.HadamardProd(G.Must(nn.SiLU(parts[0])), parts[1])), n.weights(s["ffn"], width)))))
	}
	return G.Must(nn.ArgMax(G.Must(G.Mul(n.rmsNorm(x), G.Must(G.Transpose(table)))), -1))
}

// attendToPrompt attends through a new cache, in which random keys and values stand for a prompt's.
func (n *net) attendToPrompt(q, k, v, start node, s size) node {
	cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: n.dtype, Batch: s["batch"], KVHeads: s["kv_heads"], HeadSize: s["dim"], Length: s["positions"]})
	if err != nil {
		panic(err)
	}
	h := G.Must(cache.Attention(q, k, v, start, nn.AttentionOptions{Layout: nn.BSHD}))
	for _, table := range cache.Nodes(n.graph) {
		n.draw(0, 1).setAll(table.Value().Data().([]float32))
		n.inputs = append(n.inputs, table)
	}
	return h
}
