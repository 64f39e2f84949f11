package tests

import (
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// layerOn multiplies rows of ones by a weight that other graphs have too.
func layerOn(t *testing.T, own *tensor.Dense, rows int, options ...fusegraph.Option) (m *fusegraph.Machine, w, y *G.Node) {
	n := newNet(tensor.Float32)
	w = G.NodeFromAny(n.ExprGraph, own, G.WithName("w"))
	y = must(G.Mul(n.input(list{1}, rows, own.Shape()[0]), w))
	return runOnce(t, n.ExprGraph, append(options, fusegraph.WithResident(w))...), w, y
}

func TestMachinesShareWhatIsDerivedFromAWeight(t *testing.T) {
	const side = 1024
	for name, options := range map[string][]fusegraph.Option{"packed": nil, "FP8": forcedFP8()} {
		t.Run(name, func(t *testing.T) {
			own, options := newNet(tensor.Float32).value(list{1}, side, side), append(options, fusegraph.WithDevice("cpu"))
			layerOn(t, own, 2, options...)
			before := measure(t, false).Heap
			const more = 4
			for range more {
				layerOn(t, own, 2, options...)
			}
			if each := (measure(t, false).Heap - before) / more; each > side*side*3/4 {
				t.Errorf("each further machine holds %d bytes, for a weight of %d elements", each, side*side)
			}
		})
	}
}

func TestWhatIsDerivedFollowsItsWeight(t *testing.T) {
	const side = 128
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, options := range [][]fusegraph.Option{{device}, forcedFP8(device)} {
			n := newNet(tensor.Float32)
			own := n.value(list{1}, side, side)
			first, w, y := layerOn(t, own, 32, options...)
			second, v, z := layerOn(t, own, 32, options...)
			want := func(m *fusegraph.Machine, y *G.Node, weight float64) {
				t.Helper()
				check(t, m.RunAll())
				wantAll(t, "the product", floats(t, y.Value()), side*weight, 1e-6)
			}
			check(t, own.Memset(float32(2)))
			check(t, first.Upload())
			want(second, z, 2)
			want(first, y, 2)
			check(t, second.Let(v, n.value(list{4}, side, side)))
			want(second, z, 4)
			want(first, y, 2)
			check(t, first.Let(w, v.Value()))
			want(first, y, 4)
			check(t, second.Close())
			want(first, y, 4)
		}
	})
}
