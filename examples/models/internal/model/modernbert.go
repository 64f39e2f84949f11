package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/net"
	"github.com/fusegraph/fusegraph/nn"
)

type modernConfig struct {
	sizes
	Epsilon       float64 `json:"norm_eps"`
	GlobalEvery   int     `json:"global_attn_every_n_layers"`
	GlobalBase    float64 `json:"global_rope_theta"`
	LocalBase     float64 `json:"local_rope_theta"`
	Window        int     `json:"local_attention"` // both sides together
	Activation    string  `json:"hidden_activation"`
	NormBias      bool    `json:"norm_bias"`
	AttentionBias bool    `json:"attention_bias"`
	MLPBias       bool    `json:"mlp_bias"`
}

// Predict returns a ModernBERT's logits for the tokens at the given places.
func Predict(from *checkpoint.Checkpoint, tokens, places []int, opts ...fusegraph.Option) ([][]float32, error) {
	c, err := checkpoint.Config(from, modernConfig{Epsilon: 1e-5, GlobalEvery: 3, GlobalBase: 160000, LocalBase: 10000, Window: 128, Activation: "gelu"})
	if err := cmp.Or(err, c.check(from), c.fits(len(tokens))); err != nil {
		return nil, err
	}
	if c.Activation != "gelu" || c.NormBias || c.AttentionBias || c.MLPBias || c.GlobalEvery < 1 || c.Width%c.Heads != 0 {
		return nil, from.Invalid("want hidden_activation gelu, no biases, a positive global_attn_every_n_layers, and heads that divide hidden_size")
	}
	var logits *G.Node
	m, err := net.Build(from, opts, func(n *net.Net) G.Nodes {
		const table = "model.embeddings.tok_embeddings"
		x := c.norm(n, "model.embeddings.norm", n.Lookup(table, c.Vocabulary, c.Width, n.Ints("tokens", tokens)))
		for i := range c.Layers {
			x = c.layer(n, i, x)
		}
		x = c.norm(n, "model.final_norm", net.Reshape(G.Must(G.ByIndices(x, n.Ints("places", places), 0)), len(places), c.Width))
		x = c.norm(n, "head.norm", G.Must(nn.GELUErf(n.Linear("head.dense", x, c.Width))))
		logits = n.Bias("decoder", n.Linear(table, x, c.Vocabulary))
		return G.Nodes{logits}
	})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(m.RunAll(), m.Close()); err != nil {
		return nil, err
	}
	return slices.Collect(slices.Chunk(net.Floats(logits), c.Vocabulary)), nil
}

func (c modernConfig) norm(n *net.Net, name string, x *G.Node) *G.Node {
	return G.Must(nn.LayerNorm(x, n.Weight(name+".weight", c.Width), nil, c.Epsilon))
}

func (c modernConfig) layer(n *net.Net, i int, x *G.Node) *G.Node {
	layer, h := fmt.Sprint("model.layers.", i), x
	if i > 0 {
		h = c.norm(n, layer+".attn_norm", x)
	}
	rope, attention := nn.RoPEOptions{Layout: nn.BSHD, Base: c.GlobalBase}, nn.AttentionOptions{Layout: nn.BSHD}
	if i%c.GlobalEvery != 0 {
		rope.Base, attention.Window = c.LocalBase, &nn.Window{Left: c.Window / 2, Right: c.Window / 2}
	}
	qkv := net.Split(n.Linear(layer+".attn.Wqkv", h, 3*c.Width), 3)
	for j, part := range qkv {
		qkv[j] = net.Heads(part, 1, c.Width/c.Heads)
	}
	heads := G.Must(nn.Attention(G.Must(nn.RoPE(qkv[0], rope)), G.Must(nn.RoPE(qkv[1], rope)), qkv[2], attention))
	x = net.Add(x, n.Linear(layer+".attn.Wo", net.Rows(heads), c.Width))
	halves := net.Split(n.Linear(layer+".mlp.Wi", c.norm(n, layer+".mlp_norm", x), 2*c.Hidden), 2)
	return net.Add(x, n.Linear(layer+".mlp.Wo", G.Must(G.HadamardProd(G.Must(nn.GELUErf(halves[0])), halves[1])), c.Width))
}
