package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/net"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
	"github.com/fusegraph/fusegraph/nn"
)

type bertConfig struct {
	sizes
	types            int
	epsilon, dropout float64
	activation       activation
	mask             nn.MaskType
}

func readBERT(from *checkpoint.Checkpoint) (c bertConfig, err error) {
	o, err := readConfig(from, "BertModel", "BertForMaskedLM", "BertForPreTraining", "BertLMHeadModel")
	if err != nil {
		return c, err
	}
	c = bertConfig{
		readSizes(o, sizes{30522, 768, 3072, 12, 12, 512}), settings.Positive(o, "type_vocab_size", 2),
		settings.Get(o, "layer_norm_eps", 1e-12), settings.Get(o, "hidden_dropout_prob", 0.1), readActivation(o, "hidden_act", "gelu"), nn.Padding,
	}
	if settings.Get(o, "is_decoder", false) {
		c.mask = nn.PaddingCausal
	}
	settings.OneOf(o, "position_embedding_type", "absolute")
	settings.OneOf(o, "directionality", "bidi")
	o.Ignore(`attention_probs_dropout_prob tie_word_embeddings
		pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type`) // neither head is used
	ignoreGeneration(o)
	return c, o.Err()
}

var earlyNorms = strings.NewReplacer("LayerNorm.gamma", "LayerNorm.weight", "LayerNorm.beta", "LayerNorm.bias")

// Embed returns a BERT's sentence embeddings, as its Modules make them from the tokens' states.
func Embed(from *checkpoint.Checkpoint, sentences [][]int, opts ...fusegraph.Option) ([][]float32, error) {
	c, err := readBERT(from)
	if err != nil || len(sentences) == 0 {
		return nil, err
	}
	modules, err := ReadModules(from)
	if err != nil {
		return nil, err
	}
	lengths := make([]int, len(sentences))
	for i, s := range sentences {
		if err := cmp.Or(modules.fits(len(s)), c.fits(len(s))); err != nil {
			return nil, fmt.Errorf("text %d: %w", i+1, err)
		}
		lengths[i] = len(s)
	}
	length := slices.Max(lengths)
	tokens, positions := make([]int, len(sentences)*length), make([]int, len(sentences)*length)
	for i := range positions {
		positions[i] = i % length
	}
	for i, s := range sentences {
		copy(tokens[i*length:], s)
	}
	from.Rename(func(name string) string { return earlyNorms.Replace(strings.TrimPrefix(name, "bert.")) })
	var states *G.Node
	m, err := net.Build(from, opts, func(n *net.Net) G.Nodes {
		states = c.encode(n, n.Ints("tokens", tokens), n.Ints("positions", positions), n.Ints("lengths", lengths))
		return G.Nodes{states}
	})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(m.RunAll(), m.Close()); err != nil {
		return nil, err
	}
	embeddings := make([][]float32, len(sentences))
	for i, used := range lengths {
		if embeddings[i], err = modules.apply(net.Floats(states)[i*length*c.width:][:used*c.width], c.width); err != nil {
			return nil, err
		}
	}
	return embeddings, nil
}

func (c bertConfig) encode(n *net.Net, tokens, positions, lengths *G.Node) *G.Node {
	norm := func(name string, x *G.Node) *G.Node {
		return G.Must(nn.LayerNorm(x, n.Weight(name+".LayerNorm.weight", c.width), n.Weight(name+".LayerNorm.bias", c.width), c.epsilon))
	}
	output := func(name string, x, branch *G.Node) *G.Node {
		return norm(name, net.Add(G.Must(G.Dropout(n.Affine(name+".dense", branch, c.width, true), c.dropout)), x))
	}
	x := net.Add(n.Lookup("embeddings.word_embeddings", c.vocabulary, c.width, tokens),
		n.Lookup("embeddings.token_type_embeddings", c.types, c.width, n.Ints("types", make([]int, tokens.Shape()[0]))))
	x = norm("embeddings", net.Add(x, n.Lookup("embeddings.position_embeddings", c.positions, c.width, positions)))
	for i := range c.layers {
		layer := fmt.Sprint("encoder.layer.", i)
		project := func(name string) *G.Node {
			return net.Heads(n.Affine(layer+".attention.self."+name, x, c.width, true), lengths.Shape()[0], c.width/c.heads)
		}
		heads := G.Must(nn.Attention(project("query"), project("key"), project("value"),
			nn.AttentionOptions{Layout: nn.BSHD, MaskType: c.mask, QueryLengths: lengths, KeyLengths: lengths}))
		x = output(layer+".attention.output", x, net.Rows(heads))
		x = output(layer+".output", x, G.Must(c.activation(n.Affine(layer+".intermediate.dense", x, c.hidden, true))))
	}
	return x
}
