package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/examples/models/internal/model"
)

// These tests need no download. They give the pretrained architectures seeded weights, and
// compare the best device with float32 on the CPU, which the pretrained tests tie to transformers.

const vocabulary = 200

var onCPU = fusegraph.WithDevice("cpu")

func someTokens(n int) []int {
	r, tokens := rand.New(rand.NewPCG(3, uint64(n))), make([]int, n)
	for i := range tokens {
		tokens[i] = r.IntN(vocabulary)
	}
	return tokens
}

// agree compares rows from the best device, in float32 and in FP16, with the CPU's.
func agree(t *testing.T, halfTolerance float64, rows func(...fusegraph.Option) ([][]float32, error)) {
	t.Helper()
	want, err := rows(onCPU)
	check(t, err)
	for precision, tolerance := range map[fusegraph.Precision]float64{fusegraph.Native: 1e-4, fusegraph.FP16: halfTolerance} {
		got, err := rows(device(), fusegraph.WithPrecision(precision))
		check(t, err)
		wantRows(t, got, want, tolerance)
	}
}

func TestSeededMiniLM(t *testing.T) {
	const width, hidden = 384, 1536
	s := shapes{}
	s.weight("embeddings.word_embeddings", vocabulary, width)
	s.weight("embeddings.token_type_embeddings", 2, width)
	s.weight("embeddings.position_embeddings", 64, width)
	s.affine("embeddings.LayerNorm", width)
	for _, layer := range []string{"encoder.layer.0.", "encoder.layer.1."} {
		for _, name := range []string{"self.query", "self.key", "self.value", "output.dense"} {
			s.affine(layer+"attention."+name, width, width)
		}
		s.affine(layer+"attention.output.LayerNorm", width)
		s.affine(layer+"intermediate.dense", hidden, width)
		s.affine(layer+"output.dense", width, hidden)
		s.affine(layer+"output.LayerNorm", width)
	}
	from := seeded(t, `"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 2, "num_attention_heads": 12,
		"max_position_embeddings": 64, "hidden_dropout_prob": 0.1`, s)
	wantFused(t, from, "attention", "residual_dropout_bias")
	agree(t, 1e-3, func(opts ...fusegraph.Option) ([][]float32, error) {
		return model.Embed(from, [][]int{someTokens(5), someTokens(37), someTokens(12)}, opts...)
	})
}

func TestSeededModernBERT(t *testing.T) {
	const width, hidden = 768, 1152
	s := shapes{"decoder.bias": {vocabulary}}
	s.weight("model.embeddings.tok_embeddings", vocabulary, width)
	s.weight("head.dense", width, width)
	for _, norm := range []string{"model.embeddings.norm", "model.final_norm", "head.norm"} {
		s.weight(norm, width)
	}
	for _, layer := range []string{"model.layers.0.", "model.layers.1."} { // a global layer and a windowed one
		s.weight(layer+"attn_norm", width)
		s.weight(layer+"attn.Wqkv", 3*width, width)
		s.weight(layer+"attn.Wo", width, width)
		s.weight(layer+"mlp_norm", width)
		s.weight(layer+"mlp.Wi", 2*hidden, width)
		s.weight(layer+"mlp.Wo", width, hidden)
	}
	from := seeded(t, `"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 2, "num_attention_heads": 12,
		"max_position_embeddings": 256`, s)
	wantFused(t, from, "attention", "dual_gemm_glu")
	agree(t, 2e-2, func(opts ...fusegraph.Option) ([][]float32, error) {
		return model.Predict(from, someTokens(211), []int{2, 100, 210}, opts...)
	})
}

func TestSeededT5(t *testing.T) {
	const width, hidden, heads, inner, limit = 512, 1024, 6, 6 * 64, 24
	s := shapes{}
	s.weight("shared", vocabulary, width)
	s.weight("lm_head", vocabulary, width)
	for stack, attentions := range map[string][]string{"encoder": {"SelfAttention"}, "decoder": {"SelfAttention", "EncDecAttention"}} {
		s.weight(stack+".final_layer_norm", width)
		s.weight(stack+".block.0.layer.0.SelfAttention.relative_attention_bias", 32, heads)
		for block := range 2 {
			for i, kind := range append(attentions, "DenseReluDense") {
				layer := fmt.Sprintf("%s.block.%d.layer.%d.", stack, block, i)
				s.weight(layer+"layer_norm", width)
				matrices := shapes{"q": {inner, width}, "k": {inner, width}, "v": {inner, width}, "o": {width, inner}}
				if i == len(attentions) {
					matrices = shapes{"wi_0": {hidden, width}, "wi_1": {hidden, width}, "wo": {width, hidden}}
				}
				for name, shape := range matrices {
					s.weight(layer+kind+"."+name, shape...)
				}
			}
		}
	}
	from := seeded(t, `"d_model": 512, "d_ff": 1024, "d_kv": 64, "num_heads": 6, "num_layers": 2, "num_decoder_layers": 2,
		"feed_forward_proj": "gated-gelu", "tie_word_embeddings": false, "eos_token_id": -1`, s)
	wantFused(t, from, "attention", "dual_gemm_glu")
	want, err := model.Answer(from, someTokens(29), limit, onCPU)
	check(t, err)
	if distinct := slices.Compact(slices.Sorted(slices.Values(want))); len(distinct) < limit/2 {
		t.Fatalf("the tokens %v vary too little to show a fault", want)
	}
	if got, err := model.Answer(from, someTokens(29), limit, device()); err != nil || !slices.Equal(got, want) {
		t.Errorf("got the tokens %v and the error %v, want %v", got, err, want)
	}
}
