package tests

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

var fp8Outliers = list{1e6, math.NaN(), math.Inf(1), math.Inf(-1)}

// overwritten gives an input a copy of clean, with x at the elements that bad picks.
func (n *net) overwritten(t *testing.T, input *G.Node, clean list, x float64, bad func(i int) bool) {
	data := slices.Clone(clean)
	for i := range data {
		if bad(i) {
			data[i] = x
		}
	}
	check(t, G.Let(input, n.value(data, input.Shape()...)))
}

func elementsWhere(all list, pick func(i int) bool) (some list) {
	for i, x := range all {
		if pick(i) {
			some = append(some, x)
		}
	}
	return some
}

// inFloat64 returns the result of a graph on the CPU.
func inFloat64(t *testing.T, build func(*net) *G.Node) list {
	n := newNet(tensor.Float64)
	y := build(n)
	runOnce(t, n.ExprGraph, onCPU, fusegraph.WithOutputs(y))
	return floats(t, y.Value())
}

func TestFP8RowsKeepTheirAccuracyBesideAnOutlier(t *testing.T) {
	const side = 128
	weight := func(n *net) *G.Node { return n.random(0.1, side, side) }
	batch := func(x *G.Node) *G.Node { return must(G.Reshape(x, tensor.Shape{2, side / 2, side})) }
	transpose := func(x *G.Node) *G.Node { return must(G.Transpose(x)) }
	// Each gives a row of results for each row of x.
	matmuls := map[string]func(n *net, x *G.Node) *G.Node{
		"left":  func(n *net, x *G.Node) *G.Node { return must(G.Mul(x, weight(n))) },
		"right": func(n *net, x *G.Node) *G.Node { return transpose(must(G.Mul(must(G.Tanh(weight(n))), transpose(x)))) },
		"gate, then a matmul": func(n *net, x *G.Node) *G.Node {
			return must(G.Mul(must(G.HadamardProd(must(G.Sigmoid(must(G.Mul(x, weight(n))))), must(G.Mul(x, weight(n))))), weight(n)))
		},
		"batched": func(n *net, x *G.Node) *G.Node { return must(G.BatchedMatMul(batch(x), n.random(0.1, 2, side, side))) },
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for name, matmul := range matmuls {
			want := inFloat64(t, func(n *net) *G.Node { return matmul(n, n.random(0x1p-10, side, side)) })
			for _, scaling := range []fusegraph.Scaling{fusegraph.CurrentScaling, fusegraph.DelayedScaling, fusegraph.MXFP8} {
				t.Run(fmt.Sprint(name, " ", scaling), func(t *testing.T) {
					t.Parallel()
					n := newNet(tensor.Float32)
					x := n.random(0x1p-10, side, side)
					y, clean := matmul(n, x), floats(t, x.Value())
					m := runOnce(t, n.ExprGraph, forcedFP8(device, fusegraph.WithScaling(scaling), fusegraph.WithOutputs(y))...)
					before, others := floats(t, y.Value()), side*(side-1)
					if e := distance(before, want); !(e > 0.02 && e < 0.06) {
						t.Errorf("with no outlier it is off by %.2g", e)
					}
					for _, outlier := range fp8Outliers {
						n.overwritten(t, x, clean, outlier, func(i int) bool { return i == others+5 })
						check(t, m.RunAll())
						got := floats(t, y.Value())
						wantClose(t, fmt.Sprint("the rows beside ", outlier), got[:others], before[:others], 0)
						if finite := func(x float64) bool { return x-x == 0 }; slices.ContainsFunc(got[others:], func(x float64) bool { return finite(x) != finite(outlier) }) {
							t.Errorf("the row with %v is %v", outlier, got[others:])
						}
					}
				})
			}
		}
	})
}

