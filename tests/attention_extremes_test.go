package tests

import (
	"math"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
	"github.com/fusegraph/fusegraph/nn"
)

// One query is decoding, which has kernels of its own.
func TestFloat32AttentionTakesTheEndsOfItsRange(t *testing.T) {
	const keys, head, col, key = 100, 32, 3, 21
	inColumn := func(i int) bool { return i%head == col }
	inKey := func(i int) bool { return i == key*head+col }
	// Each sets one column of Q and of dOut, and some of K or V.
	for name, c := range map[string]struct {
		query, dOut float64
		operand     int
		to          float64
		at          func(int) bool
	}{
		"a key of -Inf":           {0.3, 1, 1, math.Inf(-1), inKey},
		"the largest key":         {0x1p-123, 9, 1, math.MaxFloat32, inKey},
		"an infinite value":       {0.3, 1, 2, math.Inf(1), inKey},
		"values near the largest": {0.3, 0x1p-125, 2, 0x1.fffp127, inColumn},
	} {
		for _, queries := range []int{1, 70} {
			results := func(t *testing.T, dt tensor.Dtype, device fusegraph.Option) []list {
				n := newNet(dt)
				qkv, dy := G.Nodes{n.random(1, 1, 1, queries, head), n.random(1, 1, 1, keys, head), n.random(1, 1, 1, keys, head)}, n.random(1, 1, 1, queries, head)
				n.overwritten(t, qkv[0], floats(t, qkv[0].Value()), c.query, inColumn)
				n.overwritten(t, dy, floats(t, dy.Value()), c.dOut, inColumn)
				n.overwritten(t, qkv[c.operand], floats(t, qkv[c.operand].Value()), c.to, c.at)
				y := must(nn.Attention(qkv[0], qkv[1], qkv[2], nn.AttentionOptions{}))
				_, err := G.Backpropagate(G.Nodes{y}, G.Nodes{dy}, qkv)
				check(t, err)
				runOnce(t, n.ExprGraph, device, fusegraph.WithOutputs(y))
				return []list{floats(t, y.Value()), gradient(t, qkv[0]), gradient(t, qkv[1]), gradient(t, qkv[2])}
			}
			want := results(t, tensor.Float64, onCPU)
			eachDevice(t, func(t *testing.T, device fusegraph.Option) {
				for i, got := range results(t, tensor.Float32, device) {
					if e := plantest.RelativeError(got, want[i]); !(e < 2e-5) {
						t.Errorf("%s, with %d queries: result %d is off by %.2g", name, queries, i, e)
					}
				}
			})
		}
	}
}
