package tests

import (
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

// Where x + bias is not 0, the forward value shows the mask, and the gradients must follow it.
func TestResidualGradientsFollowTheMaskInBothModes(t *testing.T) {
	const rows, cols = 6, 8
	for scale, dropout := range map[float64]func(*G.Node, float64) (*G.Node, error){4: nn.Dropout, 1: nn.DropoutDowngrade} {
		eachPrecision(t, func(t *testing.T, s setup) {
			x, bias := s.input(list{1}, rows, cols), s.input(list{2}, cols)
			y := must(G.Add(must(dropout(must(G.BroadcastAdd(x, bias, nil, []byte{0})), 0.75)), s.input(list{10}, rows, cols)))
			_, err := G.Grad(must(G.Sum(y)), x, bias)
			check(t, err)
			m := s.run(t, fusegraph.WithOutputs(y), fusegraph.WithSeed(1))
			dx, db := make(list, rows*cols), make(list, cols)
			for i, value := range floats(t, y.Value()) {
				dx[i] = (value - 10) / 3
				db[i%cols] += dx[i]
			}
			if m.Report().Count("residual_dropout_bias") != 1 || !slices.Equal(slices.Compact(slices.Sorted(slices.Values(dx))), list{0, scale}) {
				t.Fatalf("want kept elements scaled by %v, got %v from\n%v", scale, dx, m.Report())
			}
			wantClose(t, "gradients", slices.Concat(gradient(t, x), gradient(t, bias)), slices.Concat(dx, db), 0)
		})
	}
}

// normalized returns norm(residual + dropout(x + bias)), and with dy the gradients of x and bias.
func normalized(t *testing.T, norm func(h *G.Node) (*G.Node, error), x, bias, residual, dy *G.Node) *G.Node {
	z := must(norm(must(G.Add(residual, must(nn.Dropout(must(G.BroadcastAdd(x, bias, nil, []byte{0})), 0.1))))))
	if dy != nil {
		_, err := G.Backpropagate(G.Nodes{z}, G.Nodes{dy}, G.Nodes{x, bias})
		check(t, err)
	}
	return z
}

func layerNorm(h *G.Node) (*G.Node, error) { return nn.LayerNorm(h, nil, nil, 1e-5) }
func rmsNorm(h *G.Node) (*G.Node, error)   { return nn.RMSNorm(h, nil, 1e-5) }

func TestResidualWithLayerNorm(t *testing.T) {
	eachPrecision(t, func(t *testing.T, s setup) {
		x := s.input(list{0, 1, 1, 3}, 2, 4)
		z := normalized(t, layerNorm, x, s.input(list{0, 0, 1, 2}, 4), s.input(list{1}, 2, 4), s.input(list{1, 0, 0, 0}, 2, 4))
		s.run(t, fusegraph.EvalMode(), fusegraph.WithOutputs(z))
		tolerance := max(s.tolerance, 2e-6) // the values below have six decimals
		wantClose(t, "z", floats(t, z.Value())[4:], list{-1.069043, -0.534522, 0, 1.603565}, tolerance)
		wantClose(t, "dx", gradient(t, x)[4:], list{0.248171, -0.209990, -0.133630, 0.095450}, 2*tolerance)
	})
}

func TestResidualAndNormShareAKernel(t *testing.T) {
	for _, norm := range []func(*G.Node) (*G.Node, error){layerNorm, rmsNorm} {
		for _, backward := range []bool{false, true} {
			n, want := newNet(tensor.Float32), 1
			var dy *G.Node
			if backward { // a second launch finishes the bias's column sums
				dy, want = n.unbound("dy", 4096, 1024), 2
			}
			z := normalized(t, norm, n.unbound("x", 4096, 1024), n.unbound("bias", 1024), n.unbound("r", 4096, 1024), dy)
			r, err := fusegraph.Explain(n.ExprGraph, fusegraph.WithTarget("sm_90a"), fusegraph.WithOutputs(z))
			check(t, err)
			if r.Launches != want || r.Count("residual_dropout_bias") != 1 {
				t.Errorf("want %d launches, got\n%v", want, r.Plan())
			}
		}
	}
}
