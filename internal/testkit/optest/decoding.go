package optest

import (
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/nn"
)

// Decoding feeds two sequences through a KV cache, with RoPE: in prompts of
// uneven lengths, in single steps, in a prompt again, and then all over.
type Decoding struct {
	Name    string
	Options nn.AttentionOptions // in BSHD
	FP8     bool
}

// Decodings has a cache in order and a ring, each with and without functions of the distance.
func Decodings() []Decoding {
	extras := func(w *nn.Window) nn.AttentionOptions {
		return nn.AttentionOptions{Window: w, Softcap: 3, ALiBi: nn.ALiBiSlopes(decodingHeads)}
	}
	return []Decoding{
		{Name: "in order", Options: nn.AttentionOptions{}},
		{Name: "in order with ALiBi", Options: extras(nil)},
		{Name: "ring", Options: nn.AttentionOptions{Window: nn.SlidingWindow(3)}},
		{Name: "ring with ALiBi", Options: extras(nn.SlidingWindow(7))},
		{Name: "ring of one", Options: nn.AttentionOptions{Window: nn.SlidingWindow(1)}},
	}
}

const decodingHeads, decodingKVHeads, decodingLength = 4, 2, 16

// Check compares each step with attention over the whole sequences in float64.
// open is given the cache's nodes in each graph.
func (d Decoding) Check(t *testing.T, dt tensor.Dtype, head int, tolerance float64, open func(g *G.ExprGraph, cache G.Nodes) G.VM) {
	opts := d.Options
	opts.Layout, opts.MaskType = nn.BSHD, nn.Causal
	project := func(k *Kit, rows int) G.Nodes {
		return G.Nodes{k.Data(2, rows, decodingHeads, head), k.Data(2, rows, decodingKVHeads, head), k.Data(2, rows, decodingKVHeads, head)}
	}
	rotate := func(x, start node) node { return must(nn.RoPE(x, nn.RoPEOptions{Layout: nn.BSHD, Start: start})) }

	whole := NewKit(G.Float64)
	all := project(whole, decodingLength)
	want := must(nn.Attention(rotate(all[0], nil), rotate(all[1], nil), all[2], opts))
	reference, err := Interpret(whole.Graph, frontend.Options{})
	Must(t, err)
	Run(t, reference)

	cache, err := nn.NewKVCache(nn.KVCacheOptions{
		Dtype: dt, Batch: 2, KVHeads: decodingKVHeads, HeadSize: head, Length: decodingLength, Window: opts.Window, FP8: d.FP8,
	})
	Must(t, err)
	stepper := func(rows int) func(starts, counts [2]int) {
		k := NewKit(dt)
		in, start, count := project(k, rows), k.Ints(nil, 2), k.Ints(nil, 2)
		opts.QueryLengths = count
		var got G.Value
		G.Read(must(cache.Attention(rotate(in[0], start), rotate(in[1], start), in[2], start, opts)), &got)
		m := open(k.Graph, cache.Nodes(k.Graph))
		return func(starts, counts [2]int) {
			t.Helper()
			copy(start.Value().Data().([]int), starts[:])
			copy(count.Value().Data().([]int), counts[:])
			for i, x := range in {
				data, err := gvalue.Tensor(x.Value())
				Must(t, err)
				copy(data.Bytes, graph.NewTensor(data.Type, rowsAt(t, all[i].Value(), starts, counts, rows)).Bytes)
			}
			Run(t, m)
			Same(t, "step", Floats(t, got), rowsAt(t, want.Value(), starts, counts, rows), tolerance)
		}
	}
	prompt, single := stepper(5), stepper(1)
	for range 2 {
		var starts [2]int
		for _, counts := range [][2]int{{5, 2}, {1, 1}, {1, 0}, {1, 1}, {3, 5}, {4, 0}, {1, 1}} {
			if max(counts[0], counts[1]) > 1 {
				prompt(starts, counts)
			} else {
				single(starts, counts)
			}
			starts = [2]int{starts[0] + counts[0], starts[1] + counts[1]}
		}
	}
}

// rowsAt cuts some rows out of each sequence, and pads them with zeros.
func rowsAt(t *testing.T, v G.Value, starts, counts [2]int, rows int) []float64 {
	data := Floats(t, v)
	width := len(data) / 2 / decodingLength
	out := make([]float64, 2*rows*width)
	for b := range 2 {
		copy(out[b*rows*width:], data[(b*decodingLength+starts[b])*width:][:counts[b]*width])
	}
	return out
}
