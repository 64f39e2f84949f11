package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/net"
	"github.com/fusegraph/fusegraph/nn"
)

type bertConfig struct {
	sizes
	Types      int     `json:"type_vocab_size"`
	Epsilon    float64 `json:"layer_norm_eps"`
	Dropout    float64 `json:"hidden_dropout_prob"`
	Activation string  `json:"hidden_act"`
	Placement  string  `json:"position_embedding_type"`
}

// Embed returns a BERT's sentence embeddings: the mean over each sentence's tokens, scaled to length 1.
func Embed(from *checkpoint.Checkpoint, sentences [][]int, opts ...fusegraph.Option) (embeddings [][]float32, err error) {
	c, err := checkpoint.Config(from, bertConfig{Types: 2, Epsilon: 1e-12, Activation: "gelu", Placement: "absolute"})
	if err == nil {
		err = c.check(from)
	}
	if err == nil && (c.Activation != "gelu" || c.Placement != "absolute" || c.Width%c.Heads != 0) {
		err = from.Invalid("want hidden_act gelu, absolute positions, and heads that divide hidden_size")
	}
	lengths := make([]int, len(sentences))
	for i, s := range sentences {
		lengths[i], err = len(s), cmp.Or(err, c.fits(len(s)))
	}
	if err != nil || len(sentences) == 0 {
		return nil, err
	}
	length := slices.Max(lengths)
	tokens, positions := make([]int, len(sentences)*length), make([]int, len(sentences)*length)
	for i := range positions {
		positions[i] = i % length
	}
	for i, s := range sentences {
		copy(tokens[i*length:], s)
	}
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
	for i, used := range lengths {
		embeddings = append(embeddings, pool(net.Floats(states)[i*length*c.Width:][:used*c.Width], c.Width))
	}
	return embeddings, nil
}

func (c bertConfig) encode(n *net.Net, tokens, positions, lengths *G.Node) *G.Node {
	norm := func(name string, x *G.Node) *G.Node {
		return G.Must(nn.LayerNorm(x, n.Weight(name+".LayerNorm.weight", c.Width), n.Weight(name+".LayerNorm.bias", c.Width), c.Epsilon))
	}
	output := func(name string, x, branch *G.Node) *G.Node {
		return norm(name, net.Add(G.Must(G.Dropout(n.Affine(name+".dense", branch, c.Width), c.Dropout)), x))
	}
	x := net.Add(n.Lookup("embeddings.word_embeddings", c.Vocabulary, c.Width, tokens),
		n.Lookup("embeddings.token_type_embeddings", c.Types, c.Width, n.Ints("types", make([]int, tokens.Shape()[0]))))
	x = norm("embeddings", net.Add(x, n.Lookup("embeddings.position_embeddings", c.Positions, c.Width, positions)))
	for i := range c.Layers {
		layer := fmt.Sprint("encoder.layer.", i)
		project := func(name string) *G.Node {
			return net.Heads(n.Affine(layer+".attention.self."+name, x, c.Width), lengths.Shape()[0], c.Width/c.Heads)
		}
		heads := G.Must(nn.Attention(project("query"), project("key"), project("value"),
			nn.AttentionOptions{Layout: nn.BSHD, MaskType: nn.Padding, QueryLengths: lengths, KeyLengths: lengths}))
		x = output(layer+".attention.output", x, net.Rows(heads))
		x = output(layer+".output", x, G.Must(nn.GELUErf(n.Affine(layer+".intermediate.dense", x, c.Hidden))))
	}
	return x
}

func pool(states []float32, width int) []float32 {
	sum, squares := make([]float32, width), 0.0
	for i, x := range states {
		sum[i%width] += x
	}
	for _, x := range sum {
		squares += float64(x) * float64(x)
	}
	for i := range sum {
		sum[i] /= float32(math.Sqrt(squares))
	}
	return sum
}
