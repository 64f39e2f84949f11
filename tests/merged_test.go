package tests

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

// cutter takes columns start:end of a matrix.
type cutter func(x *G.Node, start, end int) *G.Node

func stockColumns(x *G.Node, start, end int) *G.Node { return must(G.Slice(x, nil, G.S(start, end))) }

func splitColumns(x *G.Node, start, end int) *G.Node {
	sizes := slices.DeleteFunc([]int{start, end - start, x.Shape()[1] - end}, func(size int) bool { return size == 0 })
	parts, err := nn.Split(x, 1, sizes...)
	part := must(parts[min(start, 1)], err)
	if end-start == 1 {
		return must(G.Ravel(part))
	}
	return part
}

// sliced is a program on the columns of a matrix with two rows.
type sliced struct {
	columns int
	build   func(n *net, x *G.Node, cut cutter) *G.Node
}

func (s sliced) graph(t *testing.T, cut cutter, train bool) (n *net, w, cost *G.Node) {
	n = newNet(tensor.Float64)
	w = n.random(1, 2, s.columns)
	cost = summed(s.build(n, named("packed", must(G.Sin(w))), cut))
	if train {
		gradsOf(t, cost, w)
	}
	return n, w, cost
}

// recurrent is an RNN over the first steps columns.
func recurrent(steps int) func(*net, *G.Node, cutter) *G.Node {
	return func(n *net, x *G.Node, cut cutter) *G.Node {
		h, w := n.random(1, 2), n.random(1, 2, 2)
		for step := range steps {
			h = must(G.Add(must(G.Mul(w, cut(x, step, step+1))), h))
		}
		return h
	}
}

func TestMergedSlicesAreRefused(t *testing.T) {
	two := func(width, second int, f func(a, b *G.Node) (*G.Node, error)) func(*net, *G.Node, cutter) *G.Node {
		return func(_ *net, x *G.Node, cut cutter) *G.Node {
			return must(f(cut(x, 0, width), cut(x, second, second+width)))
		}
	}
	gate := func(activate func(*G.Node) (*G.Node, error)) func(a, b *G.Node) (*G.Node, error) {
		return func(a, b *G.Node) (*G.Node, error) { return G.HadamardProd(must(activate(a)), b) }
	}
	parts := func(count int) func(*net, *G.Node, cutter) *G.Node {
		return func(n *net, x *G.Node, _ cutter) *G.Node {
			parts, err := G.Unconcat(x, 1, count)
			check(t, err)
			for i, p := range parts {
				parts[i] = must(G.HadamardProd(p, n.random(1, p.Shape()...)))
			}
			return must(G.ReduceAdd(parts))
		}
	}
	for name, s := range map[string]sliced{
		"a sum of halves":     {512, two(256, 256, G.Add)},
		"a product of halves": {512, two(256, 256, G.HadamardProd)},
		"wide halves":         {1024, two(512, 512, gate(nn.GELU))},
		"a rectified gate":    {512, two(256, 256, gate(G.Rectify))},
		"two tokens":          {512, two(1, 256, G.Sub)},
		"one op on each": {900, two(10, 512, func(a, b *G.Node) (*G.Node, error) {
			return G.HadamardProd(must(G.Tanh(a)), must(G.Tanh(b)))
		})},
		"a packed QKV":     {768, parts(3)},
		"an LSTM's gates":  {512, parts(4)},
		"257 steps of 257": {257, recurrent(257)},
		"299 steps of 300": {300, recurrent(299)},
	} {
		for _, train := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", with Grad: ", train), func(t *testing.T) {
				n, _, _ := s.graph(t, stockColumns, train)
				wantRefusal(t, n.ExprGraph, `"packed"`, "modulo 256", "nn.Split")
			})
		}
	}

	n := newNet(tensor.Float64)
	x := named("x", n.input(list{1}, 512))
	must(G.Add(must(G.Slice(x, G.S(0, 256))), must(G.Slice(x, G.S(256, 512)))))
	G.NewTapeMachine(n.ExprGraph) // it tidies the lists that show the merge
	wantRefusal(t, n.ExprGraph, `"x"`, "0:256", "256:512")
}

