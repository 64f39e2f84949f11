package tests

import (
	"io"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/rankstest"
	"github.com/fusegraph/fusegraph/nn"
)

var (
	onCPU    = fusegraph.WithDevice("cpu")
	twoRanks = fusegraph.WithMeshAxis("x", 2)
)

// eachLaunch runs f, which makes machines on meshes of the given size, as the
// subtests "cpu", in this process, and "nccl", in one process for each rank.
func eachLaunch(t *testing.T, ranks int, f func(t *testing.T, device fusegraph.Option)) {
	t.Run("cpu", func(t *testing.T) { f(t, onCPU) })
	t.Run("nccl", func(t *testing.T) { rankstest.Run(t, ranks, func(int) { f(t, fusegraph.WithDevice("cuda")) }) })
}

// perceptron has two layers, with dropout between them.
type perceptron struct {
	*net
	x, y, loss *G.Node
	weights    G.Nodes
}

func newPerceptron(t *testing.T) *perceptron {
	p := &perceptron{net: newNet(tensor.Float32)}
	p.x, p.weights = p.random(1, 8, 16), G.Nodes{p.random(0.3, 16, 32), p.random(0.3, 1, 32), p.random(0.3, 32, 16)}
	h := must(G.BroadcastAdd(must(G.Mul(p.x, p.weights[0])), p.weights[1], nil, []byte{0}))
	p.y = must(G.Mul(must(nn.Dropout(must(G.Tanh(h)), 0.25)), p.weights[2]))
	p.loss = must(G.Mean(must(G.Square(p.y))))
	_, err := G.Grad(p.loss, p.weights...)
	check(t, err)
	return p
}

func (p *perceptron) splitBatch() []fusegraph.Option {
	return []fusegraph.Option{twoRanks, fusegraph.WithSharding(p.x, "x")}
}

func (p *perceptron) splitWeights() []fusegraph.Option {
	return []fusegraph.Option{twoRanks, fusegraph.WithSharding(p.weights[0], "", "x"), fusegraph.WithSharding(p.weights[2], "x", "")}
}

// splitBoth keeps a share of each weight on each rank, and computes on shares of the batch.
func (p *perceptron) splitBoth() []fusegraph.Option {
	return append(p.splitWeights(), fusegraph.WithSharding(p.x, "x"))
}

// regimen trains the perceptron on machines with the given options, and returns all that it sees on the host.
type regimen func(t *testing.T, p *perceptron, opts []fusegraph.Option) [][]float64

func (p *perceptron) valuesAndGradients(t *testing.T) (all [][]float64) {
	for _, w := range p.weights {
		all = append(all, floats(t, w.Value()), gradient(t, w))
	}
	return all
}

func withStockSolver(t *testing.T, p *perceptron, opts []fusegraph.Option) (seen [][]float64) {
	m, solver := machine(t, p.ExprGraph, append(opts, fusegraph.WithOutputs(p.y))...), G.NewMomentum(G.WithLearnRate(0.1))
	for range 3 {
		check(t, m.RunAll())
		seen = append(append(seen, floats(t, p.y.Value())), p.valuesAndGradients(t)...)
		check(t, solver.Step(G.NodesToValueGrads(p.weights)))
	}
	return seen
}

// withDeviceSolver also adds up gradients, evaluates between steps, and changes a weight on the host.
func withDeviceSolver(t *testing.T, p *perceptron, opts []fusegraph.Option) (seen [][]float64) {
	opts = slices.Clip(append(opts, fusegraph.WithResident(p.weights...), fusegraph.WithResident(p.y)))
	m, eval := machine(t, p.ExprGraph, append(opts, fusegraph.BindDualValues())...), machine(t, p.ExprGraph, append(opts, fusegraph.EvalMode())...)
	solver := fusegraph.NewMomentum(G.WithLearnRate(0.1))
	defer solver.Close()
	for step := range 3 {
		check(t, m.RunAll())
		check(t, m.RunAll())
		if step == 1 {
			check(t, m.Download())
			seen = append(seen, p.valuesAndGradients(t)...)
			p.weights[0].Value().Data().([]float32)[31] = 1
		}
		check(t, solver.Step(G.NodesToValueGrads(p.weights)))
	}
	check(t, eval.RunAll())
	check(t, eval.Download(p.y))
	check(t, m.Close())
	for _, n := range append(G.Nodes{p.y, p.loss}, p.weights...) {
		seen = append(seen, floats(t, n.Value()))
	}
	return seen
}

