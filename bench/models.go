package main

import (
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

var (
	transformer      = family{name: "transformer", build: buildTransformer, work: transformerWork}
	stockTransformer = family{name: "transformer", build: buildTransformer, work: transformerWork, stock: true}
	convnet          = family{name: "convnet", build: buildConvnet}
	perceptron       = family{name: "perceptron", build: buildPerceptron}
)

const normEpsilon = 1e-5

func (n *net) dense(x node, outputs int) node {
	y := G.Must(G.Mul(x, n.weights(x.Shape()[1], outputs)))
	return G.Must(G.BroadcastAdd(y, n.learn(n.random("bias", 0, 0.1, 1, outputs)), nil, []byte{0}))
}

func (n *net) rmsNorm(x node) node {
	gain := n.learn(n.random("gain", 1, 0.1, 1, x.Shape()[1]))
	if !n.stock {
		return G.Must(nn.RMSNorm(x, gain, normEpsilon))
	}
	root := G.Must(G.Sqrt(G.Must(G.Add(G.Must(G.Mean(G.Must(G.Square(x)), 1)), n.scalar(normEpsilon)))))
	return G.Must(G.BroadcastHadamardProd(G.Must(G.BroadcastHadamardDiv(x, root, nil, []byte{1})), gain, nil, []byte{0}))
}

func (n *net) gelu(x node) node {
	if !n.stock {
		return G.Must(nn.GELU(x))
	}
	inner := G.Must(G.Add(x, G.Must(G.Mul(G.Must(G.Cube(x)), n.scalar(0.044715)))))
	tanh := G.Must(G.Tanh(G.Must(G.Mul(inner, n.scalar(math.Sqrt(2/math.Pi))))))
	return G.Must(G.HadamardProd(G.Must(G.Mul(x, n.scalar(0.5))), G.Must(G.Add(tanh, n.scalar(1)))))
}

// project multiplies x by one joined matrix and cuts the result. Stock Gorgonia
// cannot cut at these widths, so it gets a matrix for each part.
func (n *net) project(x node, widths ...int) G.Nodes {
	var parts G.Nodes
	total := 0
	for _, width := range widths {
		if total += width; n.stock {
			parts = append(parts, G.Must(G.Mul(x, n.weights(x.Shape()[1], width))))
		}
	}
	if n.stock {
		return parts
	}
	return split(G.Must(G.Mul(x, n.weights(x.Shape()[1], total))), widths...)
}

func split(x node, widths ...int) G.Nodes {
	parts, err := nn.Split(x, 1, widths...)
	if err != nil {
		panic(err)
	}
	return parts
}

func (n *net) geglu(x node, width int) node { return n.gate(n.project(x, width, width)) }

func (n *net) gate(parts G.Nodes) node { return G.Must(G.HadamardProd(n.gelu(parts[0]), parts[1])) }

// attend takes [batch, head, position, column]. In stock ops, every head needs its own keys.
func (n *net) attend(q, k, v node, s size) node {
	if !n.stock {
		return G.Must(nn.Attention(q, k, v, nn.AttentionOptions{Window: &nn.Window{Left: s["left"], Right: s["right"]}}))
	}
	length := s["length"]
	if n.named["mask"] == nil {
		n.fill("mask", []int{1, 1, length, length}, func(i int) float32 {
			if first, end := visible(s, i/length); i%length < first || i%length >= end {
				return -1e9
			}
			return 0
		})
	}
	scores := G.Must(G.Mul(G.Must(G.BatchedMatMul(q, k, false, true)), n.scalar(1/math.Sqrt(float64(s["dim"])))))
	scores = G.Must(G.BroadcastAdd(scores, n.named["mask"], nil, []byte{0, 1}))
	return G.Must(G.BatchedMatMul(G.Must(G.SoftMax(scores)), v))
}

func buildTransformer(n *net, s size) node {
	batch, length, dim := s["batch"], s["length"], s["dim"]
	byHead := func(x node) node {
		return G.Must(G.Transpose(G.Must(G.Reshape(x, tensor.Shape{batch, length, x.Shape()[1] / dim, dim})), 0, 2, 1, 3))
	}
	branch := func(x, h node) node { return G.Must(G.Add(x, G.Must(G.Dropout(n.dense(h, s["width"]), dropout)))) }
	x := n.input("x", batch*length, s["width"])
	for range s["layers"] {
		qkv := n.project(n.rmsNorm(x), s["heads"]*dim, s["kv_heads"]*dim, s["kv_heads"]*dim)
		h := G.Must(G.Transpose(n.attend(byHead(qkv[0]), byHead(qkv[1]), byHead(qkv[2]), s), 0, 2, 1, 3))
		x = branch(x, G.Must(G.Reshape(h, tensor.Shape{batch * length, s["heads"] * dim})))
		x = branch(x, n.geglu(n.rmsNorm(x), s["ffn"]))
	}
	return x
}

func transformerWork(s size) (amount, training float64) {
	weights := s["width"] * (2*(s["heads"]+s["kv_heads"])*s["dim"] + 3*s["ffn"])
	matmuls := float64(2 * s["batch"] * s["length"] * weights)
	attending, factor := attentionWork(s)
	return float64(s["layers"]) * (matmuls + attending), (3*matmuls + factor*attending) / (matmuls + attending)
}

func buildConvnet(n *net, s size) node {
	x := n.input("x", s["batch"], 1, s["side"], s["side"])
	for _, channels := range []int{s["channels"], 2 * s["channels"], 4 * s["channels"]} {
		before := x.Shape()[1]
		filter := n.learn(n.random("filter", 0, 1/math.Sqrt(float64(9*before)), channels, before, 3, 3))
		x = G.Must(G.Rectify(G.Must(G.Conv2d(x, filter, tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))))
		x = G.Must(G.Dropout(G.Must(G.MaxPool2D(x, tensor.Shape{2, 2}, []int{0, 0}, []int{2, 2})), dropout))
	}
	x = G.Must(G.Reshape(x, tensor.Shape{s["batch"], x.Shape().TotalSize() / s["batch"]}))
	return n.dense(G.Must(G.Rectify(n.dense(x, s["hidden"]))), 10)
}

func buildPerceptron(n *net, s size) node {
	x := n.dense(n.input("x", s["batch"], s["width"]), s["width"])
	for range s["layers"] - 1 {
		x = n.dense(G.Must(G.Rectify(x)), s["width"])
	}
	return x
}