func TestHonestSlicesRun(t *testing.T) {
	first := func(width int, f func(n *net, s *G.Node) *G.Node) func(*net, *G.Node, cutter) *G.Node {
		return func(n *net, x *G.Node, cut cutter) *G.Node { return f(n, cut(x, 0, width)) }
	}
	square := func(_ *net, s *G.Node) *G.Node { return must(G.HadamardProd(s, s)) }
	for name, s := range map[string]struct {
		sliced
		train bool
	}{
		"the first token": {sliced{512, first(1, square)}, true},
		"the first half":  {sliced{512, first(256, func(_ *net, s *G.Node) *G.Node { return must(G.Square(must(G.Tanh(s)))) })}, true},
		"the first half into a layer": {sliced{512, first(256, func(n *net, s *G.Node) *G.Node {
			z := must(G.BroadcastAdd(must(G.Mul(s, n.random(1, 256, 3))), n.random(1, 1, 3), nil, []byte{0}))
			return square(n, z)
		})}, true},
		"the first half, rectified": {sliced{512, first(256, func(_ *net, s *G.Node) *G.Node { return must(G.LeakyRelu(s, 0.1)) })}, true},
		"the first half, squared":   {sliced{512, first(256, square)}, false},
		"the first third, squared":  {sliced{768, first(256, square)}, true},
		"halves that do not merge": {sliced{600, func(_ *net, x *G.Node, cut cutter) *G.Node {
			return must(G.HadamardProd(cut(x, 0, 300), cut(x, 300, 600)))
		}}, true},
		"one slice taken twice": {sliced{256, func(_ *net, x *G.Node, cut cutter) *G.Node {
			return must(G.Add(cut(x, 0, 128), cut(x, 0, 128)))
		}}, true},
		"a table that each layer slices": {sliced{1024, func(n *net, x *G.Node, cut cutter) *G.Node {
			y := n.random(1, 3, 2, 100)
			for range 3 {
				y = must(G.Tanh(must(G.BroadcastAdd(y, cut(x, 0, 100), nil, []byte{0}))))
			}
			return y
		}}, true},
		"the first token for each head": {sliced{512, func(n *net, x *G.Node, cut cutter) *G.Node {
			head := func() *G.Node { return must(G.Mul(n.random(1, 3, 2), cut(x, 0, 1))) }
			return must(G.Add(head(), head()))
		}}, false},
		"20 steps of 300": {sliced{300, recurrent(20)}, true},
	} {
		t.Run(name, func(t *testing.T) {
			results := func(w, cost *G.Node) list {
				if !s.train {
					return floats(t, cost.Value())
				}
				return append(floats(t, cost.Value()), gradient(t, w)...)
			}
			n, w, cost := s.graph(t, splitColumns, s.train)
			runOnce(t, n.ExprGraph, fusegraph.WithDevice("cpu"))
			want := results(w, cost)
			eachRoute(t, func(t *testing.T, run route) {
				n, w, cost := s.graph(t, stockColumns, s.train)
				node := run(t, n.ExprGraph)
				wantClose(t, "the cost and the gradient", results(node(w), node(cost)), want, 1e-12)
			})
		})
	}

	eachRoute(t, func(t *testing.T, run route) {
		n := newNet(tensor.Float64)
		x := n.input(list{1, 10, 100}, 512, 3)
		y := must(G.Sub(must(G.Slice(x, G.S(0), G.S(1, 3))), must(G.Slice(x, G.S(0), G.S(0, 2)))))
		wantClose(t, "two parts of one row", floats(t, run(t, n.ExprGraph)(y).Value()), list{9, 90}, 0)
	})
}