func TestTrainingOnAMeshLooksTheSameFromTheHost(t *testing.T) {
	eachLaunch(t, 2, func(t *testing.T, device fusegraph.Option) {
		for _, train := range []regimen{withStockSolver, withDeviceSolver} {
			want := train(t, newPerceptron(t), []fusegraph.Option{onCPU, fusegraph.WithSeed(3)})
			for _, split := range []func(*perceptron) []fusegraph.Option{(*perceptron).splitBatch, (*perceptron).splitWeights, (*perceptron).splitBoth} {
				p := newPerceptron(t)
				for i, got := range train(t, p, append(split(p), device, fusegraph.WithSeed(3))) {
					wantClose(t, "a value on the mesh", got, want[i], 1e-5)
				}
			}
		}
	})
}

func TestARankPlansOnlyForItsShards(t *testing.T) {
	p := newPerceptron(t)
	r, err := fusegraph.Explain(p.ExprGraph, append(p.splitWeights(), fusegraph.WithTarget("sm_90a"), fusegraph.WithResident(p.weights...))...)
	check(t, err)
	for part, want := range map[string]int{"f32[256] resident input": 2, "f32[256] resident output": 2, "f32[512] resident": 0} {
		if got := strings.Count(r.Plan(), part); got != want {
			t.Errorf("got %d buffers like %q, want %d:\n%s", got, part, want, r.Plan())
		}
	}
}

// What goes wrong in one shard is an error on every rank, after which all can go on.
func TestAFaultInOneShard(t *testing.T) {
	eachLaunch(t, 2, func(t *testing.T, device fusegraph.Option) {
		n, ids := newNet(tensor.Float32), []int{0, 1, 2, 7}
		indices, scales := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking(ids))), n.input(list{1}, 4, 2)
		logs := must(G.Log(must(G.HadamardProd(must(G.ByIndices(n.input(list{1, 2, 3, 4, 5, 6}, 3, 2), indices, 0)), scales))))
		G.WithName("logs")(logs)
		total := must(G.Sum(logs))
		m := machine(t, n.ExprGraph, device, twoRanks, fusegraph.WithSharding(indices, "x"), fusegraph.WithSharding(scales, "x"), fusegraph.WithNaNWatch())
		if err := m.RunAll(); err == nil || !strings.Contains(err.Error(), "index 7 is outside") && !strings.Contains(err.Error(), "failed on rank 1") {
			t.Errorf("got the error %v for an index outside the table", err)
		}
		ids[3] = 0
		check(t, G.Let(scales, n.value(list{1, 1, 1, 1, 1, 1, 1, -1}, 4, 2)))
		wantError(t, m.RunAll(), "NaN", "logs")
		check(t, G.Let(scales, n.value(list{1}, 4, 2)))
		r, err := m.Profile()
		check(t, err)
		check(t, r.WriteHTML(io.Discard))
		wantClose(t, "the total", floats(t, total.Value()), list{math.Log(720 * 2)}, 1e-6)
	})
}

func TestMaximumOverRanksKeepsNaN(t *testing.T) {
	eachLaunch(t, 2, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		x := n.input(list{-4, -3, -1, -2, 1, 2, math.NaN(), 3, math.NaN(), 1, 2, 3}, 3, 4)
		largest := must(G.Max(x, 1))
		runOnce(t, n.ExprGraph, device, twoRanks, fusegraph.WithSharding(x, "", "x"))
		if got := floats(t, largest.Value()); got[0] != -1 || !math.IsNaN(got[1]) || !math.IsNaN(got[2]) {
			t.Errorf("got the maxima %v, want -1, NaN and NaN", got)
		}
	})
}

func TestProcessesThatDiffer(t *testing.T) {
	rankstest.Run(t, 2, func(rank int) {
		p := newPerceptron(t)
		m := runOnce(t, p.ExprGraph, append(p.splitWeights(), fusegraph.WithOutputs(p.y))...)

		// Without a seed, the ranks still draw one mask: a machine would refuse inputs that differ.
		n := newNet(tensor.Float32)
		dropped := must(nn.Dropout(n.input(list{1}, 64), 0.5))
		runOnce(t, n.ExprGraph, twoRanks)
		sumOf := func(data list) error {
			n := newNet(tensor.Float32)
			must(G.Sum(n.input(data, 64)))
			return machine(t, n.ExprGraph, twoRanks).RunAll()
		}
		check(t, sumOf(floats(t, dropped.Value())))
		wantError(t, sumOf(list{float64(rank)}), "different values in input", "seeded")

		for _, own := range []fusegraph.Option{fusegraph.WithSeed(uint64(1 + rank)), fusegraph.WithSharding(p.x, []string{"", "x"}[rank])} {
			_, err := fusegraph.NewMachine(p.ExprGraph, twoRanks, own)
			wantError(t, err, "compiled different programs")
		}

		// A mask that becomes a window on one rank alone.
		n = newNet(tensor.Float32)
		q, mask := n.random(1, 2, 1, 2, 16), n.input(list{0, math.Inf(-1), 0, 0}, 2, 2)
		must(nn.Attention(q, q, q, nn.AttentionOptions{Mask: mask}))
		masked := runOnce(t, n.ExprGraph, twoRanks, fusegraph.WithSharding(q, "x"))
		if rank == 1 {
			check(t, G.Let(mask, n.value(list{0, 1, 2, 3}, 2, 2)))
		}
		wantError(t, masked.RunAll(), "compiled different programs", "masks")
		check(t, m.RunAll())
	})
}

