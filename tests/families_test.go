package tests

import (
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/report"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

// family is a program that reaches some CUDA kernels, and is small enough for `make sanitize`.
type family struct {
	name string
	// build returns the result, which is differentiated if the kit has variables.
	build     func(k *optest.Kit) *G.Node
	precision fusegraph.Precision
	more      []fusegraph.Option
	kernels   []string // parts of the kernels' source on Hopper
}

func familyGate(rows, depth, width int) func(*optest.Kit) *G.Node {
	return func(k *optest.Kit) *G.Node {
		x := k.Var(rows, depth)
		gate := must(G.HadamardProd(must(nn.SiLU(must(G.Mul(x, k.Var(depth, width))))), must(G.Mul(x, k.Var(depth, width)))))
		return must(G.Add(x, must(nn.Dropout(must(G.Mul(gate, k.Var(width, depth))), 0.25))))
	}
}

func familyAttention(length, head int, masked bool) func(*optest.Kit) *G.Node {
	return func(k *optest.Kit) *G.Node {
		opts := nn.AttentionOptions{Window: nn.SlidingWindow(length / 2), Dropout: 0.1}
		if masked {
			mask := make(list, length*length)
			for i := range mask {
				if row, key := i/length, i%length; key/50 != row/50 && key != 7*row%40 {
					mask[i] = math.Inf(-1)
				}
			}
			opts = nn.AttentionOptions{Mask: k.Given(mask, length, length)}
		}
		return must(nn.Attention(k.Var(1, 2, length, head), k.Var(1, 1, length, head), k.Var(1, 1, length, head), opts))
	}
}

func familyDeepGEMM(k *optest.Kit) *G.Node {
	return must(G.Add(must(G.Mul(k.Data(56, 4104), k.Data(4104, 72))), k.Data(56, 72)))
}

// familyManyTiles gives each block several.
func familyManyTiles(k *optest.Kit) *G.Node {
	return must(G.Add(must(G.Mul(k.Data(9000, 72), k.Data(72, 1032))), k.Data(9000, 1032)))
}

// familyRidingSums has a norm and a bias's gradient in its GEMMs, and rows enough for stream-K.
func familyRidingSums(k *optest.Kit) *G.Node {
	const rows, width = 8200, 504
	x := must(G.Tanh(must(G.Mul(k.Data(rows, 8), k.Data(8, width)))))
	h := must(nn.LayerNorm(must(G.Add(x, must(G.Mul(x, k.Data(width, width))))), k.Var(width), k.Var(width), 1e-5))
	return must(G.Mul(must(G.BroadcastAdd(must(G.Mul(h, k.Var(width, width))), k.Var(1, width), nil, []byte{0})), k.Var(width, 8)))
}

func familyInference(k *optest.Kit) *G.Node {
	return must(nn.Attention(k.Data(1, 2, 300, 128), k.Data(1, 1, 300, 128), k.Data(1, 1, 300, 128), nn.AttentionOptions{MaskType: nn.Causal}))
}

func familyLookup(k *optest.Kit) *G.Node {
	return must(G.ByIndices(k.Var(50, 40), k.Ints(list{3, 49, 3, 0, 17, 3, 49}, 7), 0))
}

func familyClassifier(k *optest.Kit) *G.Node {
	table := k.Var(4101, 8)
	logits := must(G.Mul(must(G.ByIndices(table, k.Ints(list{3, 4100, 3}, 3), 0)), must(G.Transpose(table))))
	largest, _, err := nn.TopK(logits, 5)
	accepted(err)
	return must(G.Add(largest, must(nn.CrossEntropy(logits, k.Ints(list{4100, -1, 0}, 3), nn.CrossEntropyOptions{Smoothing: 0.1}))))
}

func familyDecoding(fp8 bool) func(*optest.Kit) *G.Node {
	return func(k *optest.Kit) *G.Node {
		cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 2, KVHeads: 2, HeadSize: 64, Length: 1500, FP8: fp8})
		accepted(err)
		return must(cache.Attention(k.Data(2, 8, 1, 64), k.Data(2, 2, 1, 64), k.Data(2, 2, 1, 64), k.Ints(list{1400, 3}, 2), nn.AttentionOptions{}))
	}
}