func TestEachLayerMayTakeTheCornerOfOneMask(t *testing.T) {
	for _, train := range []bool{false, true} {
		n := newNet(tensor.Float32)
		x, mask := n.input(list{1}, 256, 256), named("mask", n.input(list{2}, 512, 512))
		block := func(start int) *G.Node { return must(G.Slice(mask, G.S(start, start+256), G.S(start, start+256))) }
		cost := must(G.Mean(must(G.Add(n.times(must(G.Add(x, block(0))), 3), block(0)))))
		if train {
			gradsOf(t, cost, x)
		}
		runOnce(t, n.ExprGraph, onCPU)
		wantClose(t, "two layers", floats(t, cost.Value()), list{11}, 0)
	}

	n := newNet(tensor.Float32)
	mask := named("mask", n.input(list{2}, 512, 512))
	for _, start := range []int{0, 256} { // blocks side by side
		must(G.Add(n.input(list{1}, 256, 256), must(G.Slice(mask, G.S(start, start+256), G.S(start, start+256)))))
	}
	wantRefusal(t, n.ExprGraph, `"mask"`, "modulo 256")
}

func TestGradientOfAConcatOfEqualParts(t *testing.T) {
	build := func() (n *net, a, b *G.Node, grads G.Nodes) {
		n = newNet(tensor.Float64)
		a, b = named("a", n.input(list{0}, 256)), named("b", n.input(list{0}, 256))
		factors := n.input(slices.Concat(slices.Repeat(list{1}, 256), slices.Repeat(list{10}, 256)), 512)
		return n, a, b, gradsOf(t, summed(must(G.HadamardProd(must(G.Concat(0, a, b)), factors))), a, b)
	}
	eachRoute(t, func(t *testing.T, run route) {
		n, a, b, grads := build()
		node := run(t, n.ExprGraph)
		wantClose(t, "the first part", gradient(t, node(a)), slices.Repeat(list{1}, 256), 0)
		wantClose(t, "the second part", gradient(t, node(b)), slices.Repeat(list{10}, 256), 0)
		if both := node(grads[1]); both != nil && both.Value() != nil {
			t.Error("the node that stands for both gradients has a value")
		}
	})
	n, _, b, grads := build()
	must(G.Sub(b, grads[1]))
	wantRefusal(t, n.ExprGraph, `"a"`, `"b"`, "Grad method")
}

// collidingNames returns two names that give vectors of 2 the same hash.
var collidingNames = sync.OnceValues(func() (string, string) {
	seen := map[uint32]string{}
	for i := 0; ; i++ {
		name := fmt.Sprintf("%x", i*0x9e3779b97f4a7c1)
		hash := newNet(tensor.Float64).unbound(name, 2).Hashcode()
		if other, ok := seen[hash]; ok {
			return other, name
		}
		seen[hash] = name
	}
})

func TestNodesThatShareAHashStayApart(t *testing.T) {
	eachRoute(t, func(t *testing.T, run route) {
		n := newNet(tensor.Float64)
		first, second := collidingNames()
		a, b := n.unbound(first, 2), n.unbound(second, 2)
		check(t, errors.Join(G.Let(a, n.value(list{2}, 2)), G.Let(b, n.value(list{3}, 2))))
		y := must(G.Sub(must(G.Square(a)), must(G.Cube(b))))
		wantClose(t, "the result", floats(t, run(t, n.ExprGraph)(y).Value()), list{-23, -23}, 0)
	})
}