func TestRankThatNeverArrives(t *testing.T) {
	rankstest.Run(t, 2, func(rank int) {
		if p := newPerceptron(t); rank == 0 {
			_, err := fusegraph.NewMachine(p.ExprGraph, append(p.splitBatch(), fusegraph.WithMeshTimeout(time.Second))...)
			wantError(t, err, "ranks [1] of 2 did not arrive", "within 1s")
		}
	})
}

func TestMeshOptionsAreChecked(t *testing.T) {
	p, other := newPerceptron(t), newPerceptron(t)
	type options = []fusegraph.Option
	for want, opts := range map[string]options{
		"WithSharding means nothing without a mesh":    {fusegraph.WithSharding(p.x, "x")},
		"WithMeshTimeout means nothing without a mesh": {fusegraph.WithMeshTimeout(time.Second)},
		"positive duration":                            {twoRanks, fusegraph.WithMeshTimeout(0)},
		"two axes named":                               {twoRanks, twoRanks},
		"has size 0":                                   {fusegraph.WithMeshAxis("x", 0)},
		`no mesh axis "y"`:                             {twoRanks, fusegraph.WithSharding(p.x, "y")},
		"do not divide":                                {fusegraph.WithMeshAxis("x", 3), fusegraph.WithSharding(p.x, "x")},
		"is nil":                                       {twoRanks, fusegraph.WithSharding(nil)},
		"is not an input":                              {twoRanks, fusegraph.WithSharding(p.y, "x")},
		"sharded twice":                                append(p.splitBatch(), fusegraph.WithSharding(p.x)),
		"another graph":                                other.splitBatch(),
	} {
		_, err := fusegraph.NewMachine(p.ExprGraph, append(opts, onCPU)...)
		wantError(t, err, want)
		_, err = fusegraph.Explain(p.ExprGraph, append(opts, onCPU)...)
		wantError(t, err, want)
	}
	_, err := fusegraph.NewMachine(p.ExprGraph, onCPU, fusegraph.WithMeshAxis("x", 1<<20))
	wantError(t, err, "one process runs at most 1024")
	_, err = fusegraph.Optimize(p.ExprGraph, twoRanks)
	wantError(t, err, "WithMeshAxis means nothing to Optimize")
}

func TestLauncherMustFitTheMesh(t *testing.T) {
	p := newPerceptron(t)
	t.Run("none", func(t *testing.T) {
		needGPU(t)
		_, err := fusegraph.NewMachine(p.ExprGraph, twoRanks)
		wantError(t, err, "the world size is 1", "torchrun")
	})
	t.Setenv("RANK", "0")
	t.Setenv("LOCAL_RANK", "0")
	t.Setenv("WORLD_SIZE", "3")
	_, err := fusegraph.NewMachine(p.ExprGraph, twoRanks)
	wantError(t, err, "has 2 ranks", "world size from torchrun is 3")
	_, err = fusegraph.NewMachine(p.ExprGraph, fusegraph.WithMeshAxis("x", 3), onCPU)
	wantError(t, err, "the device is the CPU", "without a launcher")
	runOnce(t, p.ExprGraph, onCPU) // a machine with no mesh ignores the launcher
}

// Here the steps fill the card, so the gradients' sums share it with persistent kernels.
func TestSumsRunBesideLargeSteps(t *testing.T) {
	rankstest.Run(t, 2, func(int) {
		d := dims{batch: 2, length: 4096, heads: 8, kvHeads: 2, head: 128, ffn: 2048, window: 1023, layers: 1, dropout: 0.1}
		bf16 := fusegraph.WithPrecision(fusegraph.BF16)
		want := newSequenceModel(tensor.Float32, d, true).trained(t, 0, bf16)
		m := newSequenceModel(tensor.Float32, d, true)
		wantNear(t, m.trained(t, 0, append(layout{dp: 2}.options(m), bf16)...), want, 1e-2)
	})
}
