package main

import (
	"math"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/nn"
)

// These put random codes, and the gated matmul's result, well inside E4M3's range. peer_torch.py has the same.
const codeDeviation, gatedScale = 64, 16

var gatedFP8 = family{
	name: "gated_fp8", build: buildGatedFP8, work: gated.work, plain: &gated,
	check: func(t *trial, s size) (float64, error) {
		x, w, depth := t.values("x"), t.values("w"), s["k"]
		return gatedError(t, s, gatedScale, func(row int, sums []float64) {
			for j := range sums {
				sums[j] = dot(x[row*depth:(row+1)*depth], w[j*depth:])
			}
		})
	},
	bytes: func(s size) int { return gated.elements(s, false) },
}

var attentionFP8 = family{
	name: "attention_fp8", check: checkAttention, work: attentionWork, plain: &attention,
	build: func(n *net, s size) node {
		operand := func(name, heads string) node { return n.codes(name, 1, s["batch"], s[heads], s["length"], s["dim"]) }
		return n.attend(operand("q", "heads"), operand("k", "kv_heads"), operand("v", "kv_heads"), s)
	},
	bytes: func(s size) int { return s["batch"] * (3*s["heads"] + 2*s["kv_heads"]) * s["length"] * s["dim"] },
}

// codes adds random E4M3 codes and their descale as inputs, and returns the values that they stand for.
func (n *net) codes(name string, deviation float64, shape ...int) node {
	seed, descale := n.nextSeed(), float32(deviation/codeDeviation)
	data := n.fill(name, shape, func(i int) float32 { return randomCode(seed + uint64(i)) })
	n.decoded[name] = make([]float32, data.Shape().TotalSize())
	for i, code := range data.Value().Data().([]float32) {
		n.decoded[name][i] = code * descale
	}
	return G.Must(nn.Dequantize(&nn.Quantized{Data: data, ScaleInv: n.factor(descale)}))
}

// factor is a scale that is read at run time.
func (n *net) factor(x float32) node {
	return n.fill("scale", []int{1}, func(int) float32 { return x })
}

func randomCode(seed uint64) float32 { return roundE4M3(float32(codeDeviation * bell(seed))) }

func roundE4M3(x float32) float32 { return mem.FromE4M3(mem.ToE4M3(x)) }

// buildGatedFP8 has a row of weights for each output, as the peer does.
func buildGatedFP8(n *net, s size) node {
	x, w := n.codes("x", 1, s["m"], s["k"]), n.codes("w", 1/math.Sqrt(float64(s["k"])), 2*s["n"], s["k"])
	y := n.gate(split(G.Must(G.Mul(x, G.Must(G.Transpose(w)))), s["n"], s["n"]))
	return mustQuantize(y, nn.QuantizeOptions{Scaling: nn.FixedScaling{Scale: n.factor(gatedScale)}})[0].Data
}

// mustQuantize returns the forms that the options ask for.
func mustQuantize(x node, o nn.QuantizeOptions) []*nn.Quantized {
	rowwise, colwise, err := nn.Quantize(x, -1, o)
	if err != nil {
		panic(err)
	}
	return [...][]*nn.Quantized{nn.Rowwise: {rowwise}, nn.Colwise: {colwise}, nn.Both: {rowwise, colwise}}[o.Direction]
}
