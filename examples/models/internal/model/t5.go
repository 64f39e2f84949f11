package model

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/net"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
	"github.com/fusegraph/fusegraph/nn"
)

type t5Config struct {
	generation
	vocabulary, width, hidden, head, heads int
	layers, decoderLayers                  int
	buckets, farthest                      int
	epsilon                                float64
	activation                             activation
	gated, tied                            bool
}

func readT5(from *checkpoint.Checkpoint) (c t5Config, err error) {
	o, err := readConfig(from, "T5ForConditionalGeneration", "T5WithLMHeadModel")
	if err != nil {
		return c, err
	}
	c = t5Config{
		vocabulary: settings.Positive(o, "vocab_size", 32128), width: settings.Positive(o, "d_model", 512), hidden: settings.Positive(o, "d_ff", 2048),
		head: settings.Positive(o, "d_kv", 64), heads: settings.Positive(o, "num_heads", 8), layers: settings.Positive(o, "num_layers", 6),
		buckets: settings.Get(o, "relative_attention_num_buckets", 32), farthest: settings.Get(o, "relative_attention_max_distance", 128),
		epsilon: settings.Get(o, "layer_norm_epsilon", 1e-6), tied: settings.Get(o, "tie_word_embeddings", true),
	}
	if c.buckets < 4 || c.farthest <= c.buckets/2 {
		o.Refuse("relative_attention_num_buckets", "want at least 4, and fewer than twice relative_attention_max_distance")
	}
	c.decoderLayers = settings.Positive(o, "num_decoder_layers", c.layers)
	o.Ignore("scale_decoder_outputs") // a positive scale leaves the likeliest token as it is
	name, gated := strings.CutPrefix(settings.Get(o, "feed_forward_proj", "relu"), "gated-")
	if gated && name == "gelu" {
		name = "gelu_new"
	}
	activationNamed(o, "feed_forward_proj", name)
	c.activation, c.gated = readActivation(o, "dense_act_fn", name), settings.Get(o, "is_gated_act", gated)
	settings.OneOf(o, "is_encoder_decoder", true)
	settings.OneOf(o, "is_decoder", false)
	o.Ignore("dropout_rate n_positions")
	c.generation, err = readGeneration(from, o)
	return c, err
}

// Answer returns what a T5 greedily generates for a prompt, without the end token.
func Answer(from *checkpoint.Checkpoint, prompt []int, limit int, opts ...fusegraph.Option) (answer []int, err error) {
	c, err := readT5(from)
	switch {
	case err != nil:
		return nil, err
	case len(prompt) == 0 || limit < 1:
		return nil, errors.New("want a prompt, and a limit of at least one token")
	}
	memory, err := c.encode(from, prompt, opts)
	if err != nil {
		return nil, err
	}
	// The decoder is compiled once: each step only refills these.
	token, position, buckets := []int{c.start}, []int{0}, make([]int, limit)
	var logits *G.Node
	decoder, err := net.Build(from, opts, func(n *net.Net) G.Nodes {
		logits = c.decode(n, memory, n.Ints("token", token), n.Ints("position", position), n.Ints("buckets", buckets))
		return G.Nodes{logits}
	})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, decoder.Close()) }()
	for ; position[0] < limit; position[0]++ {
		for key := range buckets {
			buckets[key] = c.bucket(max(position[0]-key, 0), c.buckets)
		}
		if err := decoder.RunAll(); err != nil {
			return nil, err
		}
		if token[0] = Likeliest(net.Floats(logits)); slices.Contains(c.ends, token[0]) {
			break
		}
		answer = append(answer, token[0])
	}
	return answer, nil
}

// bucket sorts a distance into one of n: half are exact, and the rest grow logarithmically.
func (c t5Config) bucket(distance, n int) int {
	exact := n / 2
	if distance < exact {
		return distance
	}
	// Base 2 is exact at the powers of two, where the buckets' edges lie.
	share := math.Log2(float64(distance)/float64(exact)) / math.Log2(float64(c.farthest)/float64(exact))
	return min(exact+int(share*float64(n-exact)), n-1)
}

// positionBias returns [heads, queries, keys] from a bucket for each pair.
func (c t5Config) positionBias(n *net.Net, stack string, buckets *G.Node, queries int) *G.Node {
	bias := n.Lookup(stack+".block.0.layer.0.SelfAttention.relative_attention_bias", c.buckets, c.heads, buckets)
	return net.Reshape(G.Must(G.Transpose(bias)), c.heads, queries, buckets.Shape()[0]/queries)
}

func (c t5Config) norm(n *net.Net, name string, x *G.Node) *G.Node {
	return G.Must(nn.RMSNorm(x, n.Weight(name+"layer_norm.weight", c.width), c.epsilon))
}

