package tests

import (
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

// attentionRoutes reach the portable kernels, and Hopper's with several ragged tiles.
var attentionRoutes = []struct {
	name      string
	dt        tensor.Dtype
	precision fusegraph.Precision
	size      optest.AttentionSize
	tolerance float64
}{
	{"float64", G.Float64, fusegraph.Native, optest.AttentionSize{Heads: 4, KVHeads: 2, Queries: 19, Keys: 37, Head: 5, Unit: 3}, 1e-12},
	{"float32", G.Float32, fusegraph.Native, optest.AttentionSize{Heads: 2, KVHeads: 1, Queries: 136, Keys: 200, Head: 64, Unit: 23}, 1e-5},
	{"BF16", G.Float32, fusegraph.BF16, optest.AttentionSize{Heads: 2, KVHeads: 1, Queries: 136, Keys: 200, Head: 64, Unit: 23}, 1e-2},
}

func TestAttentionFeatures(t *testing.T) {
	const seed = 5
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, route := range attentionRoutes {
			for _, a := range optest.Attentions() {
				t.Run(route.name+"/"+a.Name, func(t *testing.T) {
					t.Parallel()
					results := func(dt tensor.Dtype, open optest.Opener) []list {
						trial := optest.Start(t, func(k *optest.Kit) (*G.Node, error) {
							nodes, err := a.Build(k, route.size)
							check(t, err)
							// Under random weights, the terms of a sink's gradient would cancel down to their rounding errors.
							_, err = G.Grad(must(G.Sum(must(G.Square(nodes.Out)))), k.Variables...)
							return nodes.Out, err
						}, dt, false, open)
						all := []list{trial.Value(t)}
						for _, x := range trial.Variables {
							all = append(all, gradient(t, x))
						}
						return all
					}
					got := results(route.dt, func(t *testing.T, g *G.ExprGraph) G.VM {
						m := machine(t, g, device, fusegraph.WithPrecision(route.precision), fusegraph.WithSeed(seed))
						if r := m.Report(); r.Count("attention") != 1 || strings.Contains(r.Plan(), "gemm batch=") {
							t.Errorf("the attention is not fused:\n%v%s", r, r.Plan())
						}
						return m
					})
					for i, want := range results(G.Float64, func(t *testing.T, g *G.ExprGraph) G.VM {
						m, err := optest.Interpret(g, frontend.Options{})
						check(t, err)
						m.Seed = seed
						return m
					}) {
						if d := distance(got[i], want); !(d <= route.tolerance) {
							t.Errorf("result %d (the value, then each gradient) is off by %.2g", i, d)
						}
					}
				})
			}
		}
	})
}

func TestSequencesThatDoNotFitFailTheRun(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		k := optest.NewKit(G.Float32)
		x := k.Data(1, 1, 4, 8)
		must(nn.Attention(x, x, x, nn.AttentionOptions{MaskType: nn.Padding, KeyLengths: k.Ints(list{5}, 1)}))
		wantError(t, machine(t, k.Graph, device).RunAll(), "nn.Attention", "5")

		k = optest.NewKit(G.Float32)
		cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 1, KVHeads: 1, HeadSize: 8, Length: 6})
		check(t, err)
		x = k.Data(1, 1, 4, 8)
		must(cache.Attention(x, x, x, k.Ints(list{3}, 1), nn.AttentionOptions{}))
		wantError(t, machine(t, k.Graph, device, fusegraph.WithResident(cache.Nodes(k.Graph)...)).RunAll(), "nn.KVCache.Attention")
	})
}

func TestDecodingMatchesTheWholeSequence(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, d := range optest.Decodings() {
			t.Run(d.Name, func(t *testing.T) {
				// The two graphs of each check hold the cache in the same way, or one does not hold it.
				for _, resident := range [][]bool{{true, true}, {false, true}} {
					d.Check(t, G.Float64, 4, 1e-12, func(g *G.ExprGraph, cache G.Nodes) G.VM {
						if !resident[0] {
							cache = nil
						}
						resident = resident[1:]
						return machine(t, g, device, fusegraph.WithResident(cache...))
					})
				}
				d.Check(t, G.Float32, 64, 2e-2, func(g *G.ExprGraph, cache G.Nodes) G.VM {
					return machine(t, g, device, fusegraph.WithResident(cache...), fusegraph.WithPrecision(fusegraph.BF16))
				})
				d.Check(t, G.Float64, 4, 1e-12, func(g *G.ExprGraph, _ G.Nodes) G.VM { return G.NewTapeMachine(optimized(t, g, device).Graph) })
			})
		}
	})
}

// Twice the positions must cost the cache's own bytes more, and no copy of it.
func TestDecodingStepDoesNotCopyTheCache(t *testing.T) {
	const batch, kvHeads, head = 2, 2, 128
	for _, ring := range []bool{false, true} {
		report := func(length int) *fusegraph.Report {
			o := nn.KVCacheOptions{Dtype: G.Float32, Batch: batch, KVHeads: kvHeads, HeadSize: head, Length: length}
			if ring {
				o.Length, o.Window = 0, nn.SlidingWindow(length)
			}
			cache, err := nn.NewKVCache(o)
			check(t, err)
			k := optest.NewKit(G.Float32)
			must(cache.Attention(k.Data(batch, 8, 1, head), k.Data(batch, kvHeads, 1, head), k.Data(batch, kvHeads, 1, head),
				k.Ints(nil, batch), nn.AttentionOptions{}))
			r, err := fusegraph.Explain(k.Graph, fusegraph.WithTarget("sm_90a"), fusegraph.WithPrecision(fusegraph.BF16),
				fusegraph.WithResident(cache.Nodes(k.Graph)...))
			check(t, err)
			return r
		}
		const length, cacheBytes = 4096, 2 * batch * 4096 * kvHeads * head * 2
		if small, large := report(length), report(2*length); large.PeakBytes-small.PeakBytes > cacheBytes*5/4 {
			t.Errorf("ring %v: from %d to %d bytes:\n%s", ring, small.PeakBytes, large.PeakBytes, large.Plan())
		}
	}
}

func TestLayoutsNeedNoCopies(t *testing.T) {
	for _, a := range slices.DeleteFunc(optest.Attentions(), func(a optest.Attention) bool { return a.Name != "joined" && a.Name != "Causal in a window" }) {
		k := optest.NewKit(G.Float32)
		nodes, err := a.Build(k, attentionRoutes[1].size)
		check(t, err)
		r, err := fusegraph.Explain(k.Graph, fusegraph.WithTarget("sm_90a"), fusegraph.WithPrecision(fusegraph.BF16),
			fusegraph.WithResident(append(k.Variables, nodes.Out)...))
		check(t, err)
		if r.Launches != 1 {
			t.Errorf("%s takes %d launches:\n%s", a.Name, r.Launches, r.Plan())
		}
	}
}