func TestOtherMergesAreRefused(t *testing.T) {
	var p, q G.Value
	band := func(n *net, width int) *G.Node {
		data := make(list, 64*64)
		data[32*64+width] = 1
		return G.NewConstant(n.value(data, 64, 64))
	}
	softmax := func(x *G.Node) *G.Node { return must(G.SoftMax(x)) }
	for name, c := range map[string]struct {
		build func(n *net, x *G.Node)
		want  []string
	}{
		"two dropouts": {func(_ *net, x *G.Node) {
			must(G.Add(must(G.Dropout(x, 0.1)), must(G.Dropout(x, 0.9))))
		}, []string{`"x"`, "nn.Dropout"}},
		"two dropouts under Grad": {func(_ *net, x *G.Node) {
			sample := func() *G.Node { return must(G.Tanh(must(G.Dropout(x, 0.1)))) }
			gradsOf(t, summed(must(G.Square(must(G.Sub(sample(), sample()))))), x)
		}, []string{`"x"`, "nn.Dropout"}},
		"SoftMax plus LogSoftMax": {func(_ *net, x *G.Node) {
			must(G.Add(softmax(x), must(G.LogSoftMax(x))))
		}, []string{`"x"`, "nn.LogSoftMax"}},
		"SoftMax, then LogSoftMax": {func(_ *net, x *G.Node) {
			G.Read(softmax(x), &p)
			must(G.HadamardProd(must(G.LogSoftMax(x)), x))
		}, []string{`"x"`, "nn.LogSoftMax"}},
		"LogSoftMax, then SoftMax": {func(_ *net, x *G.Node) {
			must(G.Sub(must(G.Sin(must(G.LogSoftMax(x)))), softmax(x)))
		}, []string{`"x"`, "nn.LogSoftMax"}},
		"an entropy": {func(_ *net, x *G.Node) {
			s := softmax(x)
			gradsOf(t, summed(must(G.HadamardProd(s, must(G.Log(s))))), x)
		}, []string{`"x"`, "nn.LogSoftMax"}},
		"probabilities and their logarithm": {func(_ *net, x *G.Node) {
			s := softmax(x)
			G.Read(must(G.Log(s)), &q)
			G.Read(s, &p)
		}, []string{`"x"`, "nn.LogSoftMax"}},
		"a power of a softmax": {func(n *net, x *G.Node) {
			gradsOf(t, summed(must(G.Pow(softmax(x), n.constant(2)))), x)
		}, []string{`"x"`, "Square"}},
		"two sparsemaxes": {func(_ *net, x *G.Node) {
			must(G.Add(must(G.Sparsemax(x, 0)), must(G.Sparsemax(x, 1))))
		}, []string{`"x"`, "axis"}},
		"unnamed inputs": {func(n *net, _ *G.Node) {
			a, b := G.NodeFromAny(n.ExprGraph, n.value(list{1}, 2)), G.NodeFromAny(n.ExprGraph, n.value(list{2}, 2))
			gradsOf(t, summed(must(G.Add(named("a", a), b))), a)
		}, []string{`"a"`, "WithName"}},
		"random nodes": {func(n *net, _ *G.Node) {
			must(G.Add(G.UniformRandomNode(n.ExprGraph, n.dt, 0, 1, 2), G.GaussianRandomNode(n.ExprGraph, n.dt, 0, 1, 2)))
		}, []string{"2 random nodes", "nn.Split"}},
		"masks that print alike": {func(n *net, _ *G.Node) {
			x := n.input(list{1}, 64, 64)
			gradsOf(t, summed(must(G.HadamardProd(must(G.Add(x, band(n, 20))), must(G.Add(x, band(n, 30)))))), x)
		}, []string{"several constants", "named input"}},
		"constants of two shapes": {func(n *net, _ *G.Node) {
			x := n.input(list{1}, 2, 64)
			must(G.Mul(x, G.NewConstant(n.value(list{1}, 64, 64))))
			must(G.Mul(x, G.NewConstant(n.value(list{1}, 64, 32))))
		}, []string{"several constants", "named input"}},
		"a recycled node": {func(n *net, x *G.Node) {
			gradsOf(t, summed(x), x) // only Gorgonia's own constant 1 counts, and this brings it in
			more := must(G.Add(x, n.constant(1)))
			must(G.Sin(more))
			must(G.Cos(must(G.Log(more))))
		}, []string{"recycled", "Log1p"}},
		"a hash collision": {func(n *net, _ *G.Node) {
			a, b := collidingNames()
			must(G.Add(must(G.Tanh(n.unbound(a, 2))), must(G.Tanh(n.unbound(b, 2)))))
		}, []string{"32-bit hash", "rename"}},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNet(tensor.Float64)
			c.build(n, named("x", n.random(1, 3, 3)))
			wantRefusal(t, n.ExprGraph, c.want...)
		})
	}
}

func TestHarmlessRepeatsRun(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float64)
		x := n.input(list{0}, 64, 64)
		mask := G.NewConstant(n.value(list{1}, 64, 64))
		model := func() *G.Node {
			half := G.NewScalar(n.ExprGraph, n.dt, G.WithName("half"), G.WithValue(0.5))
			return must(G.SoftMax(must(G.Add(must(G.Mul(must(G.Dropout(x, 0.5)), half)), mask))))
		}
		y := must(G.Add(must(G.HadamardProd(model(), model())), mask))
		runOnce(t, n.ExprGraph, device, fusegraph.EvalMode())
		wantClose(t, "the result", floats(t, y.Value())[:1], list{1 + 1.0/64/64}, 1e-12)
	})
}