func (c t5Config) project(n *net.Net, name string, x *G.Node) *G.Node {
	return net.Heads(n.Linear(name, x, c.heads*c.head), 1, c.head)
}

func (c t5Config) feedForward(n *net.Net, layer string, x *G.Node) *G.Node {
	h, name := c.norm(n, layer, x), layer+"DenseReluDense."
	if c.gated {
		h = G.Must(G.HadamardProd(G.Must(c.activation(n.Linear(name+"wi_0", h, c.hidden))), n.Linear(name+"wi_1", h, c.hidden)))
	} else {
		h = G.Must(c.activation(n.Linear(name+"wi", h, c.hidden)))
	}
	return net.Add(x, n.Linear(name+"wo", h, c.width))
}

// selfAttention adds the first sublayer of a block to x.
func (c t5Config) selfAttention(n *net.Net, block string, x *G.Node, attend func(q, k, v *G.Node) (*G.Node, error)) *G.Node {
	h, name := c.norm(n, block+"0.", x), block+"0.SelfAttention."
	heads := G.Must(attend(c.project(n, name+"q", h), c.project(n, name+"k", h), c.project(n, name+"v", h)))
	return net.Add(x, n.Linear(name+"o", net.Rows(heads), c.width))
}

// encode returns, for each decoder layer in turn, the keys and the values that it attends to.
func (c t5Config) encode(from *checkpoint.Checkpoint, prompt []int, opts []fusegraph.Option) (memory G.Nodes, err error) {
	buckets := make([]int, len(prompt)*len(prompt))
	for i := range buckets {
		ahead := i%len(prompt) - i/len(prompt)
		if buckets[i] = c.bucket(max(ahead, -ahead), c.buckets/2); ahead > 0 {
			buckets[i] += c.buckets / 2
		}
	}
	m, err := net.Build(from, opts, func(n *net.Net) G.Nodes {
		x := n.Lookup(n.Tied(true, "encoder.embed_tokens", "shared"), c.vocabulary, c.width, n.Ints("prompt", prompt))
		attention := nn.AttentionOptions{Layout: nn.BSHD, Scale: 1, Mask: c.positionBias(n, "encoder", n.Ints("buckets", buckets), len(prompt))}
		for i := range c.layers {
			block := fmt.Sprintf("encoder.block.%d.layer.", i)
			x = c.selfAttention(n, block, x, func(q, k, v *G.Node) (*G.Node, error) { return nn.Attention(q, k, v, attention) })
			x = c.feedForward(n, block+"1.", x)
		}
		x = c.norm(n, "encoder.final_", x)
		for i := range c.decoderLayers {
			name := fmt.Sprintf("decoder.block.%d.layer.1.EncDecAttention.", i)
			memory = append(memory, c.project(n, name+"k", x), c.project(n, name+"v", x))
		}
		return memory
	})
	if err != nil {
		return nil, err
	}
	return memory, errors.Join(m.RunAll(), m.Close())
}

func (c t5Config) decode(n *net.Net, memory G.Nodes, token, position, buckets *G.Node) *G.Node {
	recall := func(i int) *G.Node {
		x := G.NodeFromAny(n.ExprGraph, memory[i].Value(), G.WithName(fmt.Sprint("memory ", i)))
		n.Keep(x)
		return x
	}
	x := n.Lookup(n.Tied(true, "decoder.embed_tokens", "shared"), c.vocabulary, c.width, token)
	self := nn.AttentionOptions{Layout: nn.BSHD, Scale: 1, Mask: c.positionBias(n, "decoder", buckets, 1)}
	for i := range c.decoderLayers {
		cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: tensor.Float32, Batch: 1, KVHeads: c.heads, HeadSize: c.head, Length: buckets.Shape()[0]})
		if err != nil {
			panic(err)
		}
		block := fmt.Sprintf("decoder.block.%d.layer.", i)
		x = c.selfAttention(n, block, x, func(q, k, v *G.Node) (*G.Node, error) { return cache.Attention(q, k, v, position, self) })
		n.Keep(cache.Nodes(n.ExprGraph)...)

		q := c.project(n, block+"1.EncDecAttention.q", c.norm(n, block+"1.", x))
		heads := G.Must(nn.Attention(q, recall(2*i), recall(2*i+1), nn.AttentionOptions{Layout: nn.BSHD, Scale: 1}))
		x = c.feedForward(n, block+"2.", net.Add(x, n.Linear(block+"1.EncDecAttention.o", net.Rows(heads), c.width)))
	}
	return n.Linear(n.Tied(c.tied, "lm_head", "shared"), c.norm(n, "decoder.final_", x), c.vocabulary)
}
