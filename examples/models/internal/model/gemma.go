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
	"github.com/fusegraph/fusegraph/nn"
)

type ropeConfig struct {
	Base float64 `json:"rope_theta"`
	Kind string  `json:"rope_type"`
}

type gemmaConfig struct {
	sizes
	ropeConfig            // older configs have it at the top
	RoPE       ropeConfig `json:"rope_parameters"`
	KVHeads    int        `json:"num_key_value_heads"`
	Head       int        `json:"head_dim"`
	Window     int        `json:"sliding_window"`
	LayerTypes []string   `json:"layer_types"`
	Epsilon    float64    `json:"rms_norm_eps"`
	QueryScale float64    `json:"query_pre_attn_scalar"`
	ScoreCap   *float64   `json:"attn_logit_softcapping"`
	LogitCap   *float64   `json:"final_logit_softcapping"`
	Activation string     `json:"hidden_activation"`
	Bias       bool       `json:"attention_bias"`
}

func (c gemmaConfig) window(layer int) *nn.Window {
	if c.LayerTypes == nil && layer%2 == 0 || c.LayerTypes != nil && c.LayerTypes[layer] == "sliding_attention" {
		return nn.SlidingWindow(c.Window)
	}
	return nil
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
	c, err := checkpoint.Config(from, gemmaConfig{Epsilon: 1e-6, QueryScale: 256, ScoreCap: new(50.0), LogitCap: new(30.0), Activation: "gelu_pytorch_tanh"})
	if err := cmp.Or(err, c.check(from), c.fits(length)); err != nil {
		return nil, err
	}
	switch {
	case min(c.KVHeads, c.Head) < 1 || c.Heads%c.KVHeads != 0 || !(c.QueryScale > 0):
		return nil, from.Invalid("want a positive head_dim and query_pre_attn_scalar, and num_key_value_heads that divides num_attention_heads")
	case c.LayerTypes != nil && len(c.LayerTypes) != c.Layers:
		return nil, from.Invalid(fmt.Sprintf("it has %d layer_types for %d layers", len(c.LayerTypes), c.Layers))
	case c.Activation != "gelu_pytorch_tanh" || c.Bias || cmp.Or(c.RoPE.Kind, "default") != "default":
		return nil, from.Invalid("want hidden_activation gelu_pytorch_tanh, no attention_bias, and unscaled RoPE")
	case batch < 1:
		return nil, errors.New("want a batch of at least one sequence")
	}
	// The caches are large, so the sizes that they depend on are checked first.
	if err := from.Check(fmt.Sprintf("model.layers.%d.self_attn.k_proj.weight", c.Layers-1), []int{c.KVHeads * c.Head, c.Width}); err != nil {
		return nil, err
	}
	g := &Gemma{config: c, from: from, opts: opts, length: length, start: make([]int, batch), steps: map[int]*gemmaStep{}}
	for i := range c.Layers {
		cache, err := nn.NewKVCache(nn.KVCacheOptions{
			Dtype: tensor.Float32, Batch: batch, KVHeads: c.KVHeads, HeadSize: c.Head, Length: length, Window: c.window(i),
		})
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
	return slices.Collect(slices.Chunk(net.Floats(step.logits), g.config.Vocabulary)), nil
}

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
		return G.Must(nn.RMSNorm(x, net.Add(n.Weight(name+".weight", c.Width), G.NewConstant(float32(1))), c.Epsilon))
	}
	rope := nn.RoPEOptions{Layout: nn.BSHD, Base: cmp.Or(c.RoPE.Base, c.Base), Start: start}
	attention := nn.AttentionOptions{Layout: nn.BSHD, Scale: 1 / math.Sqrt(c.QueryScale), Softcap: *cmp.Or(c.ScoreCap, new(0.0))}

	x := net.Times(n.Lookup(table, c.Vocabulary, c.Width, tokens), math.Sqrt(float64(c.Width)))
	for i, cache := range g.caches {
		layer := fmt.Sprintf("model.layers.%d.", i)
		h := norm(layer+"input_layernorm", x)
		project := func(name string, heads int) *G.Node {
			return net.Heads(n.Linear(layer+"self_attn."+name, h, heads*c.Head), batch, c.Head)
		}
		q, k := G.Must(nn.RoPE(project("q_proj", c.Heads), rope)), G.Must(nn.RoPE(project("k_proj", c.KVHeads), rope))
		heads := G.Must(cache.Attention(q, k, project("v_proj", c.KVHeads), start, attention))
		n.Keep(cache.Nodes(n.ExprGraph)...)
		x = net.Add(x, norm(layer+"post_attention_layernorm", n.Linear(layer+"self_attn.o_proj", net.Rows(heads), c.Width)))

		h = norm(layer+"pre_feedforward_layernorm", x)
		h = G.Must(G.HadamardProd(G.Must(nn.GELU(n.Linear(layer+"mlp.gate_proj", h, c.Hidden))), n.Linear(layer+"mlp.up_proj", h, c.Hidden)))
		x = net.Add(x, norm(layer+"post_feedforward_layernorm", n.Linear(layer+"mlp.down_proj", h, c.Width)))
	}
	if count > 1 {
		last := make([]int, batch)
		for i := range last {
			last[i] = (i+1)*count - 1
		}
		x = net.Reshape(G.Must(G.ByIndices(x, n.Ints("last", last), 0)), batch, c.Width)
	}
	logits := n.Linear(table, norm("model.norm", x), c.Vocabulary)
	if c.LogitCap != nil {
		logits = net.Times(G.Must(G.Tanh(net.Times(logits, 1 / *c.LogitCap))), *c.LogitCap)
	}
	return logits
}