// The left operand picks among the rows of the right one, and never the last.
func TestFP8HiddenRowsOfARightOperandCostNothing(t *testing.T) {
	const side = 64
	results := func(t *testing.T, dt tensor.Dtype, opts ...fusegraph.Option) []list {
		n := newNet(dt)
		scores, x, dy := n.random(1, side, side), n.random(0x1p-10, side, side), n.random(1, side, side)
		n.overwritten(t, x, floats(t, x.Value()), 1e6, func(i int) bool { return i/side == side-1 })
		mask := n.input(append(make(list, side-1), -1e9), side, side)
		// An absolute value keeps it from being attention.
		y := must(G.Mul(must(G.Abs(must(G.SoftMax(must(G.Add(scores, mask)))))), must(G.Neg(x))))
		_, err := G.Backpropagate(G.Nodes{y}, G.Nodes{dy}, G.Nodes{scores, x})
		check(t, err)
		runOnce(t, n.ExprGraph, append(opts, fusegraph.WithOutputs(y))...)
		return []list{floats(t, y.Value()), gradient(t, scores), gradient(t, x)}
	}
	want := results(t, tensor.Float64, onCPU)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, scaling := range []fusegraph.Scaling{fusegraph.CurrentScaling, fusegraph.MXFP8} {
			for i, got := range results(t, tensor.Float32, forcedFP8(device, fusegraph.WithScaling(scaling))...) {
				if e := distance(got, want[i]); !(e > 0.02 && e < 0.08) {
					t.Errorf("%v: result %d is off by %.2g", scaling, i, e)
				}
			}
		}
	})
}

// Rows of padding have no gradient, so what they hold must not reach a weight's.
func TestFP8WeightGradientIgnoresRowsWithNoGradient(t *testing.T) {
	const rows, real, width = 64, 48, 32
	padding := func(i int) bool { return i >= real*width }
	weightGradient := func(t *testing.T, dt tensor.Dtype, outlier float64, opts ...fusegraph.Option) list {
		n := newNet(dt)
		x, w, dy := n.random(0x1p-20, rows, width), n.random(1, width, width), n.random(1, rows, width)
		n.overwritten(t, x, floats(t, x.Value()), outlier, padding)
		// A row of zeros with a large gradient adds nothing either.
		n.overwritten(t, x, floats(t, x.Value()), 0, func(i int) bool { return i < width })
		n.overwritten(t, dy, floats(t, dy.Value()), 0, padding)
		_, err := G.Backpropagate(G.Nodes{must(G.Mul(x, w))}, G.Nodes{dy}, G.Nodes{w})
		check(t, err)
		runOnce(t, n.ExprGraph, opts...)
		return gradient(t, w)
	}
	want := weightGradient(t, tensor.Float64, 0, onCPU)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		if e := distance(weightGradient(t, tensor.Float32, 1e6, forcedFP8(device)...), want); !(e > 0.02 && e < 0.08) {
			t.Errorf("the gradient is off by %.2g", e)
		}
	})
}

func TestFP8GradientsKeepTheirAccuracyBesideAnotherSamplesOutlier(t *testing.T) {
	const samples, side = 2, 64
	rows := func(x *G.Node) *G.Node { return must(G.Reshape(x, tensor.Shape{samples * side, side})) }
	transpose := func(x *G.Node) *G.Node { return must(G.Transpose(x)) }
	for name, matmul := range map[string]func(n *net, x *G.Node) *G.Node{
		"left": func(n *net, x *G.Node) *G.Node { return must(G.Mul(rows(x), n.random(0.1, side, side))) },
		"right": func(n *net, x *G.Node) *G.Node {
			return transpose(must(G.Mul(n.random(0.1, side, side), transpose(rows(x)))))
		},
		"batched": func(_ *net, x *G.Node) *G.Node { return rows(must(G.BatchedMatMul(must(G.Tanh(x)), x))) },
	} {
		firstSample := func(t *testing.T, dt tensor.Dtype, outlier float64, opts ...fusegraph.Option) list {
			n := newNet(dt)
			x, dy := n.random(1, samples, side, side), n.random(1, samples*side, side)
			n.overwritten(t, dy, floats(t, dy.Value()), outlier, func(i int) bool { return i == side*side+5 })
			_, err := G.Backpropagate(G.Nodes{matmul(n, x)}, G.Nodes{dy}, G.Nodes{x})
			check(t, err)
			runOnce(t, n.ExprGraph, opts...)
			return gradient(t, x)[:side*side]
		}
		want := firstSample(t, tensor.Float64, 0, onCPU)
		eachDevice(t, func(t *testing.T, device fusegraph.Option) {
			if e := distance(firstSample(t, tensor.Float32, 1e20, forcedFP8(device)...), want); !(e > 0.02 && e < 0.08) {
				t.Errorf("%s: the gradient is off by %.2g", name, e)
			}
		})
	}
}

