package optest

import (
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

// Style is the form of a decoder's layers.
type Style string

const (
	Llama Style = "Llama" // RMS norms, RoPE and SwiGLU
	Gemma Style = "Gemma" // also norms each branch's result, has gains around 0, and caps its scores
	GPT2  Style = "GPT-2" // layer norms, biases and GELU
)

// Decoder is a language model that takes one token of each sequence in a run.
type Decoder struct {
	Style                                    Style
	Layers, Batch, Width, Hidden, Vocabulary int
	Heads, KVHeads, HeadSize, Length         int
	Joined                                   bool // one matrix makes Q, K and V
	Transposed                               bool // matrices are [out, in]
	FP8                                      bool // the cache is
}

// DecoderGraph is a Decoder's graph.
type DecoderGraph struct {
	*G.ExprGraph
	Tokens, Start []int // the inputs of a run
	Logits        *G.Node
	Resident      G.Nodes // the weights and caches

	Decoder
	dt    tensor.Dtype
	start *G.Node
}

// Build makes the graph. Its weights are the same in float32 and float64, and exact in 16 bits.
func (d Decoder) Build(dt tensor.Dtype) *DecoderGraph {
	g := &DecoderGraph{ExprGraph: G.NewGraph(), Tokens: make([]int, d.Batch), Start: make([]int, d.Batch), Decoder: d, dt: dt}
	ints := func(name string, data []int) node {
		return G.NodeFromAny(g.ExprGraph, tensor.New(tensor.WithShape(d.Batch), tensor.WithBacking(data)), G.WithName(name))
	}
	g.start = ints("start", g.Start)
	x := must(G.ByIndices(g.weight(0, 1, d.Vocabulary, d.Width), ints("tokens", g.Tokens), 0))
	x = must(G.Reshape(x, tensor.Shape{d.Batch, d.Width}))
	for range d.Layers {
		for _, branch := range []func(node) node{g.attention, g.feedForward} {
			y := branch(g.norm(x))
			if d.Style == Gemma {
				y = g.norm(y)
			}
			x = must(G.Add(x, y))
		}
	}
	g.Logits = g.product(g.norm(x), d.Vocabulary)
	return g
}

// weight draws from a period whose length is prime, since a model may have a billion elements.
func (g *DecoderGraph) weight(mean, spread float64, shape ...int) node {
	const period = 8191
	t, seed := tensor.New(tensor.Of(g.dt), tensor.WithShape(shape...)), uint64(len(g.Resident))
	spread = math.Exp2(math.Round(math.Log2(spread)))
	value := func(i int) float64 {
		x := (seed<<32 + uint64(i) + 1) * 0x9e3779b97f4a7c15
		x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
		return mean + spread*float64(int(x>>59)*2-31)/16
	}
	if g.dt == tensor.Float32 {
		repeat(t.Float32s(), period, value)
	} else {
		repeat(t.Float64s(), period, value)
	}
	w := G.NodeFromAny(g.ExprGraph, t, G.WithName(fmt.Sprint("w", seed)))
	g.Resident = append(g.Resident, w)
	return w
}

func repeat[T float32 | float64](data []T, period int, value func(int) float64) {
	for i := range data[:min(period, len(data))] {
		data[i] = T(value(i))
	}
	for filled := period; filled < len(data); filled *= 2 {
		copy(data[filled:], data[:filled])
	}
}

func (g *DecoderGraph) norm(x node) node {
	const epsilon, spread = 1e-5, 0.25
	switch g.Style {
	case GPT2:
		return must(nn.LayerNorm(x, g.weight(1, spread, g.Width), g.weight(0, spread, g.Width), epsilon))
	case Gemma:
		return must(nn.RMSNorm(x, must(G.Add(g.weight(0, spread, g.Width), (&Kit{Dtype: g.dt}).Const(1))), epsilon))
	}
	return must(nn.RMSNorm(x, g.weight(1, spread, g.Width), epsilon))
}

func (g *DecoderGraph) product(x node, out int) node {
	in := x.Shape()[1]
	spread := 1 / math.Sqrt(float64(in))
	if g.Transposed {
		return must(G.Mul(x, must(G.Transpose(g.weight(0, spread, out, in)))))
	}
	return must(G.Mul(x, g.weight(0, spread, in, out)))
}

func (g *DecoderGraph) linear(x node, out int) node {
	if g.Style == GPT2 {
		return must(G.BroadcastAdd(g.product(x, out), g.weight(0, 0.25, 1, out), nil, []byte{0}))
	}
	return g.product(x, out)
}

func (g *DecoderGraph) attention(x node) node {
	queries, keys := g.Heads*g.HeadSize, g.KVHeads*g.HeadSize
	var qkv G.Nodes
	var err error
	if g.Joined {
		qkv, err = nn.Split(g.linear(x, queries+2*keys), 1, queries, keys, keys)
	} else {
		qkv = G.Nodes{g.linear(x, queries), g.linear(x, keys), g.linear(x, keys)}
	}
	must(x, err)
	for i, y := range qkv {
		qkv[i] = must(G.Reshape(y, tensor.Shape{g.Batch, 1, y.Shape()[1] / g.HeadSize, g.HeadSize}))
		if i < 2 && g.Style != GPT2 {
			qkv[i] = must(nn.RoPE(qkv[i], nn.RoPEOptions{Layout: nn.BSHD, Start: g.start}))
		}
	}
	cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: g.dt, Batch: g.Batch, KVHeads: g.KVHeads, HeadSize: g.HeadSize, Length: g.Length, FP8: g.FP8})
	must(x, err)
	opts := nn.AttentionOptions{Layout: nn.BSHD}
	if g.Style == Gemma {
		opts.Softcap = 50
	}
	y := must(cache.Attention(qkv[0], qkv[1], qkv[2], g.start, opts))
	g.Resident = append(g.Resident, cache.Nodes(g.ExprGraph)...)
	return g.linear(must(G.Reshape(y, tensor.Shape{g.Batch, queries})), g.Width)
}

func (g *DecoderGraph) feedForward(x node) node {
	activation := nn.GELU
	if g.Style == Llama {
		activation = nn.SiLU
	}
	h := must(activation(g.linear(x, g.Hidden)))
	if g.Style != GPT2 {
		h = must(G.HadamardProd(h, g.linear(x, g.Hidden)))
	}
	return g.linear(h, g.Width)
}
