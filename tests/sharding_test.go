package tests

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

// The places of the matrices among a layer's weights.
const (
	qkvWeight, outWeight, gateWeight, upWeight, downWeight = 1, 2, 5, 6, 7
	weightsPerLayer                                        = 9
)

// newSequenceModel is a transformer whose input has an axis for the batch and one for the
// sequence. With train, its loss is the mean square of its output.
func newSequenceModel(dt tensor.Dtype, d dims, train bool) *transformer {
	return (&transformer{net: newNet(dt)}).buildOnSequences(d, train)
}

func (m *transformer) buildOnSequences(d dims, train bool) *transformer {
	m.x = m.random(1, d.batch, d.length, d.heads*d.head)
	m.y = must(G.Reshape(m.x, tensor.Shape{d.batch * d.length, d.heads * d.head}))
	for range d.layers {
		m.y = m.layer(m.y, d)
	}
	if train {
		m.loss = must(G.Mean(must(G.Square(m.y))))
		if _, err := G.Grad(m.loss, m.weights...); err != nil {
			panic(err)
		}
	}
	return m
}

// layout gives the ranks that split the batch, the sequence and the heads.
type layout struct {
	dp, sp, tp int
	stored     bool // dp also splits the matrices
	scattered  bool // tp also splits the sequence, outside attention and the MLP
}

func (l layout) ranks() int { return max(l.dp, 1) * max(l.sp, 1) * max(l.tp, 1) }

func (l layout) String() string {
	var parts []string
	for i, size := range []int{l.dp, l.sp, l.tp} {
		if size > 1 {
			parts = append(parts, fmt.Sprint([]string{"dp=", "sp=", "tp="}[i], size))
		}
	}
	if l.stored {
		parts = append(parts, "stored")
	}
	if l.scattered {
		parts = append(parts, "scattered")
	}
	return strings.Join(parts, " ")
}

func (l layout) options(m *transformer) []fusegraph.Option {
	sequence, width := "sp", ""
	if l.scattered {
		sequence += "+tp"
	}
	if l.stored {
		width = "dp"
	}
	opts := []fusegraph.Option{
		fusegraph.WithMeshAxis("dp", max(l.dp, 1)), fusegraph.WithMeshAxis("sp", max(l.sp, 1)), fusegraph.WithMeshAxis("tp", max(l.tp, 1)),
		fusegraph.WithSharding(m.x, "dp", sequence),
	}
	for i, w := range m.weights {
		switch i % weightsPerLayer {
		case qkvWeight, gateWeight, upWeight:
			opts = append(opts, fusegraph.WithSharding(w, width, "tp"))
		case outWeight, downWeight:
			opts = append(opts, fusegraph.WithSharding(w, "tp", width))
		}
	}
	return opts
}

// trained takes two steps with resident weights, and returns the output, the loss and the gradients of each.
func (m *transformer) trained(t *testing.T, rate float64, opts ...fusegraph.Option) (seen []list) {
	vm := machine(t, m.ExprGraph, append(opts, fusegraph.WithSeed(3), fusegraph.WithOutputs(m.y), fusegraph.WithResident(m.weights...))...)
	solver := fusegraph.NewVanillaSolver(G.WithLearnRate(rate))
	defer solver.Close()
	for range 2 {
		check(t, vm.RunAll())
		check(t, vm.Download())
		seen = append(seen, floats(t, m.y.Value()), floats(t, m.loss.Value()))
		for _, w := range m.weights {
			seen = append(seen, gradient(t, w))
		}
		check(t, solver.Step(G.NodesToValueGrads(m.weights)))
	}
	return seen
}

// worst is the greatest distance between two lists of results.
func worst(got, want []list) (e float64) {
	for i := range want {
		e = max(e, distance(got[i], want[i]))
	}
	return e
}