// familyChains has a feed-forward block on few rows, whose norm each block computes, and on more.
func familyChains(k *optest.Kit) *G.Node {
	block := func(rows int) *G.Node {
		x := must(nn.RMSNorm(k.Data(rows, 256), k.Data(256), 1e-5))
		return must(G.Mul(must(G.Tanh(must(G.Mul(x, k.Data(256, 2056))))), k.Data(2056, 72)))
	}
	return must(G.Concat(0, block(2), block(19)))
}

// familyConvnet has a stem, a batch norm whose sums ride in both its neighbours, and a stride.
func familyConvnet(k *optest.Kit) *G.Node {
	convolve := func(x *G.Node, filters, stride int) *G.Node {
		return must(G.Conv2d(x, k.Var(filters, x.Shape()[1], 3, 3), tensor.Shape{3, 3}, []int{1, 1}, []int{stride, stride}, []int{1, 1}))
	}
	y, _, _, _, err := G.BatchNorm(convolve(k.Data(4, 3, 21, 18), 40, 1), k.Var(1, 40, 1, 1), k.Var(1, 40, 1, 1), 0.9, 1e-5)
	accepted(err)
	return convolve(y, 24, 2)
}

func familyCachedChain(k *optest.Kit) *G.Node {
	cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 3, KVHeads: 2, HeadSize: 64, Length: 8, FP8: true})
	accepted(err)
	x := k.Data(3, 256)
	heads := func() *G.Node { return must(G.Reshape(must(G.Mul(x, k.Data(256, 128))), tensor.Shape{3, 1, 2, 64})) }
	return must(cache.Attention(heads(), heads(), heads(), k.Ints(list{0, 5, 7}, 3), nn.AttentionOptions{Layout: nn.BSHD}))
}

func familyNorms(k *optest.Kit) *G.Node {
	norm := func(x *G.Node) *G.Node { return must(nn.LayerNorm(x, k.Var(200), k.Var(200), 1e-5)) }
	return norm(must(G.Mul(norm(k.Var(300, 200)), k.Data(200, 200))))
}

// familyRecurrence is a gated cell whose gates take so long a K backward that a cluster shares it.
func familyRecurrence(k *optest.Kit) *G.Node {
	const batch, width, gates = 20, 250, 4
	h, w := k.Var(batch, width), must(G.Mul(k.Var(width, gates*width), G.NewConstant(float32(0.05))))
	for range 4 {
		z := must(G.Tanh(must(G.Mul(h, w))))
		for i := range gates {
			h = must(G.Add(must(G.HadamardProd(h, lastAxis(z, i*width, (i+1)*width))), k.Data(batch, width)))
		}
	}
	return h
}

var ordered = []fusegraph.Option{fusegraph.WithDeterministic()}

func forced(s fusegraph.Scaling) []fusegraph.Option {
	return []fusegraph.Option{fusegraph.ForceFP8(), fusegraph.WithScaling(s)}
}

