package tests

import (
	"fmt"
	"math"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

// dims are the sizes of a small transformer.
type dims struct {
	batch, length, heads, kvHeads, head, ffn, window, layers int
	dropout                                                  float64
}

// transformer has all three fusions in each layer.
type transformer struct {
	*net
	x, y, loss *G.Node
	weights    G.Nodes
	shapesOnly bool // its random inputs have no values, so that it can be huge
}

func (m *transformer) random(deviation float64, shape ...int) *G.Node {
	if m.shapesOnly {
		return m.unbound(fmt.Sprint("in", len(m.AllNodes())), shape...)
	}
	return m.net.random(deviation, shape...)
}

func (m *transformer) weight(deviation float64, shape ...int) *G.Node {
	m.weights = append(m.weights, m.random(deviation, shape...))
	return m.weights[len(m.weights)-1]
}

func (m *transformer) dense(x *G.Node, width int) *G.Node {
	return must(G.Mul(x, m.weight(1/math.Sqrt(float64(x.Shape()[1])), x.Shape()[1], width)))
}

func (m *transformer) norm(x *G.Node) *G.Node {
	m.weights = append(m.weights, m.input([]float64{1, 0.75, 1.25}, x.Shape()[1]))
	return must(nn.RMSNorm(x, m.weights[len(m.weights)-1], 1e-6))
}

func (m *transformer) residual(r, x *G.Node, p float64) *G.Node {
	width := r.Shape()[1]
	x = must(G.BroadcastAdd(m.dense(x, width), m.weight(0.1, 1, width), nil, []byte{0}))
	return must(G.Add(r, must(nn.Dropout(x, p))))
}

func (m *transformer) layer(x *G.Node, d dims) *G.Node {
	qkv, err := nn.Split(m.dense(m.norm(x), (d.heads+2*d.kvHeads)*d.head), 1, d.heads*d.head, d.kvHeads*d.head, d.kvHeads*d.head)
	if err != nil {
		panic(err)
	}
	for i, part := range qkv {
		qkv[i] = must(G.Transpose(must(G.Reshape(part, tensor.Shape{d.batch, d.length, part.Shape()[1] / d.head, d.head})), 0, 2, 1, 3))
	}
	heads := must(nn.Attention(qkv[0], qkv[1], qkv[2], nn.AttentionOptions{Window: &nn.Window{Left: d.window}}))
	x = m.residual(x, must(G.Reshape(must(G.Transpose(heads, 0, 2, 1, 3)), x.Shape().Clone())), d.dropout)
	h := m.norm(x)
	return m.residual(x, must(G.HadamardProd(must(nn.GELU(m.dense(h, d.ffn))), m.dense(h, d.ffn))), d.dropout)
}

// newTransformer builds the forward graph; with train, also a loss and its gradients.
func newTransformer(dt tensor.Dtype, d dims, train bool) *transformer {
	return (&transformer{net: newNet(dt)}).build(d, train)
}

func (m *transformer) build(d dims, train bool) *transformer {
	m.x = m.random(1, d.batch*d.length, d.heads*d.head)
	m.y = m.x
	for range d.layers {
		m.y = m.layer(m.y, d)
	}
	if train {
		m.loss = must(G.Mean(must(G.Square(must(G.Sub(m.y, m.random(1, m.y.Shape()...)))))))
		if _, err := G.Grad(m.loss, m.weights...); err != nil {
			panic(err)
		}
	}
	return m
}