func wantNear(t *testing.T, got, want []list, tolerance float64) {
	t.Helper()
	e := worst(got, want)
	if t.Logf("the worst result is off by %.2g", e); !(e <= tolerance) {
		t.Errorf("want at most %.2g", tolerance)
	}
}

var shardable = dims{batch: 2, length: 128, heads: 2, kvHeads: 2, head: 64, ffn: 128, window: 40, layers: 1, dropout: 0.1}

const learnRate = 0.05

// Dropout is on, so a rank that drew any other mask would be far off.
func TestShardedTrainingMatchesUnsharded(t *testing.T) {
	d := shardable
	d.heads, d.head = 4, 32
	for _, l := range []layout{{dp: 2}, {tp: 2}, {sp: 2}, {dp: 2, tp: 2, stored: true}} {
		t.Run(l.String(), func(t *testing.T) {
			eachLaunch(t, l.ranks(), func(t *testing.T, device fusegraph.Option) {
				want := newSequenceModel(tensor.Float64, d, true).trained(t, learnRate, onCPU)
				m := newSequenceModel(tensor.Float32, d, true)
				wantNear(t, m.trained(t, learnRate, append(l.options(m), device)...), want, 1e-5)
			})
		})
	}
}

// With the batch split, only the gradients' last sums differ, by rounding to 16 bits, which is far
// less than FP8's own error. The weights stay put, or that rounding would tip codes in the second step.
func TestShardedTrainingInFP8(t *testing.T) {
	for _, scaling := range []fusegraph.Scaling{fusegraph.CurrentScaling, fusegraph.MXFP8} {
		t.Run(fmt.Sprint(scaling), func(t *testing.T) {
			eachLaunch(t, 2, func(t *testing.T, device fusegraph.Option) {
				opts := slices.Clip(forcedFP8(device, fusegraph.WithScaling(scaling)))
				want := newSequenceModel(tensor.Float32, shardable, true).trained(t, 0, opts...)
				m := newSequenceModel(tensor.Float32, shardable, true)
				wantNear(t, m.trained(t, 0, append(opts, layout{dp: 2}.options(m)...)...), want, 1e-2)
			})
		})
	}
}

// An epilogue's amax is of unrounded values, so one that only some layouts found there would give them other codes.
func TestDataParallelFP8FindsItsScalesWhereOneDeviceDoes(t *testing.T) {
	inEpilogues := func(sharded bool) (n int) {
		m, opts := newSequenceModel(tensor.Float32, shardable, true), forcedFP8(onH100)
		if sharded {
			opts = append(opts, layout{dp: 2}.options(m)...)
		}
		for _, step := range documentOf(t, explain(t, m.ExprGraph, opts...)).Steps {
			if strings.HasPrefix(step.Work, "gemm") {
				n += strings.Count(step.Work, "row max")
			}
		}
		return n
	}
	if alone, sharded := inEpilogues(false), inEpilogues(true); alone == 0 || sharded != alone {
		t.Errorf("one device finds %d row amaxes in epilogues, and a rank %d", alone, sharded)
	}
}

// Partial sums are rounded before they are added, so in 16 or 8 bits a layout
// has other errors than one device has. They must be no larger.
func TestShardedTrainingIsAsAccurate(t *testing.T) {
	d := dims{batch: 2, length: 128, heads: 4, kvHeads: 2, head: 16, ffn: 64, window: 70, layers: 1, dropout: 0.1}
	exact := newSequenceModel(tensor.Float64, d, true).trained(t, learnRate, onCPU)
	for name, opts := range map[string][]fusegraph.Option{"BF16": {fusegraph.WithPrecision(fusegraph.BF16)}, "FP8": forcedFP8()} {
		opts = slices.Clip(append(opts, onCPU))
		alone := worst(newSequenceModel(tensor.Float32, d, true).trained(t, learnRate, opts...), exact)
		for _, l := range []layout{{sp: 4}, {tp: 4}, {dp: 2, sp: 2, tp: 2, stored: true}, {tp: 2, scattered: true}} {
			t.Run(name+" "+l.String(), func(t *testing.T) {
				m := newSequenceModel(tensor.Float32, d, true)
				wantNear(t, m.trained(t, learnRate, append(opts, l.options(m)...)...), exact, 1.25*alone)
			})
		}
	}
}

