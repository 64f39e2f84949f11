package optest

import (
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/nn"
)

// Attention is one combination of nn.Attention's features, at any size.
type Attention struct {
	Name string
	// Options has all that is not a node, and does not depend on the size.
	Options                    nn.AttentionOptions
	Packed, Joined             bool // offsets in place of lengths; nn.SelfAttention
	ALiBi, Mask, Sinks, Square bool
}

// AttentionSize is the size of a problem. Windows scale with Unit.
type AttentionSize struct{ Heads, KVHeads, Queries, Keys, Head, Unit int }

// AttentionNodes are the nodes of a problem. Q, K and V are in the options' layout.
type AttentionNodes struct {
	nn.AttentionOptions
	Q, K, V, Out *G.Node
}

// Attentions has each mask type with and without a window, and each other feature with one.
func Attentions() (all []Attention) {
	type options = nn.AttentionOptions
	causal, both := &nn.Window{Left: 2}, &nn.Window{Left: 1, Right: 2, BottomRight: true}
	for m := nn.NoMask; m <= nn.PaddingCausalBottomRight; m++ {
		window := causal
		if m < nn.Causal {
			window = both
		}
		all = append(all, Attention{Name: m.String(), Options: options{MaskType: m}},
			Attention{Name: m.String() + " in a window", Options: options{MaskType: m, Window: window, Layout: nn.BSHD}})
	}
	return append(all,
		Attention{Name: "open to the left", Options: options{Window: &nn.Window{Left: nn.Unbounded, Right: 1}}},
		Attention{Name: "open to the right", Options: options{Window: &nn.Window{Left: 1, Right: nn.Unbounded}}},
		Attention{Name: "packed", Packed: true, Options: options{MaskType: nn.Padding, Layout: nn.BSHD}},
		Attention{Name: "packed in a window", Packed: true, Options: options{MaskType: nn.PaddingCausalBottomRight, Window: causal}},
		Attention{Name: "joined", Joined: true, Square: true, Options: options{MaskType: nn.Causal, Window: causal, Layout: nn.BSHD}},
		Attention{Name: "mask", Mask: true, Options: options{Window: both, Scale: 0.3}},
		Attention{Name: "ALiBi", ALiBi: true, Options: options{MaskType: nn.CausalBottomRight, Window: causal}},
		Attention{Name: "ALiBi with no window", ALiBi: true},
		Attention{Name: "softcap", Options: options{Window: causal, Softcap: 0.8}},
		Attention{Name: "sinks", Sinks: true, Options: options{Window: causal}},
		Attention{Name: "dropout", Options: options{Window: both, Dropout: 0.25}},
		Attention{Name: "all, padded", ALiBi: true, Mask: true, Sinks: true, Options: options{
			MaskType: nn.PaddingCausalBottomRight, Window: causal, Softcap: 2, Dropout: 0.1, Layout: nn.BSHD,
		}},
		Attention{Name: "all, packed", Packed: true, ALiBi: true, Mask: true, Sinks: true, Options: options{
			MaskType: nn.Padding, Window: both, Softcap: 2,
		}},
	)
}

// Build adds the problem to k's graph, with a batch of 3 or with 3 packed sequences.
// One sequence has more queries than keys, and one has fewer.
func (a Attention) Build(k *Kit, s AttentionSize) (AttentionNodes, error) {
	n, batch := AttentionNodes{AttentionOptions: a.Options}, 3
	if a.Square {
		s.Keys = s.Queries
	}
	if w := a.Options.Window; w != nil {
		n.Window = &nn.Window{Left: max(w.Left*s.Unit, nn.Unbounded), Right: max(w.Right*s.Unit, nn.Unbounded), BottomRight: w.BottomRight}
	}
	ints := func(values ...int) node {
		wide := make([]float64, len(values))
		for i, v := range values {
			wide[i] = float64(v)
		}
		return k.Ints(wide, len(values))
	}
	switch m := a.Options.MaskType; {
	case a.Packed:
		batch = 1
		n.QueryOffsets, n.KeyOffsets = ints(0, s.Queries/2, s.Queries/2+1, s.Queries-1), ints(0, s.Keys/4, s.Keys/2, s.Keys)
	case m == nn.Padding || m == nn.PaddingCausal || m == nn.PaddingCausalBottomRight:
		n.QueryLengths, n.KeyLengths = ints(s.Queries, s.Queries-1, s.Queries/3), ints(s.Keys, s.Queries/2, s.Keys-2)
	}
	if a.ALiBi {
		n.ALiBi = nn.ALiBiSlopes(s.Heads)
	}
	if a.Mask {
		n.Mask = k.Var(s.Heads, s.Queries, s.Keys)
	}
	if a.Sinks {
		n.Sinks = k.Var(s.Heads)
	}

	var err error
	if a.Joined {
		n.Q = k.Var(batch, s.Queries, s.Heads+2*s.KVHeads, s.Head)
		n.Out, err = nn.SelfAttention(n.Q, s.Heads, s.KVHeads, n.AttentionOptions)
		return n, err
	}
	operand := func(heads, length int) node {
		if n.Layout == nn.BSHD {
			return k.Var(batch, length, heads, s.Head)
		}
		return k.Var(batch, heads, length, s.Head)
	}
	n.Q, n.K, n.V = operand(s.Heads, s.Queries), operand(s.KVHeads, s.Keys), operand(s.KVHeads, s.Keys)
	n.Out, err = nn.Attention(n.Q, n.K, n.V, n.AttentionOptions)
	return n, err
}
