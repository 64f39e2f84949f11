package main

import (
	"math"
	"math/rand/v2"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

const (
	batch, length = 4, 256
	heads, head   = 4, 64
	width, hidden = heads * head, 4 * heads * head
	window        = 64
)

// layer builds one transformer layer from stock Gorgonia ops alone.
type layer struct {
	g    *G.ExprGraph
	dt   tensor.Dtype
	rand *rand.Rand
}

// newLayer returns a graph and its output. The values are the same for either dtype.
func newLayer(dt tensor.Dtype) (*G.ExprGraph, *G.Node) {
	l := layer{G.NewGraph(), dt, rand.New(rand.NewPCG(1, 1))}
	x := l.random("x", 1, batch*length, width)
	x = l.residual("attention", x, l.attention(l.norm(x)))
	h := l.norm(x)
	return l.g, l.residual("down", x, G.Must(G.HadamardProd(l.gelu(l.dense("gate", h, hidden)), l.dense("up", h, hidden))))
}

func (l layer) input(name string, at func(i int) float32, shape ...int) *G.Node {
	t := tensor.New(tensor.Of(l.dt), tensor.WithShape(shape...))
	for i := range t.Size() {
		if l.dt == tensor.Float32 {
			t.SetF32(i, at(i))
		} else {
			t.SetF64(i, float64(at(i)))
		}
	}
	return G.NewTensor(l.g, l.dt, len(shape), G.WithName(name), G.WithShape(shape...), G.WithValue(t))
}

func (l layer) random(name string, deviation float64, shape ...int) *G.Node {
	return l.input(name, func(int) float32 { return float32(deviation * l.rand.NormFloat64()) }, shape...)
}

func (l layer) constant(x float64) *G.Node {
	if l.dt == tensor.Float32 {
		return G.NewConstant(float32(x))
	}
	return G.NewConstant(x)
}

func (l layer) dense(name string, x *G.Node, outputs int) *G.Node {
	inputs := x.Shape()[1]
	return G.Must(G.Mul(x, l.random(name, 1/math.Sqrt(float64(inputs)), inputs, outputs)))
}

func (l layer) norm(x *G.Node) *G.Node {
	rms := G.Must(G.Sqrt(G.Must(G.Add(G.Must(G.Mean(G.Must(G.Square(x)), 1)), l.constant(1e-6)))))
	return G.Must(G.BroadcastHadamardDiv(x, rms, nil, []byte{1}))
}

// residual is add / dropout / add.
func (l layer) residual(name string, x, branch *G.Node) *G.Node {
	biased := G.Must(G.BroadcastAdd(l.dense(name, branch, width), l.random(name+" bias", 0.1, 1, width), nil, []byte{0}))
	return G.Must(G.Add(x, G.Must(G.Dropout(biased, 0.1))))
}

func (l layer) gelu(x *G.Node) *G.Node {
	inner := G.Must(G.Add(x, G.Must(G.Mul(G.Must(G.Cube(x)), l.constant(0.044715)))))
	tanh := G.Must(G.Tanh(G.Must(G.Mul(inner, l.constant(math.Sqrt(2/math.Pi))))))
	return G.Must(G.HadamardProd(G.Must(G.Mul(x, l.constant(0.5))), G.Must(G.Add(tanh, l.constant(1)))))
}

// attention is matmul / scale / mask / softmax / matmul, with a sliding window as a dense mask.
func (l layer) attention(x *G.Node) *G.Node {
	project := func(name string) *G.Node {
		return G.Must(G.Transpose(G.Must(G.Reshape(l.dense(name, x, width), tensor.Shape{batch, length, heads, head})), 0, 2, 1, 3))
	}
	mask := l.input("mask", func(i int) float32 {
		if back := i/length - i%length; back < 0 || back >= window {
			return -1e9
		}
		return 0
	}, 1, 1, length, length)
	scores := G.Must(G.Mul(G.Must(G.BatchedMatMul(project("q"), project("k"), false, true)), l.constant(1/math.Sqrt(head))))
	weights := G.Must(G.SoftMax(G.Must(G.BroadcastAdd(scores, mask, nil, []byte{0, 1}))))
	out := G.Must(G.Transpose(G.Must(G.BatchedMatMul(weights, project("v"))), 0, 2, 1, 3))
	return G.Must(G.Reshape(out, tensor.Shape{batch * length, width}))
}