// checkSplitSequence compares an attention in BF16, whose sequence two ranks split, with the whole one in float64.
func checkSplitSequence(t *testing.T, a optest.Attention, device fusegraph.Option) {
	a.Square = true
	results := func(dt tensor.Dtype, options func(q *G.Node) []fusegraph.Option) (all []list) {
		k := optest.NewKit(dt)
		n, err := a.Build(k, optest.AttentionSize{Heads: 2, KVHeads: 1, Queries: 200, Head: 64, Unit: 23})
		check(t, err)
		_, err = G.Grad(must(G.Sum(must(G.Square(n.Out)))), k.Variables...)
		check(t, err)
		runOnce(t, k.Graph, append(options(n.Q), fusegraph.WithSeed(5), fusegraph.WithOutputs(n.Out))...)
		for _, x := range k.Variables {
			all = append(all, gradient(t, x))
		}
		return append(all, floats(t, n.Out.Value()))
	}
	axes := []string{"", "", "x"}
	if a.Options.Layout == nn.BSHD {
		axes = axes[1:]
	}
	got := results(G.Float32, func(q *G.Node) []fusegraph.Option {
		return []fusegraph.Option{device, fusegraph.WithPrecision(fusegraph.BF16), twoRanks, fusegraph.WithSharding(q, axes...)}
	})
	wantNear(t, got, results(G.Float64, func(*G.Node) []fusegraph.Option { return []fusegraph.Option{onCPU} }), 1e-2)
}

func TestEveryAttentionCanSplitItsSequence(t *testing.T) {
	for _, a := range optest.Attentions() {
		t.Run(a.Name, func(t *testing.T) { checkSplitSequence(t, a, onCPU) })
	}
}

// The kernels get a shifted window, a shard's dropout numbers, its lengths and its part of a score function.
func TestShardedAttention(t *testing.T) {
	eachLaunch(t, 2, func(t *testing.T, device fusegraph.Option) {
		window := &nn.Window{Left: 1, Right: 2}
		checkSplitSequence(t, optest.Attention{Options: nn.AttentionOptions{Window: window, Dropout: 0.25}}, device)
		checkSplitSequence(t, optest.Attention{ALiBi: true, Options: nn.AttentionOptions{Window: window, MaskType: nn.Padding, Layout: nn.BSHD}}, device)
	})
}

func TestDecodingWithAShardedCache(t *testing.T) {
	for _, d := range optest.Decodings() {
		for _, axes := range [][]string{{"x"}, {"", "", "x"}} {
			t.Run(fmt.Sprint(d.Name, axes), func(t *testing.T) {
				d.Check(t, G.Float64, 4, 1e-12, func(g *G.ExprGraph, cache G.Nodes) G.VM {
					opts := []fusegraph.Option{onCPU, twoRanks, fusegraph.WithResident(cache...)}
					for _, n := range cache {
						opts = append(opts, fusegraph.WithSharding(n, axes...))
					}
					m := machine(t, g, opts...)
					if r := m.Report(); r.Count("all_gather") != strings.Count(r.String(), "an output is wanted") {
						t.Errorf("the cache is gathered:\n%v", r)
					}
					return m
				})
			})
		}
	}
}

func TestABadIndexIntoAShardedTable(t *testing.T) {
	n := newNet(tensor.Float32)
	table := n.random(1, 4, 3)
	must(G.ByIndices(table, G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]int{1, 9}))), 0))
	wantError(t, machine(t, n.ExprGraph, onCPU, twoRanks, fusegraph.WithSharding(table, "x")).RunAll(), "index 9 is outside [0, 4)")
}
