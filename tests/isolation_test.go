package tests

import (
	"fmt"
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

var poisons = []float32{float32(math.NaN()), float32(math.Inf(1)), float32(math.Inf(-1)), 3e38}

// overwriteRows fills the rows of a BSHD input that spoilt picks, counting across the batch.
func overwriteRows(n *G.Node, x float32, spoilt func(row int) bool) {
	data, width := n.Value().Data().([]float32), n.Shape()[2]*n.Shape()[3]
	for i := range data {
		if spoilt(i / width) {
			data[i] = x
		}
	}
}

// keptRows leaves out the rows that spoilt picks.
func keptRows(all list, width int, spoilt func(row int) bool) (kept list) {
	for i, x := range all {
		if !spoilt(i / width) {
			kept = append(kept, x)
		}
	}
	return kept
}

// isolationRoutes reach the portable kernels, Hopper's, and with the widest heads no attention kernel.
var isolationRoutes = []struct {
	precision fusegraph.Precision
	head      int
	tolerance float64 // of rows that are computed again, in another order
}{
	{fusegraph.Native, 8, 1e-5}, {fusegraph.BF16, 64, 2e-2}, {fusegraph.BF16, 128, 2e-2}, {fusegraph.TF32, 32, 4e-3}, {fusegraph.Native, 264, 1e-5},
}

func TestSequencesAreIsolated(t *testing.T) {
	const heads, length = 2, 200
	lengths, offsets := list{37, 131, 0}, list{5, 42, 173, 173, 300, 561}
	for _, c := range []struct {
		name    string
		batch   int
		options func(k *optest.Kit) nn.AttentionOptions
		padding func(row int) bool
		request func(row int) bool // the rows of a sequence that goes bad
	}{
		{"padded", 3, func(k *optest.Kit) nn.AttentionOptions {
			n := k.Ints(lengths, 3)
			return nn.AttentionOptions{MaskType: nn.Padding, QueryLengths: n, KeyLengths: n, Sinks: k.Var(heads)}
		}, func(row int) bool { return float64(row%length) >= lengths[row/length] }, func(int) bool { return false }},
		{"packed", 1, func(k *optest.Kit) nn.AttentionOptions {
			return nn.AttentionOptions{MaskType: nn.PaddingCausal, QueryOffsets: k.Ints(offsets, 6), Softcap: 20}
		}, func(row int) bool { return row < 5 || row >= 561 }, func(row int) bool { return row >= 42 && row < 173 }},
	} {
		eachDevice(t, func(t *testing.T, device fusegraph.Option) {
			for _, route := range isolationRoutes {
				t.Run(fmt.Sprint(c.name, "/", route.precision, "/", route.head), func(t *testing.T) {
					t.Parallel()
					k, shape := optest.NewKit(G.Float32), []int{c.batch, 3 * length / c.batch, heads, route.head}
					in := G.Nodes{k.Var(shape...), k.Var(shape...), k.Var(shape...), k.Data(shape...)}
					opts := c.options(k)
					opts.Layout = nn.BSHD
					y := must(nn.Attention(in[0], in[1], in[2], opts))
					_, err := G.Grad(must(G.Sum(must(G.HadamardProd(y, in[3])))), k.Variables...)
					check(t, err)
					m := machine(t, k.Graph, device, fusegraph.WithPrecision(route.precision), fusegraph.WithOutputs(y))
					results := func() []list {
						check(t, m.RunAll())
						all := []list{floats(t, y.Value())}
						for _, x := range k.Variables {
							all = append(all, gradient(t, x))
						}
						return all
					}
					want := results()
					for _, poison := range poisons {
						for _, n := range in {
							overwriteRows(n, poison, func(row int) bool { return c.padding(row) || c.request(row) })
						}
						for i, got := range results() {
							width := heads * route.head
							wantClose(t, fmt.Sprintf("with %v, result %d (the value, then each gradient)", poison, i),
								keptRows(got, width, c.request), keptRows(want[i], width, c.request), route.tolerance)
							if i == 0 && c.request(100) && poison != poison && !math.IsNaN(got[100*width]) {
								t.Errorf("a sequence of NaN gives %v", got[100*width])
							}
						}
					}
				})
			}
		})
	}
}

// A cache that held NaN throughout must serve the next request as a new one does.
func TestACacheForgetsTheLastRequest(t *testing.T) {
	const heads, head, slots, prompt = 2, 64, 120, 40
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for name, c := range map[string]struct {
			precision fusegraph.Precision
			window    *nn.Window
			fp8       bool
		}{
			"float32": {precision: fusegraph.Native}, "BF16": {precision: fusegraph.BF16},
			"a ring": {precision: fusegraph.BF16, window: nn.SlidingWindow(50)}, "FP8": {precision: fusegraph.BF16, fp8: true},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 1, KVHeads: heads, HeadSize: head, Length: slots, Window: c.window, FP8: c.fp8})
				check(t, err)
				// stepper returns a run of so many rows, whose first `count` are real and, if bad, NaN.
				stepper := func(rows int) func(start, count int, bad bool) list {
					k := optest.NewKit(G.Float32)
					x, at, real := k.Data(1, rows, heads, head), k.Ints(nil, 1), k.Ints(nil, 1)
					y := must(cache.Attention(x, x, x, at, nn.AttentionOptions{Layout: nn.BSHD, QueryLengths: real}))
					m := machine(t, k.Graph, device, fusegraph.WithPrecision(c.precision), fusegraph.WithResident(cache.Nodes(k.Graph)...))
					clean := slices.Clone(x.Value().Data().([]float32))
					return func(start, count int, bad bool) list {
						copy(x.Value().Data().([]float32), clean)
						overwriteRows(x, poisons[0], func(row int) bool { return bad || row >= count })
						at.Value().Data().([]int)[0], real.Value().Data().([]int)[0] = start, count
						check(t, m.RunAll())
						return floats(t, y.Value())
					}
				}
				long, one := stepper(prompt), stepper(1)
				request := func() list { return slices.Concat(long(0, 37, false), one(37, 1, false), long(38, 3, false)) }
				want := request()
				for start := 0; start < slots; start += prompt {
					long(start, prompt, true)
				}
				wantClose(t, "the second request", request(), want, 0)
			})
		}
	})
}
