package tests

import (
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

// placer gives the options of a machine, which on a mesh splits x as the axes say.
type placer func(x *G.Node, axes ...string) []fusegraph.Option

// decoded fills a resident cache through one machine, and goes on through another.
func decoded(t *testing.T, place placer) (seen []list) {
	const heads, head, prompt = 4, 16, 5
	cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: G.Float32, Batch: 1, KVHeads: heads, HeadSize: head, Length: 16})
	check(t, err)
	for _, tokens := range []int{prompt, 1} {
		n, position := newNet(tensor.Float32), []int{0}
		x := n.random(1, 1, heads, tokens, head)
		y := must(cache.Attention(x, must(G.Sin(x)), must(G.Cos(x)), G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking(position), tensor.WithShape(1))), nn.AttentionOptions{}))
		m := machine(t, n.ExprGraph, append(place(x, "", "x"), fusegraph.WithResident(cache.Nodes(n.ExprGraph)...))...)
		for _, position[0] = range map[int][]int{prompt: {0}, 1: {prompt, prompt + 1}}[tokens] {
			check(t, m.RunAll())
			seen = append(seen, floats(t, y.Value()))
		}
		if tokens == 1 {
			check(t, m.Download())
			seen = append(seen, floats(t, cache.Nodes(n.ExprGraph)[0].Value()))
		}
	}
	return seen
}

// batchNormed trains BatchNorm after an op that runs on the host, and then evaluates it.
func batchNormed(t *testing.T, place placer) (seen []list) {
	n := newNet(tensor.Float32)
	x, gain := n.random(2, 4, 2, 3, 3), n.random(1, 1, 2, 1, 1)
	squared := must(G.ApplyOp(&optest.UserOp{Name: "square", Operands: 1, Forward: func(in ...G.Value) (G.Value, error) {
		return tensor.Square(in[0].(tensor.Tensor))
	}}, x))
	y, _, _, op, err := G.BatchNorm(must(G.Add(squared, x)), gain, n.random(1, 1, 2, 1, 1), 0.1, 1e-5)
	check(t, err)
	_, err = G.Grad(must(G.Sum(must(G.Sin(y)))), gain)
	check(t, err)
	m := machine(t, n.ExprGraph, append(place(x, "x"), fusegraph.WithOutputs(y))...)
	for _, training := range []bool{true, true, false} {
		check(t, op.SetTraining(training))
		check(t, m.RunAll())
		mean, variance := op.Stats()
		seen = append(seen, floats(t, y.Value()), gradient(t, gain), floats(t, mean), floats(t, variance))
	}
	return seen
}

func TestStateCarriesOverOnAMesh(t *testing.T) {
	eachLaunch(t, 2, func(t *testing.T, device fusegraph.Option) {
		for _, program := range []func(*testing.T, placer) []list{decoded, batchNormed} {
			want := program(t, func(*G.Node, ...string) []fusegraph.Option { return []fusegraph.Option{onCPU} })
			for i, got := range program(t, func(x *G.Node, axes ...string) []fusegraph.Option {
				return []fusegraph.Option{device, twoRanks, fusegraph.WithSharding(x, axes...)}
			}) {
				wantClose(t, "a value on the mesh", got, want[i], 1e-4)
			}
		}
	})
}