func TestFP8AttentionIsolatesSequences(t *testing.T) {
	const length, heads, head = 200, 2, 64
	const perRow, perEntry = heads * head, length * heads * head
	lengths := list{37, 131, 0, 200}
	row := func(i int) (entry int, position float64) { return i / perEntry, float64(i % perEntry / perRow) }
	padding := func(i int) bool { entry, position := row(i); return position >= lengths[entry] }
	build := func(n *net) (y *G.Node, qkv G.Nodes) {
		for range 3 {
			qkv = append(qkv, n.random(1, len(lengths), length, heads, head))
		}
		counts := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]int{37, 131, 0, 200})), G.WithName("lengths"))
		return must(nn.Attention(qkv[0], qkv[1], qkv[2], nn.AttentionOptions{
			Layout: nn.BSHD, MaskType: nn.Padding, QueryLengths: counts, KeyLengths: counts,
		})), qkv
	}
	want := inFloat64(t, func(n *net) *G.Node { y, _ := build(n); return y })
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		y, qkv := build(n)
		m := runOnce(t, n.ExprGraph, forcedFP8(device)...)
		before := floats(t, y.Value())
		if e := distance(before, want); !(e > 0.02 && e < 0.06) {
			t.Errorf("with no outlier it is off by %.2g", e)
		}
		for name, c := range map[string]struct {
			inputs    G.Nodes
			bad       func(i int) bool
			tolerance float64
		}{
			"padding":       {qkv, padding, 0},
			"another entry": {qkv, func(i int) bool { return i/perEntry == 3 }, 0},
			// Rows that share a warp with it take a path that rounds their weights otherwise.
			"another query": {qkv[:1], func(i int) bool { return i/perRow == 9 }, 0.02},
		} {
			var clean []list
			for _, x := range c.inputs {
				clean = append(clean, floats(t, x.Value()))
			}
			for _, outlier := range fp8Outliers {
				for i, x := range c.inputs {
					n.overwritten(t, x, clean[i], outlier, c.bad)
				}
				check(t, m.RunAll())
				good := func(i int) bool { return !c.bad(i) || padding(i) }
				wantClose(t, fmt.Sprint(outlier, " in ", name), elementsWhere(floats(t, y.Value()), good), elementsWhere(before, good), c.tolerance)
			}
			for i, x := range c.inputs {
				check(t, G.Let(x, n.value(clean[i], x.Shape()...)))
			}
		}
	})
}

func TestFP8AttentionIgnoresKeysThatNoRealQuerySees(t *testing.T) {
	const length, real, head = 64, 37, 32
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		x := n.random(1, 1, 1, length, head)
		count := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]int{real})), G.WithName("length"))
		y := must(nn.Attention(x, x, x, nn.AttentionOptions{MaskType: nn.PaddingCausal, QueryLengths: count}))
		m := runOnce(t, n.ExprGraph, forcedFP8(device)...)
		want, values := floats(t, y.Value()), floats(t, x.Value())
		if e := distance(want[(real-1)*head:real*head], values[(real-1)*head:real*head]); !(e < 0.5) {
			t.Errorf("the last query is %.2g away from its own value, which it mostly sees", e)
		}
		n.overwritten(t, x, values, 1e6, func(i int) bool { return i >= real*head })
		check(t, m.RunAll())
		wantClose(t, "the result", floats(t, y.Value()), want, 0)
	})
}

func TestFP8AttentionKeepsBF16WhereHiddenKeysWouldSetItsScales(t *testing.T) {
	for want, options := range map[string]func(n *net) nn.AttentionOptions{
		"keeps bf16: packed sequences": func(n *net) nn.AttentionOptions {
			offsets := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]int{0, 5, 32})), G.WithName("offsets"))
			return nn.AttentionOptions{MaskType: nn.Padding, QueryOffsets: offsets}
		},
		"keeps bf16: keys that its mask hides": func(n *net) nn.AttentionOptions { return nn.AttentionOptions{Mask: n.input(list{0, -1e9}, 1, 32)} },
		"in e4m3": func(n *net) nn.AttentionOptions {
			counts := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]int{20})), G.WithName("lengths"))
			return nn.AttentionOptions{Softcap: 30, ALiBi: list{0.5, 0.25}, MaskType: nn.Padding, KeyLengths: counts}
		},
	} {
		n := newNet(tensor.Float32)
		must(nn.Attention(n.random(1, 1, 2, 32, 16), n.random(1, 1, 2, 32, 16), n.random(1, 1, 2, 32, 16), options(n)))
		if got := choices(explain(t, n.ExprGraph, forcedFP8(onCPU)...)); len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

// A prompt that is shorter than an earlier one leaves that one's rows in the cache.
func TestFP8AttentionIgnoresOldRowsOfACache(t *testing.T) {
	const length, head = 64, 32
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, narrow := range []bool{false, true} {
			cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 1, KVHeads: 1, HeadSize: head, Length: 2 * length, FP8: narrow})
			check(t, err)
			n := newNet(tensor.Float32)
			x := n.random(1, 1, 1, length, head)
			position := func(at int) *tensor.Dense { return tensor.New(tensor.WithBacking([]int{at})) }
			start := G.NodeFromAny(n.ExprGraph, position(0), G.WithName("start"))
			y, clean := must(cache.Attention(x, x, x, start, nn.AttentionOptions{})), floats(t, x.Value())
			m := runOnce(t, n.ExprGraph, forcedFP8(device, fusegraph.WithResident(cache.Nodes(n.ExprGraph)...))...)
			want := floats(t, y.Value())
			for _, outlier := range fp8Outliers {
				for _, at := range []int{length, 0} {
					n.overwritten(t, x, clean, outlier, func(int) bool { return at > 0 })
					check(t, G.Let(start, position(at)))
					check(t, m.RunAll())
				}
				wantClose(t, fmt.Sprint("after ", outlier, ", with FP8 rows ", narrow), floats(t, y.Value()), want, 0)
			}
		}
	})
}