var families = []family{
	{name: "loops", kernels: []string{"reduce_rows<", "sum_columns<"}, build: func(k *optest.Kit) *G.Node {
		short := must(nn.LayerNorm(k.Var(300, 77), k.Var(77), k.Var(77), 1e-5))
		long := must(G.SoftMax(k.Var(3, 23100), 1))
		return must(G.Add(must(G.Reshape(must(G.Transpose(short)), tensor.Shape{23100})), must(G.Sum(long, 0))))
	}},
	{name: "shared totals", build: familyNorms, kernels: []string{"reduce_and_sum<", " fg_totals("}},
	{name: "lookup", build: familyLookup, kernels: []string{"gather<", "scatter_add<"}},
	{name: "ordered lookup", build: familyLookup, more: ordered, kernels: []string{"scatter_in_order<"}},
	{name: "classifier", build: familyClassifier, more: ordered, kernels: []string{"check_labels<", "cross_entropy<", "list_largest<", "add_in_order<"}},
	{name: "portable GEMM", build: familyGate(70, 45, 50), kernels: []string{"portable_gemm<"}},
	{name: "Hopper convolution", build: familyConvnet, precision: fusegraph.BF16, kernels: []string{"conv_repack<", "kPhased = true", "kKeepsVectors = true", " conv_filter_grad("}},
	{name: "batch norm", build: familyBatchNorm, precision: fusegraph.BF16, kernels: []string{"by_channels<"}},
	{name: "portable convolution", kernels: []string{"portable_gemm<"}, build: func(k *optest.Kit) *G.Node {
		return must(G.Conv2d(k.Var(4, 3, 30, 30), k.Var(5, 3, 3, 3), tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
	}},
	{name: "Hopper GEMM", build: familyGate(264, 136, 200), precision: fusegraph.BF16, kernels: []string{" gemm(", " dual_gemm(", " joined_gemm("}},
	{name: "odd widths", build: familyGate(521, 261, 333), precision: fusegraph.BF16, kernels: []string{" dual_gemm(", "load_ragged<"}},
	{name: "odd heads", build: familyAttention(600, 50, false), precision: fusegraph.BF16, kernels: []string{"sm90/attention.cuh", "sm90/attention_grad.cuh"}},
	{name: "odd FP8 widths", build: familyGate(521, 261, 333), precision: fusegraph.FP8, more: forced(fusegraph.CurrentScaling), kernels: []string{"TA = e4m3", " dual_gemm("}},
	{name: "split GEMM", build: familyDeepGEMM, precision: fusegraph.BF16, kernels: []string{"kSplitK = 4"}},
	{name: "many tiles", build: familyManyTiles, precision: fusegraph.BF16, kernels: []string{" gemm("}},
	{name: "riding sums", build: familyRidingSums, precision: fusegraph.BF16, kernels: []string{"kNorms = true", "Summed::kB", "kStreamParts = 8"}},
	{name: "TF32 GEMM", build: familyGate(264, 136, 200), precision: fusegraph.TF32, kernels: []string{"GemmTF32<", " dual_gemm(", " gemm_transpose("}},
	{name: "float32 GEMM", build: familyGate(520, 392, 680), kernels: []string{"GemmBF16x6<", " dual_gemm_bf16x6(", "partials"}},
	{name: "many TF32 tiles", build: familyManyTiles, precision: fusegraph.TF32, kernels: []string{"GemmTF32<"}},
	{name: "float32 attention", build: familyAttention(75, 20, false), kernels: []string{"sm90/attention_split.cuh", "sm90/attention_split_grad.cuh"}},
	{name: "portable attention", build: familyAttention(75, 132, false), kernels: []string{"sm80/attention.cuh", "sm80/attention_grad.cuh"}},
	{name: "portable 16-bit attention", build: familyAttention(75, 20, true), precision: fusegraph.BF16, kernels: []string{"sm80/attention.cuh", "sm80/attention_grad.cuh"}},
	{name: "Hopper attention", build: familyAttention(200, 64, false), precision: fusegraph.BF16, kernels: []string{"sm90/attention.cuh", "sm90/attention_grad.cuh"}},
	{name: "many heads", precision: fusegraph.BF16, kernels: []string{"sm90/attention.cuh", "sm90/attention_grad.cuh"}, build: func(k *optest.Kit) *G.Node {
		return must(nn.Attention(k.Var(1, 420, 40, 32), k.Data(1, 420, 40, 32), k.Data(1, 420, 40, 32), nn.AttentionOptions{}))
	}},
	{name: "ordered wide attention", build: familyAttention(136, 256, false), precision: fusegraph.BF16, more: ordered, kernels: []string{"sm90/attention.cuh", "sm90/attention_grad.cuh"}},
	{name: "masked attention", build: familyAttention(2050, 32, true), precision: fusegraph.BF16, kernels: []string{" attention_live_tiles(", " attention_grad_map("}},
	{name: "TF32 attention", build: familyInference, precision: fusegraph.TF32, kernels: []string{"sm90/attention_transpose.cuh"}},
	{name: "decoding", build: familyDecoding(false), precision: fusegraph.BF16, kernels: []string{"overwrite<", " decode_attention("}},
	{name: "chained GEMMs", build: familyChains, precision: fusegraph.BF16, kernels: []string{"Source::kHeld", "Source::kShared", "Source::kMemory"}},
	{name: "recurrence", build: familyRecurrence, precision: fusegraph.BF16, kernels: []string{"sm90/cell.cuh"}},
	{name: "FP8 GEMM", build: familyGate(160, 288, 96), precision: fusegraph.FP8, more: forced(fusegraph.CurrentScaling), kernels: []string{"TA = e4m3", "TA = e5m2", "kRowAmaxes = 1"}},
	{name: "MXFP8 GEMM", build: familyGate(160, 288, 96), precision: fusegraph.FP8, more: forced(fusegraph.MXFP8), kernels: []string{"kScaled = true", "in_patches<"}},
	{name: "FP8 attention", build: familyInference, precision: fusegraph.FP8, more: forced(fusegraph.CurrentScaling), kernels: []string{"sm90/attention_transpose.cuh", "sm90/attention_align.cuh"}},
	{name: "chained FP8 cache", build: familyCachedChain, precision: fusegraph.BF16, kernels: []string{"skinny::Heads<2>"}},
	{name: "FP8 decoding", build: familyDecoding(true), precision: fusegraph.BF16, kernels: []string{"Stored = e4m3", " decode_attention("}},
}

func (f family) options(more ...fusegraph.Option) []fusegraph.Option {
	return append(slices.Concat(more, f.more), fusegraph.WithPrecision(f.precision), fusegraph.WithSeed(3))
}

func (f family) start(t *testing.T, open optest.Opener) *optest.Trial {
	return optest.Start(t, func(k *optest.Kit) (*G.Node, error) { return f.build(k), nil }, G.Float32, true, open)
}

func TestKernelFamilies(t *testing.T) {
	for _, f := range families {
		t.Run(f.name, func(t *testing.T) {
			want := f.start(t, func(t *testing.T, g *G.ExprGraph) G.VM {
				r, err := fusegraph.Explain(g, f.options(fusegraph.WithTarget("sm_90a"))...)
				check(t, err)
				for _, part := range f.kernels {
					if !slices.ContainsFunc(documentOf(t, r).Kernels, func(k report.Kernel) bool { return strings.Contains(k.Source, part) }) {
						t.Errorf("no kernel has %s:\n%s", part, r.Plan())
					}
				}
				return machine(t, g, f.options(fusegraph.WithDevice("cpu"))...)
			})
			t.Run("cuda", func(t *testing.T) {
				needGPU(t)
				got := f.start(t, func(t *testing.T, g *G.ExprGraph) G.VM {
					return machine(t, g, f.options(fusegraph.WithDevice("cuda"))...)
				})
				tolerance := map[fusegraph.Precision]float64{fusegraph.Native: 1e-5, fusegraph.TF32: 4e-3, fusegraph.BF16: 2e-2, fusegraph.FP8: 5e-2}[f.precision]
				if d := distance(got.Value(t), want.Value(t)); !(d <= tolerance) {
					t.Errorf("the value is off by %.2g", d)
				}
				if len(want.Variables) == 0 {
					return
				}
				if d := distance(got.Gradients(t), want.Gradients(t)); !(d <= tolerance) {
					t.Errorf("the gradients are off by %.2g", d)
				}
			})
		})
	}
}