func TestLogLeavesOtherUsersTheirSoftMax(t *testing.T) {
	p, y := list{0.25, 0.75}, list{0.5, 1}
	for name, c := range map[string]struct {
		loss     func(s, y *G.Node) *G.Node
		cost, dx float64 // dx is the gradient of the first element
	}{
		"Log": {func(s, y *G.Node) *G.Node { return must(G.HadamardProd(must(G.Log(s)), y)) },
			0.5*math.Log(0.25) + math.Log(0.75), 0.5 - 1.5*0.25},
		"Log of a product": {func(s, y *G.Node) *G.Node { return must(G.Log(must(G.HadamardProd(s, y)))) },
			math.Log(0.125 * 0.75), 1 - 2*0.25},
		"BinaryXent": {func(s, y *G.Node) *G.Node { return must(G.BinaryXent(s, y)) },
			-0.5*math.Log(0.25) - 1.5*math.Log(0.75), -0.5*0.75 + 1.5*0.25},
	} {
		t.Run(name, func(t *testing.T) {
			eachRoute(t, func(t *testing.T, run route) {
				n := newNet(tensor.Float64)
				x := n.input(list{0, math.Log(3)}, 1, 2)
				s := must(G.SoftMax(x))
				var predicted G.Value
				G.Read(s, &predicted)
				cost := summed(c.loss(s, n.input(y, 1, 2)))
				gradsOf(t, cost, x)
				node := run(t, n.ExprGraph)
				wantClose(t, "the probabilities", floats(t, predicted), p, 1e-12)
				wantClose(t, "the cost", floats(t, node(cost).Value()), list{c.cost}, 1e-12)
				wantClose(t, "the cost's gradient", append(gradient(t, node(x)), 1), list{c.dx, -c.dx, 1}, 1e-12)
			})
		})
	}
}

func TestAConstantKeepsItsPrecision(t *testing.T) {
	eachRoute(t, func(t *testing.T, run route) {
		n := newNet(tensor.Float64)
		narrow := G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking([]float32{1, 2})), G.WithName("narrow"))
		must(G.Mul(narrow, G.NewConstant(float32(0.1))))
		y := must(G.Mul(n.input(list{1, 2}, 2), G.NewConstant(0.1)))
		wantClose(t, "the float64 product", floats(t, run(t, n.ExprGraph)(y).Value()), list{0.1, 0.2}, 0)
	})
}

func TestASteppedSliceKeepsItsLastElement(t *testing.T) {
	n := newNet(tensor.Float64)
	x := n.input(list{1, 2, 4, 8, 16}, 5)
	cost := summed(must(G.Slice(x, G.S(0, 5, 2))))
	gradsOf(t, cost, x)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		runOnce(t, n.ExprGraph, device)
		wantClose(t, "the sum and its gradient", append(floats(t, cost.Value()), gradient(t, x)...), list{21, 1, 0, 1, 0, 1}, 0)
	})
	_, err := fusegraph.Optimize(n.ExprGraph, fusegraph.WithDevice("cpu"))
	wantError(t, err, "0:5:2", "ByIndices")
}

func TestYOLOTakesTheAnchorsThatItsMasksName(t *testing.T) {
	anchors := []float32{10, 20, 30, 40}
	eachRoute(t, func(t *testing.T, run route) {
		n := newNet(tensor.Float32)
		y := must(G.YOLOv3(n.input(list{0}, 1, 6, 2, 2), anchors, []int{1}, 64, 1, 0.5))
		wantClose(t, "the first box's size", floats(t, run(t, n.ExprGraph)(y).Value())[2:4], list{30, 40}, 0)
	})
	n := newNet(tensor.Float32)
	must(G.YOLOv3(n.input(list{0}, 1, 6, 2, 2), anchors, []int{1}, 64, 1, 0.5, n.input(list{0}, 1, 1, 2, 2)))
	wantRefusal(t, n.ExprGraph, "YOLO", "anchors first")
}
