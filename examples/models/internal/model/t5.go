package model

import (
	"errors"
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/net"
	"github.com/fusegraph/fusegraph/nn"
)

type t5Config struct {
	Vocabulary    int     `json:"vocab_size"`
	Width         int     `json:"d_model"`
	Hidden        int     `json:"d_ff"`
	Head          int     `json:"d_kv"`
	Heads         int     `json:"num_heads"`
	Layers        int     `json:"num_layers"`
	DecoderLayers int     `json:"num_decoder_layers"`
	Buckets       int     `json:"relative_attention_num_buckets"`
	Farthest      int     `json:"relative_attention_max_distance"`
	Epsilon       float64 `json:"layer_norm_epsilon"`
	FeedForward   string  `json:"feed_forward_proj"`
	Tied          bool    `json:"tie_word_embeddings"`
	Start         int     `json:"decoder_start_token_id"`
	End           int     `json:"eos_token_id"`
}

// Answer returns what a gated T5, such as FLAN-T5, greedily generates for a prompt, without the end token.
func Answer(from *checkpoint.Checkpoint, prompt []int, limit int, opts ...fusegraph.Option) (answer []int, err error) {
	c, err := checkpoint.Config(from, t5Config{Buckets: 32, Farthest: 128, Epsilon: 1e-6, Tied: true, End: 1})
	switch {
	case err != nil:
		return nil, err
	case min(c.Vocabulary, c.Width, c.Hidden, c.Head, c.Heads, c.Layers, c.DecoderLayers, c.Buckets/4, c.Farthest-c.Buckets/2) < 1:
		return nil, from.Invalid(fmt.Sprintf("a size is missing or too small: %+v", c))
	case c.FeedForward != "gated-gelu" || c.Tied:
		return nil, from.Invalid("want feed_forward_proj gated-gelu and untied embeddings, as in FLAN-T5")
	case len(prompt) == 0 || limit < 1:
		return nil, errors.New("want a prompt, and a limit of at least one token")
	}
	memory, err := c.encode(from, prompt, opts)
	if err != nil {
		return nil, err
	}
	// The decoder is compiled once: each step only refills these.
	token, position, buckets := []int{c.Start}, []int{0}, make([]int, limit)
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
			buckets[key] = c.bucket(max(position[0]-key, 0), c.Buckets)
		}
		if err := decoder.RunAll(); err != nil {
			return nil, err
		}
		if token[0] = Likeliest(net.Floats(logits)); token[0] == c.End {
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
	share := math.Log2(float64(distance)/float64(exact)) / math.Log2(float64(c.Farthest)/float64(exact))
	return min(exact+int(share*float64(n-exact)), n-1)
}

// positionBias returns [heads, queries, keys] from a bucket for each pair.
func (c t5Config) positionBias(n *net.Net, stack string, buckets *G.Node, queries int) *G.Node {
	bias := n.Lookup(stack+".block.0.layer.0.SelfAttention.relative_attention_bias", c.Buckets, c.Heads, buckets)
	return net.Reshape(G.Must(G.Transpose(bias)), c.Heads, queries, buckets.Shape()[0]/queries)
}

func (c t5Config) norm(n *net.Net, name string, x *G.Node) *G.Node {
	return G.Must(nn.RMSNorm(x, n.Weight(name+"layer_norm.weight", c.Width), c.Epsilon))
}

func (c t5Config) project(n *net.Net, name string, x *G.Node) *G.Node {
	return net.Heads(n.Linear(name, x, c.Heads*c.Head), 1, c.Head)
}

func (c t5Config) feedForward(n *net.Net, layer string, x *G.Node) *G.Node {
	h, name := c.norm(n, layer, x), layer+"DenseReluDense."
	gated := G.Must(G.HadamardProd(G.Must(nn.GELU(n.Linear(name+"wi_0", h, c.Hidden))), n.Linear(name+"wi_1", h, c.Hidden)))
	return net.Add(x, n.Linear(name+"wo", gated, c.Width))
}

// selfAttention adds the first sublayer of a block to x.
func (c t5Config) selfAttention(n *net.Net, block string, x *G.Node, attend func(q, k, v *G.Node) (*G.Node, error)) *G.Node {
	h, name := c.norm(n, block+"0.", x), block+"0.SelfAttention."
	heads := G.Must(attend(c.project(n, name+"q", h), c.project(n, name+"k", h), c.project(n, name+"v", h)))
	return net.Add(x, n.Linear(name+"o", net.Rows(heads), c.Width))
}

// encode returns, for each decoder layer in turn, the keys and the values that it attends to.
func (c t5Config) encode(from *checkpoint.Checkpoint, prompt []int, opts []fusegraph.Option) (memory G.Nodes, err error) {
	buckets := make([]int, len(prompt)*len(prompt))
	for i := range buckets {
		ahead := i%len(prompt) - i/len(prompt)
		if buckets[i] = c.bucket(max(ahead, -ahead), c.Buckets/2); ahead > 0 {
			buckets[i] += c.Buckets / 2
		}
	}
	m, err := net.Build(from, opts, func(n *net.Net) G.Nodes {
		x := n.Lookup("shared", c.Vocabulary, c.Width, n.Ints("prompt", prompt))
		attention := nn.AttentionOptions{Layout: nn.BSHD, Scale: 1, Mask: c.positionBias(n, "encoder", n.Ints("buckets", buckets), len(prompt))}
		for i := range c.Layers {
			block := fmt.Sprintf("encoder.block.%d.layer.", i)
			x = c.selfAttention(n, block, x, func(q, k, v *G.Node) (*G.Node, error) { return nn.Attention(q, k, v, attention) })
			x = c.feedForward(n, block+"1.", x)
		}
		x = c.norm(n, "encoder.final_", x)
		for i := range c.DecoderLayers {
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
	x := n.Lookup("shared", c.Vocabulary, c.Width, token)
	self := nn.AttentionOptions{Layout: nn.BSHD, Scale: 1, Mask: c.positionBias(n, "decoder", buckets, 1)}
	for i := range c.DecoderLayers {
		cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: tensor.Float32, Batch: 1, KVHeads: c.Heads, HeadSize: c.Head, Length: buckets.Shape()[0]})
		if err != nil {
			panic(err)
		}
		block := fmt.Sprintf("decoder.block.%d.layer.", i)
		x = c.selfAttention(n, block, x, func(q, k, v *G.Node) (*G.Node, error) { return cache.Attention(q, k, v, position, self) })
		n.Keep(cache.Nodes(n.ExprGraph)...)

		q := c.project(n, block+"1.EncDecAttention.q", c.norm(n, block+"1.", x))
		heads := G.Must(nn.Attention(q, recall(2*i), recall(2*i+1), nn.AttentionOptions{Layout: nn.BSHD, Scale: 1}))
		x = c.feedForward(n, block+"2.", net.Add(x, n.Linear(block+"1.EncDecAttention.o", net.Rows(heads), c.Width)))
	}
	return n.Linear("lm_head", c.norm(n, "decoder.final_", x), c.Vocabulary)
}
