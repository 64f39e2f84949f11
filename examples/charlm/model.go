package main

import (
	"fmt"
	"math"
	"math/rand/v2"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/nn"
)

const (
	batch, length = 8, 64
	heads, head   = 2, 32
	width, hidden = heads * head, 128
	layers        = 2
	window        = 48
	vocabulary    = len(alphabet)
)

// model is a character-level transformer. Its inputs are refilled in place for each batch.
type model struct {
	g              *G.ExprGraph
	rand           *rand.Rand
	tokens         []int
	targets        []float32 // one-hot
	logProbs, loss *G.Node
	weights        G.Nodes
}

func newModel(r *rand.Rand) (*model, error) {
	m := &model{g: G.NewGraph(), rand: r, tokens: make([]int, batch*length), targets: make([]float32, batch*length*vocabulary)}
	tokens := G.NodeFromAny(m.g, tensor.New(tensor.WithBacking(m.tokens)), G.WithName("tokens"))
	targets := G.NodeFromAny(m.g, tensor.New(tensor.WithShape(batch*length, vocabulary), tensor.WithBacking(m.targets)), G.WithName("targets"))

	x := G.Must(G.Reshape(G.Must(G.ByIndices(m.weight(0, 1, vocabulary, width), tokens, 0)), tensor.Shape{batch, length * width}))
	x = G.Must(G.Reshape(G.Must(G.BroadcastAdd(x, m.weight(0, 0.5, 1, length*width), nil, []byte{0})), tensor.Shape{batch * length, width}))
	for range layers {
		attended, err := m.attention(m.norm(x))
		if err != nil {
			return nil, err
		}
		x = m.residual(x, attended)
		h := m.norm(x)
		x = m.residual(x, G.Must(G.HadamardProd(G.Must(nn.GELU(m.dense(h, hidden))), m.dense(h, hidden))))
	}
	m.logProbs = G.Must(nn.LogSoftMax(m.dense(m.norm(x), vocabulary), 1))
	m.loss = G.Must(G.Neg(G.Must(G.Mean(G.Must(G.Sum(G.Must(G.HadamardProd(m.logProbs, targets)), 1))))))
	_, err := G.Grad(m.loss, m.weights...)
	return m, err
}

func (m *model) weight(mean, deviation float64, rows, cols int) *G.Node {
	data := make([]float32, rows*cols)
	for i := range data {
		data[i] = float32(mean + deviation*m.rand.NormFloat64())
	}
	w := G.NodeFromAny(m.g, tensor.New(tensor.WithShape(rows, cols), tensor.WithBacking(data)), G.WithName(fmt.Sprint("w", len(m.weights))))
	m.weights = append(m.weights, w)
	return w
}

func (m *model) dense(x *G.Node, outputs int) *G.Node {
	return G.Must(G.Mul(x, m.weight(0, 1/math.Sqrt(float64(x.Shape()[1])), x.Shape()[1], outputs)))
}

func (m *model) norm(x *G.Node) *G.Node { return G.Must(nn.RMSNorm(x, m.weight(1, 0, 1, width), 1e-6)) }

func (m *model) residual(x, branch *G.Node) *G.Node {
	biased := G.Must(G.BroadcastAdd(m.dense(branch, width), m.weight(0, 0, 1, width), nil, []byte{0}))
	return G.Must(G.Add(x, G.Must(G.Dropout(biased, 0.05))))
}

func (m *model) attention(x *G.Node) (*G.Node, error) {
	qkv, err := nn.Split(m.dense(x, 3*width), 1, width, width, width)
	if err != nil {
		return nil, err
	}
	for i, part := range qkv {
		qkv[i] = G.Must(G.Transpose(G.Must(G.Reshape(part, tensor.Shape{batch, length, heads, head})), 0, 2, 1, 3))
	}
	out, err := nn.Attention(qkv[0], qkv[1], qkv[2], nn.AttentionOptions{Window: &nn.Window{Left: window - 1}})
	if err != nil {
		return nil, err
	}
	return G.Reshape(G.Must(G.Transpose(out, 0, 2, 1, 3)), tensor.Shape{batch * length, width})
}

// draw fills the inputs with random passages of text, and the characters that follow.
func (m *model) draw(text string) {
	clear(m.targets)
	for b := range batch {
		passage := text[m.rand.IntN(len(text)-length):]
		for i := range length {
			m.tokens[b*length+i] = token(passage[i])
			m.targets[(b*length+i)*vocabulary+token(passage[i+1])] = 1
		}
	}
}
