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
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
	"github.com/fusegraph/fusegraph/nn"
)

type modernConfig struct {
	sizes
	epsilon                  float64
	sliding                  func(layer int) bool
	window                   int // both sides together
	global, local            rope
	activation, headFunction activation
	tied                     bool
	bias                     struct{ norm, attention, mlp, head, decoder bool }
}

func readModernBERT(from *checkpoint.Checkpoint) (c modernConfig, err error) {
	o, err := readConfig(from, "ModernBertForMaskedLM")
	if err != nil {
		return c, err
	}
	c = modernConfig{
		sizes: readSizes(o, sizes{50368, 768, 1152, 22, 12, 8192}), epsilon: settings.Get(o, "norm_eps", 1e-5),
		window: settings.Positive(o, "local_attention", 128), tied: settings.Get(o, "tie_word_embeddings", true),
		activation: readActivation(o, "hidden_activation", "gelu"), headFunction: readActivation(o, "classifier_activation", "gelu"),
	}
	c.bias.norm, c.bias.attention, c.bias.mlp = settings.Get(o, "norm_bias", false), settings.Get(o, "attention_bias", false), settings.Get(o, "mlp_bias", false)
	c.bias.head, c.bias.decoder = settings.Get(o, "classifier_bias", false), settings.Get(o, "decoder_bias", true)
	every := settings.Positive(o, "global_attn_every_n_layers", 3)
	c.sliding = readSliding(o, c.layers, func(layer int) bool { return layer%every != 0 })

	c.global.base, c.local.base = settings.Positive(o, "global_rope_theta", 160000.0), settings.Positive(o, "local_rope_theta", 10000.0)
	if o.Null("local_rope_theta") {
		c.local.base = c.global.base
	}
	parameters, scaling := o.Child("rope_parameters"), o.Child("rope_scaling")
	c.global = readRoPE(scaling, readRoPE(parameters.Child("full_attention"), c.global, c.positions), c.positions)
	c.local = readRoPE(scaling, readRoPE(parameters.Child("sliding_attention"), c.local, c.positions), c.positions)

	settings.OneOf(o, "is_decoder", false)
	settings.OneOf(o, "is_causal", false)
	o.Ignore(`embedding_dropout mlp_dropout initializer_cutoff_factor classifier_pooling deterministic_flash_attn
		sparse_prediction sparse_pred_ignore_index repad_logits_with_grad`)
	o.Ignore("layer_norm_eps position_embedding_type") // published configs have them, and transformers reads neither
	ignoreGeneration(o)
	return c, o.Err()
}

// Predict returns a ModernBERT's logits for the tokens at the given places.
func Predict(from *checkpoint.Checkpoint, tokens, places []int, opts ...fusegraph.Option) ([][]float32, error) {
	c, err := readModernBERT(from)
	if err := cmp.Or(err, c.fits(len(tokens))); err != nil {
		return nil, err
	}
	var logits *G.Node
	m, err := net.Build(from, opts, func(n *net.Net) G.Nodes {
		const table = "model.embeddings.tok_embeddings"
		x := c.norm(n, "model.embeddings.norm", n.Lookup(table, c.vocabulary, c.width, n.Ints("tokens", tokens)))
		global, local := c.global.options(n, "global", c.width/c.heads, len(tokens)), c.local.options(n, "local", c.width/c.heads, len(tokens))
		for i := range c.layers {
			x = c.layer(n, i, x, global, local)
		}
		x = c.norm(n, "model.final_norm", net.Reshape(G.Must(G.ByIndices(x, n.Ints("places", places), 0)), len(places), c.width))
		x = c.norm(n, "head.norm", G.Must(c.headFunction(n.Affine("head.dense", x, c.width, c.bias.head))))
		if logits = n.Linear(n.Tied(c.tied, "decoder", table), x, c.vocabulary); c.bias.decoder {
			logits = n.Bias("decoder", logits)
		}
		return G.Nodes{logits}
	})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(m.RunAll(), m.Close()); err != nil {
		return nil, err
	}
	return slices.Collect(slices.Chunk(net.Floats(logits), c.vocabulary)), nil
}

func (c modernConfig) norm(n *net.Net, name string, x *G.Node) *G.Node {
	var bias *G.Node
	if c.bias.norm {
		bias = n.Weight(name+".bias", c.width)
	}
	return G.Must(nn.LayerNorm(x, n.Weight(name+".weight", c.width), bias, c.epsilon))
}

func (c modernConfig) layer(n *net.Net, i int, x *G.Node, global, local nn.RoPEOptions) *G.Node {
	layer, h := fmt.Sprint("model.layers.", i), x
	if i > 0 {
		h = c.norm(n, layer+".attn_norm", x)
	}
	rope, attention := global, nn.AttentionOptions{Layout: nn.BSHD}
	if c.sliding(i) {
		rope, attention.Window = local, &nn.Window{Left: c.window / 2, Right: c.window / 2}
	}
	qkv := net.Split(n.Affine(layer+".attn.Wqkv", h, 3*c.width, c.bias.attention), 3)
	for j, part := range qkv {
		qkv[j] = net.Heads(part, 1, c.width/c.heads)
	}
	heads := G.Must(nn.Attention(G.Must(nn.RoPE(qkv[0], rope)), G.Must(nn.RoPE(qkv[1], rope)), qkv[2], attention))
	x = net.Add(x, n.Affine(layer+".attn.Wo", net.Rows(heads), c.width, c.bias.attention))
	halves := net.Split(n.Affine(layer+".mlp.Wi", c.norm(n, layer+".mlp_norm", x), 2*c.hidden, c.bias.mlp), 2)
	return net.Add(x, n.Affine(layer+".mlp.Wo", G.Must(G.HadamardProd(G.Must(c.activation(halves[0])), halves[1])), c.width, c.bias.mlp))
}
