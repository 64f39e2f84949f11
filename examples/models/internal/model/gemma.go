package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/examples/models/internal/net"
	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
	"github.com/fusegraph/fusegraph/nn"
)

type gemmaConfig struct {
	sizes
	generation
	rope                  rope
	kvHeads, head, window int
	sliding               func(layer int) bool
	epsilon, queryScale   float64
	scoreCap, logitCap    float64 // 0 for none
	activation            activation
	bias, tied            bool
}

func readGemma(from *checkpoint.Checkpoint) (c gemmaConfig, err error) {
	o, err := readConfig(from, "Gemma2ForCausalLM")
	if err != nil {
		return c, err
	}
	unlessNull := func(key string, absent float64) float64 {
		if o.Null(key) {
			return 0
		}
		return settings.Positive(o, key, absent)
	}
	c = gemmaConfig{
		sizes:   readSizes(o, sizes{256000, 2304, 9216, 26, 8, 8192}),
		kvHeads: settings.Positive(o, "num_key_value_heads", 4), head: settings.Positive(o, "head_dim", 256), window: settings.Positive(o, "sliding_window", 4096),
		epsilon: settings.Get(o, "rms_norm_eps", 1e-6), queryScale: settings.Positive(o, "query_pre_attn_scalar", 256.0),
		scoreCap: unlessNull("attn_logit_softcapping", 50), logitCap: unlessNull("final_logit_softcapping", 30),
		activation: readActivation(o, "hidden_activation", "gelu_pytorch_tanh"),
		bias:       settings.Get(o, "attention_bias", false), tied: settings.Get(o, "tie_word_embeddings", true),
	}
	if c.heads%c.kvHeads != 0 {
		o.Refuse("num_key_value_heads", "it must divide num_attention_heads")
	}
	if c.sliding = readSliding(o, c.layers, func(layer int) bool { return layer%2 == 0 }); o.Null("sliding_window") {
		c.sliding = func(int) bool { return false }
	}
	key := "rope_parameters"
	if o.Ignore(key); o.Has("rope_scaling") { // which replaces it whole
		key = "rope_scaling"
	}
	c.rope = readRoPE(o.Child(key), rope{base: settings.Positive(o, "rope_theta", 10000.0)}, c.positions)
	settings.OneOf(o, "use_bidirectional_attention", false)
	settings.OneOf(o, "is_causal", true)
	o.Ignore("hidden_act sliding_window_size is_decoder") // published configs have them, and transformers reads none
	c.generation, err = readGeneration(from, o)
	return c, err
}

// Gemma is a Gemma 2 decoder with a KV cache, for a batch of sequences of equal length.
type Gemma struct {
	config gemmaConfig
	from   *checkpoint.Checkpoint
	opts   []fusegraph.Option
	length int
	start  []int // each sequence's number of positions so far
	caches []*nn.KVCache
	steps  map[int]*gemmaStep // by the number of new tokens in each sequence
}

type gemmaStep struct {
	*fusegraph.Machine
	tokens []int
	logits *G.Node
}

// NewGemma returns a decoder for batch sequences of at most length tokens.
func NewGemma(from *checkpoint.Checkpoint, batch, length int, opts ...fusegraph.Option) (*Gemma, error) {
	c, err := readGemma(from)
	if err := cmp.Or(err, c.fits(length)); err != nil {
		return nil, err
	}
	if batch < 1 {
		return nil, errors.New("want a batch of at least one sequence")
	}
	// The caches are large, so the sizes that they depend on are checked first.
	if err := from.Check(fmt.Sprintf("model.layers.%d.self_attn.k_proj.weight", c.layers-1), []int{c.kvHeads * c.head, c.width}); err != nil {
		return nil, err
	}
	g := &Gemma{config: c, from: from, opts: opts, length: length, start: make([]int, batch), steps: map[int]*gemmaStep{}}
	for i := range c.layers {
		options := nn.KVCacheOptions{Dtype: tensor.Float32, Batch: batch, KVHeads: c.kvHeads, HeadSize: c.head, Length: length}
		if c.sliding(i) {
			options.Window = nn.SlidingWindow(c.window)
		}
		cache, err := nn.NewKVCache(options)
		if err != nil {
			return nil, err
		}
		g.caches = append(g.caches, cache)
	}
	return g, nil
}

