package tests

import (
	"fmt"
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

// quantizedLayer multiplies [2,32,64] by [64,2,32], each quantized at the axis that the matmul sums over.
type quantizedLayer struct {
	*net
	x, w, y *G.Node
	state   G.Nodes
}

func newQuantizedLayer(t *testing.T, scaling func(t *testing.T) nn.Scaling) quantizedLayer {
	l := quantizedLayer{net: newNet(G.Float32)}
	l.x, l.w = l.random(3, 2, 32, 64), l.random(0.01, 64, 2, 32)
	left, right := scaling(t), scaling(t)
	_, w, err := nn.Quantize(l.w, 1, nn.QuantizeOptions{Scaling: right, Direction: nn.Colwise})
	check(t, err)
	matrix := func(q *nn.Quantized) *G.Node { return must(G.Reshape(must(nn.Dequantize(q)), tensor.Shape{64, 64})) }
	l.y = must(G.Mul(matrix(rowwise(t, l.x, nn.E4M3, left)), matrix(w)))
	for _, s := range []nn.Scaling{left, right} {
		if delayed, ok := s.(*nn.DelayedScaling); ok {
			l.state = append(l.state, delayed.Nodes(l.ExprGraph)...)
		}
	}
	_, err = G.Grad(must(G.Sum(must(G.Square(l.y)))), l.x, l.w)
	check(t, err)
	return l
}

func delayedScaling(t *testing.T) nn.Scaling {
	s, err := nn.NewDelayedScaling(nn.DelayedOptions{History: 4})
	check(t, err)
	return s
}

var scalings = map[string]func(t *testing.T) nn.Scaling{
	"current": func(*testing.T) nn.Scaling { return nil },
	"delayed": delayedScaling,
	"MXFP8":   func(*testing.T) nn.Scaling { return nn.BlockScaling{} },
}

// The second run's gradients add to the first's, and under delayed scaling use other scales.
func TestQuantizedLayerTrainsAsOnTheTapeMachine(t *testing.T) {
	for name, scaling := range scalings {
		t.Run(name, func(t *testing.T) {
			want := newQuantizedLayer(t, scaling)
			run := onTheTape(t)(want.ExprGraph)
			run()
			run()
			same := func(t *testing.T, x, w *G.Node, state G.Nodes, tolerance float64) {
				wantClose(t, "dx", gradient(t, x), gradient(t, want.x), tolerance)
				wantClose(t, "dw", gradient(t, w), gradient(t, want.w), tolerance)
				for i, n := range state {
					wantClose(t, fmt.Sprint("state ", i), floats(t, n.Value()), floats(t, want.state[i].Value()), 0)
				}
			}
			eachDevice(t, func(t *testing.T, device fusegraph.Option) {
				for precision, tolerance := range map[fusegraph.Precision]float64{fusegraph.Native: 1e-3, fusegraph.BF16: 2e-2} {
					t.Run(precision.String(), func(t *testing.T) {
						l := newQuantizedLayer(t, scaling)
						run := onDevice(t, device, fusegraph.WithPrecision(precision))(l.ExprGraph, l.state...)
						run()
						run()
						same(t, l.x, l.w, l.state, tolerance)
					})
				}
			})
			t.Run("Optimize", func(t *testing.T) {
				l := newQuantizedLayer(t, scaling)
				o := optimized(t, l.ExprGraph, fusegraph.WithDevice("cpu"))
				run := onTheTape(t)(o.Graph)
				run()
				run()
				same(t, o.Node(l.x), o.Node(l.w), mapped(o, l.state), 1e-5)
			})
		})
	}
}

func TestQuantizeSharesDelayedStateBetweenGraphs(t *testing.T) {
	eachMachine(t, func(t *testing.T, start starter) {
		scaling := delayedScaling(t).(*nn.DelayedScaling)
		var runs [2]func()
		var used [2]*reading
		for i, amax := range []float64{2, 8} {
			n := newNet(G.Float64)
			used[i] = readOut(rowwise(t, n.input([]float64{amax}, 1+i, 4), nn.E4M3, scaling).ScaleInv)
			runs[i] = start(n.ExprGraph, scaling.Nodes(n.ExprGraph)...)
		}
		for step, scale := range []float64{1, 224, 56, 56} {
			runs[step%2]()
			wantExactly(t, fmt.Sprint("step ", step), used[step%2].value, 1/scale)
		}
	})
}

// The scale of zeros comes from a quotient that is infinite, which is no fault of the data.
func TestQuantizeOfZerosAlarmsNoWatch(t *testing.T) {
	for _, scaling := range scalings {
		n := newNet(G.Float32)
		must(nn.Dequantize(rowwise(t, n.input([]float64{0}, 2, 32), nn.E4M3, scaling(t))))
		runOnce(t, n.ExprGraph, fusegraph.WithDevice("cpu"), fusegraph.WithNaNWatch(), fusegraph.WithInfWatch())
	}
}

// The product of two descales may overflow or vanish where the result does neither.
func TestQuantizedMatMulsOfExtremeTensors(t *testing.T) {
	const size = 64
	for name, scaling := range scalings {
		t.Run(name, func(t *testing.T) {
			eachMachine(t, func(t *testing.T, start starter) {
				n := newNet(G.Float32)
				x, w := n.unbound("x", size, size), n.unbound("w", size, size)
				through := func(x *G.Node) *G.Node { return must(nn.Dequantize(rowwise(t, x, nn.E4M3, scaling(t)))) }
				y := readOut(must(G.Mul(through(x), must(G.Transpose(through(w))))))
				run := start(n.ExprGraph)
				for _, c := range []struct{ x, w [2]float64 }{
					{[2]float64{1e30, 0}, [2]float64{0, 1e30}},
					{[2]float64{0, 0}, [2]float64{1e38, -1e38}},
					{[2]float64{1e-44, 1e-44}, [2]float64{1e-44, 0}},
					{[2]float64{1e30, 0}, [2]float64{1e-30, 1e-30}},
					{[2]float64{1e-30, 1e-30}, [2]float64{0, -1e30}},
				} {
					check(t, G.Let(x, n.value(c.x[:], size, size)))
					check(t, G.Let(w, n.value(c.w[:], size, size)))
					for range 5 { // until a delayed scaling has forgotten the last case
						run()
					}
					got, want := floats(t, y.value), float64(float32(size/2*(c.x[0]*c.w[0]+c.x[1]*c.w[1])))
					if !(max(slices.Max(got)-want, want-slices.Min(got)) <= math.Abs(want)/8) {
						t.Errorf("%v by %v: got from %v to %v, want %v", c.x, c.w, slices.Min(got), slices.Max(got), want)
					}
				}
			})
		})
	}
}