func TestFP8CacheKeepsWhatIsNotFiniteToItsOwnElement(t *testing.T) {
	eachMachine(t, func(t *testing.T, start starter) {
		cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 1, KVHeads: 1, HeadSize: 4, Length: 4, FP8: true})
		check(t, err)
		n := newNet(tensor.Float32)
		zeros, v := n.input(list{0}, 1, 1, 1, 4), n.input(list{math.Inf(1), 3, math.NaN(), 0x1p-4}, 1, 1, 1, 4)
		first := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]int{0})), G.WithName("start"))
		got := readOut(must(cache.Attention(zeros, zeros, v, first, nn.AttentionOptions{})))
		start(n.ExprGraph, cache.Nodes(n.ExprGraph)...)()
		wantExactly(t, "the result", got.value, math.NaN(), 3, math.NaN(), 0x1p-4)
	})
}

func TestFP8MaximaAcrossAMeshSkipWhatIsNotFinite(t *testing.T) {
	n := newNet(tensor.Float32)
	x := n.input(list{1, -2, 0.3, 4, math.NaN(), math.Inf(1), 0, 0}, 2, 4)
	q := rowwise(t, x, nn.E4M3, nn.CurrentScaling{})
	runOnce(t, n.ExprGraph, onCPU, fusegraph.WithMeshAxis("dp", 2), fusegraph.WithSharding(x, "dp", ""))
	wantExactly(t, "the codes", q.Data.Value(), 112, -224, 32, 448, math.NaN(), 448, 0, 0)
}

func TestFP8AttentionKeepsItsAccuracyBesideAnOutlierThatItDoesNotSee(t *testing.T) {
	const length, heads, head, left, place = 256, 2, 64, 40, 130
	const perRow = heads * head
	build := func(n *net) (y *G.Node, qkv G.Nodes) {
		for range 3 {
			qkv = append(qkv, n.random(1, 1, length, heads, head))
		}
		return must(nn.Attention(qkv[0], qkv[1], qkv[2], nn.AttentionOptions{Layout: nn.BSHD, MaskType: nn.Causal, Window: &nn.Window{Left: left}})), qkv
	}
	blind := func(i int) bool { return i%perRow < head && (i/perRow < place || i/perRow > place+left) }
	want := elementsWhere(inFloat64(t, func(n *net) *G.Node { y, _ := build(n); return y }), blind)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		y, qkv := build(n)
		m := runOnce(t, n.ExprGraph, forcedFP8(device)...)
		for i, name := range []string{"key", "value"} {
			x, clean := qkv[1+i], floats(t, qkv[1+i].Value())
			for _, outlier := range []float64{300, -1e4, 1e6, 1e30} {
				n.overwritten(t, x, clean, outlier, func(i int) bool { return i == place*perRow+5 })
				check(t, m.RunAll())
				if e := distance(elementsWhere(floats(t, y.Value()), blind), want); !(e > 0.02 && e < 0.06) {
					t.Errorf("beside a %s of %g the rows are off by %.2g", name, outlier, e)
				}
			}
			check(t, G.Let(x, n.value(clean, x.Shape()...)))
		}
	})
}