// Feed appends tokens, the same number to each sequence and one sequence after
// another, and returns each sequence's logits for the next token. It compiles
// once for each number, whatever the position.
func (g *Gemma) Feed(tokens []int) ([][]float32, error) {
	count := len(tokens) / len(g.start)
	if count < 1 || len(tokens)%len(g.start) != 0 || g.start[0]+count > g.length {
		return nil, fmt.Errorf("cannot add %d tokens to %d sequences that have %d of at most %d", len(tokens), len(g.start), g.start[0], g.length)
	}
	step := g.steps[count]
	if step == nil {
		step = &gemmaStep{tokens: make([]int, len(tokens))}
		var err error
		if step.Machine, err = net.Build(g.from, g.opts, func(n *net.Net) G.Nodes {
			step.logits = g.define(n, n.Ints("tokens", step.tokens), count)
			return G.Nodes{step.logits}
		}); err != nil {
			return nil, err
		}
		g.steps[count] = step
	}
	copy(step.tokens, tokens)
	if err := step.RunAll(); err != nil {
		return nil, err
	}
	for i := range g.start {
		g.start[i] += count
	}
	return slices.Collect(slices.Chunk(net.Floats(step.logits), g.config.vocabulary)), nil
}

// Ends reports whether a token ends a sequence.
func (g *Gemma) Ends(token int) bool { return slices.Contains(g.config.ends, token) }

// Restart begins new sequences.
func (g *Gemma) Restart() { clear(g.start) }

// Close frees the machines.
func (g *Gemma) Close() (err error) {
	for _, step := range g.steps {
		err = errors.Join(err, step.Close())
	}
	return err
}

func (g *Gemma) define(n *net.Net, tokens *G.Node, count int) *G.Node {
	const table = "model.embed_tokens"
	c, batch, start := g.config, len(g.start), n.Ints("start", g.start)
	norm := func(name string, x *G.Node) *G.Node {
		return G.Must(nn.RMSNorm(x, net.Add(n.Weight(name+".weight", c.width), G.NewConstant(float32(1))), c.epsilon))
	}
	rope := c.rope.options(n, "rope", c.head, g.length)
	rope.Start = start
	attention := nn.AttentionOptions{Layout: nn.BSHD, Scale: 1 / math.Sqrt(c.queryScale), Softcap: c.scoreCap}

	x := net.Times(n.Lookup(table, c.vocabulary, c.width, tokens), math.Sqrt(float64(c.width)))
	for i, cache := range g.caches {
		layer := fmt.Sprintf("model.layers.%d.", i)
		h := norm(layer+"input_layernorm", x)
		project := func(name string, heads int) *G.Node {
			return net.Heads(n.Affine(layer+"self_attn."+name, h, heads*c.head, c.bias), batch, c.head)
		}
		q, k := G.Must(nn.RoPE(project("q_proj", c.heads), rope)), G.Must(nn.RoPE(project("k_proj", c.kvHeads), rope))
		heads := G.Must(cache.Attention(q, k, project("v_proj", c.kvHeads), start, attention))
		n.Keep(cache.Nodes(n.ExprGraph)...)
		x = net.Add(x, norm(layer+"post_attention_layernorm", n.Affine(layer+"self_attn.o_proj", net.Rows(heads), c.width, c.bias)))

		h = norm(layer+"pre_feedforward_layernorm", x)
		h = G.Must(G.HadamardProd(G.Must(c.activation(n.Linear(layer+"mlp.gate_proj", h, c.hidden))), n.Linear(layer+"mlp.up_proj", h, c.hidden)))
		x = net.Add(x, norm(layer+"post_feedforward_layernorm", n.Linear(layer+"mlp.down_proj", h, c.width)))
	}
	if count > 1 {
		last := make([]int, batch)
		for i := range last {
			last[i] = (i+1)*count - 1
		}
		x = net.Reshape(G.Must(G.ByIndices(x, n.Ints("last", last), 0)), batch, c.width)
	}
	logits := n.Linear(n.Tied(c.tied, "lm_head", table), norm("model.norm", x), c.vocabulary)
	if c.logitCap != 0 {
		logits = net.Times(G.Must(G.Tanh(net.Times(logits, 1/c.logitCap))), c.logitCap)
	}
	return logits
}
