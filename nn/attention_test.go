package nn_test

import (
	"cmp"
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

func at(n *G.Node, index ...int) float64 {
	x, err := n.Value().(*tensor.Dense).At(index...)
	if err != nil {
		panic(err)
	}
	if i, ok := x.(int); ok {
		return float64(i)
	}
	return x.(float64)
}

// definition is attention written out, with no help from the compiler.
type definition struct {
	optest.AttentionNodes
	optest.AttentionSize
}

// element reads q, k, v or the result, as operand 0, 1, 2 or 3.
func (d definition) element(operand, batch, head, row, col int) float64 {
	x := []*G.Node{d.Q, d.K, d.V, d.Out}[operand]
	if d.K == nil && operand < 3 {
		x, head = d.Q, head+[]int{0, d.Heads, d.Heads + d.KVHeads}[operand]
	}
	if d.Layout == nn.BSHD {
		head, row = row, head
	}
	return at(x, batch, head, row, col)
}

// span returns the rows of the queries and keys of the sequence that a query is in.
func (d definition) span(batch, query int) (q0, q1, k0, k1 int) {
	switch {
	case d.QueryLengths != nil:
		return 0, int(at(d.QueryLengths, batch)), 0, int(at(d.KeyLengths, batch))
	case d.QueryOffsets != nil:
		i := 0
		for i < 2 && query >= int(at(d.QueryOffsets, i+1)) {
			i++
		}
		return int(at(d.QueryOffsets, i)), int(at(d.QueryOffsets, i+1)), int(at(d.KeyOffsets, i)), int(at(d.KeyOffsets, i+1))
	case d.K == nil:
		return 0, d.Queries, 0, d.Queries
	}
	return 0, d.Queries, 0, d.Keys
}

func (d definition) row(batch, head, query int) []float64 {
	w := *cmp.Or(d.Window, &nn.Window{Left: -1, Right: -1})
	if d.MaskType >= nn.Causal {
		w.Right = 0
	}
	q0, q1, k0, k1 := d.span(batch, query)
	diagonal := k0 + query - q0
	if w.BottomRight || d.MaskType >= nn.CausalBottomRight {
		diagonal = k1 + query - q1
	}
	out, sum, kvHead := make([]float64, d.Head), 0.0, head/(d.Heads/d.KVHeads)
	if d.Sinks != nil {
		sum = math.Exp(at(d.Sinks, head))
	}
	for key := k0; key < k1 && query < q1; key++ {
		if w.Left >= 0 && key < diagonal-w.Left || w.Right >= 0 && key > diagonal+w.Right {
			continue
		}
		score := 0.0
		for c := range d.Head {
			score += d.element(0, batch, head, query, c) * d.element(1, batch, kvHead, key, c)
		}
		if score *= cmp.Or(d.Scale, 1/math.Sqrt(float64(d.Head))); d.Softcap != 0 {
			score = d.Softcap * math.Tanh(score/d.Softcap)
		}
		if d.ALiBi != nil {
			score -= d.ALiBi[head] * math.Abs(float64(key-diagonal))
		}
		if d.Mask != nil {
			score += at(d.Mask, head, query, key)
		}
		sum += math.Exp(score)
		for c := range out {
			out[c] += math.Exp(score) * d.element(2, batch, kvHead, key, c)
		}
	}
	for c := range out {
		out[c] /= cmp.Or(sum, 1)
	}
	return out
}

func TestAttentionFeatures(t *testing.T) {
	size := optest.AttentionSize{Heads: 4, KVHeads: 2, Queries: 6, Keys: 8, Head: 3, Unit: 1}
	for _, a := range optest.Attentions() {
		t.Run(a.Name, func(t *testing.T) {
			k := optest.NewKit(G.Float64)
			nodes, err := a.Build(k, size)
			optest.Must(t, err)
			optest.Run(t, G.NewTapeMachine(k.Graph, G.EvalMode()))
			d := definition{nodes, size}
			var got, want []float64
			for i := range nodes.Out.Shape()[0] * size.Heads * size.Queries {
				batch, head, query := i/size.Queries/size.Heads, i/size.Queries%size.Heads, i%size.Queries
				want = append(want, d.row(batch, head, query)...)
				for c := range size.Head {
					got = append(got, d.element(3, batch, head, query, c))
				}
			}
			optest.Same(t, "result", got, want, 1e-13)

			cost := k.Cost(nodes.Out)
			_, err = G.Grad(cost, k.Variables...)
			optest.Must(t, err)
			m, err := optest.Interpret(k.Graph, frontend.Options{})
			optest.Must(t, err)
			optest.Run(t, m)
			optest.Differences(t, m, cost, k.Variables...)
		})
	}
}

func TestHelpers(t *testing.T) {
	optest.Same(t, "slopes", nn.ALiBiSlopes(6), []float64{1. / 4, 1. / 16, 1. / 64, 1. / 256, 1. / 2, 1. / 8}, 0)
	if w := nn.SlidingWindow(4096); *w != (nn.Window{Left: 4095}) || nn.SlidingWindow(0) != nil {
		t.Errorf("got %v", w)
	}
}

func TestRoPE(t *testing.T) {
	const batch, heads, length, size = 2, 3, 4, 6
	table := func(k *optest.Kit, f func(float64) float64) *G.Node {
		values := make([]float64, 20*size/2)
		for i := range values {
			values[i] = f(float64(i/(size/2)) * math.Pow(50, -float64(i%(size/2))/(size/2)))
		}
		k.Variables = append(k.Variables, k.Given(values, 20, size/2))
		return k.Variables[len(k.Variables)-1]
	}
	for name, c := range map[string]struct {
		options  func(k *optest.Kit) nn.RoPEOptions
		base     float64
		position func(batch, row int) int
	}{
		"default": {func(*optest.Kit) nn.RoPEOptions { return nn.RoPEOptions{} }, 10000, func(_, row int) int { return row }},
		"interleaved from a start": {func(k *optest.Kit) nn.RoPEOptions {
			return nn.RoPEOptions{Layout: nn.BSHD, Interleaved: true, Base: 500, Start: k.Ints([]float64{7, 100007}, 2)}
		}, 500, func(batch, row int) int { return 7 + 100000*batch + row }},
		"tables at positions": {func(k *optest.Kit) nn.RoPEOptions {
			return nn.RoPEOptions{Positions: k.Ints([]float64{9, 6, 3, 0}, 4), Cos: table(k, math.Cos), Sin: table(k, math.Sin)}
		}, 50, func(_, row int) int { return 9 - 3*row }},
	} {
		t.Run(name, func(t *testing.T) {
			k := optest.NewKit(G.Float64)
			opts := c.options(k)
			order := func(b, h, s, d int) []int {
				if opts.Layout == nn.BSHD {
					return []int{b, s, h, d}
				}
				return []int{b, h, s, d}
			}
			x := k.Var(order(batch, heads, length, size)...)
			y := must(nn.RoPE(x, opts))
			cost := k.Cost(y)
			_, err := G.Grad(cost, k.Variables...)
			optest.Must(t, err)
			m := G.NewTapeMachine(k.Graph, G.TraceExec())
			optest.Run(t, m)
			for i := range batch * heads * length * size / 2 {
				b, h, s, pair := i%batch, i/batch%heads, i/batch/heads%length, i/batch/heads/length
				first, second := order(b, h, s, pair), order(b, h, s, pair+size/2)
				if opts.Interleaved {
					first[3], second[3] = 2*pair, 2*pair+1
				}
				sin, cos := math.Sincos(float64(c.position(b, s)) * math.Pow(c.base, -2*float64(pair)/size))
				rotated := complex(at(x, first...), at(x, second...)) * complex(cos, sin)
				optest.Same(t, "pair", []float64{at(y, first...), at(y, second...)}, []float64{real(rotated), imag(rotated)}, 1e-10)
			}
			optest.Differences(t, m, cost, k.Variables...)
		})
	}
}

func TestDecodingOnTheTapeMachine(t *testing.T) {
	for _, d := range optest.Decodings() {
		t.Run(d.Name, func(t *testing.T) {
			d.Check(t, G.Float64, 4, 1e-13, func(g *G.ExprGraph, _ G.Nodes) G.VM { return G.NewTapeMachine(g) })
		})
	}
}

func TestBadAttentionArguments(t *testing.T) {
	type options = nn.AttentionOptions
	k := optest.NewKit(G.Float32)
	q, lengths := k.Data(2, 2, 3, 4), k.Ints([]float64{1, 2}, 2)
	attend := func(opts options) error { return second(nn.Attention(q, q, q, opts)) }
	newCache := func(o nn.KVCacheOptions) error { _, err := nn.NewKVCache(o); return err }
	ring, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 2, KVHeads: 2, HeadSize: 4, Window: nn.SlidingWindow(2)})
	optest.Must(t, err)
	decode := func(kv *G.Node, opts options) error { return second(ring.Attention(q, kv, kv, lengths, opts)) }
	wantErrors(t, map[string]error{
		"legal windows are nil, (Unbounded, 0)": attend(options{MaskType: nn.Causal, Window: &nn.Window{Left: 2, Right: 1}}),
		"use CausalBottomRight":                 attend(options{MaskType: nn.Causal, Window: &nn.Window{BottomRight: true}}),
		"MaskType(9)":                           attend(options{MaskType: 9}),
		"Layout(2)":                             attend(options{Layout: 2}),
		"needs lengths or offsets":              attend(options{MaskType: nn.Padding}),
		"takes no lengths":                      attend(options{KeyLengths: lengths}),
		"not both":                              attend(options{MaskType: nn.Padding, KeyLengths: lengths, QueryOffsets: lengths}),
		"a batch of 1":                          attend(options{MaskType: nn.Padding, QueryOffsets: lengths}),
		"dtype Int":                             attend(options{MaskType: nn.Padding, KeyLengths: k.Data(2)}),
		"each of 2 heads":                       attend(options{ALiBi: []float64{1}}),
		"negative":                              attend(options{Softcap: -1}),
		"5 heads of one size":                   second(nn.SelfAttention(q, 3, 1, options{})),
		"must be even":                          second(nn.RoPE(k.Data(1, 1, 2, 3), nn.RoPEOptions{})),
		"both tables":                           second(nn.RoPE(q, nn.RoPEOptions{Cos: q})),
		"want positions":                        second(nn.RoPE(q, nn.RoPEOptions{Positions: lengths})),
		"empty":                                 newCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 1, KVHeads: 1, HeadSize: 1}),
		"use float32":                           newCache(nn.KVCacheOptions{}),
		"the cache wants":                       decode(k.Data(2, 1, 3, 4), options{}),
		"made for (1, 0)":                       decode(q, options{Window: nn.SlidingWindow(5)}),
		"takes no Mask":                         decode(q, options{Mask: q}),
		"NewKVCache":                            second(new(nn.KVCache).Attention(q, q, q, lengths, options{})),
	})
}
