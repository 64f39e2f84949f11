package main

import (
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nlpodyssey/safetensors"

	"github.com/fusegraph/fusegraph/examples/models/internal/checkpoint"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// shapes names a checkpoint's tensors.
type shapes map[string][]uint64

func (s shapes) weight(name string, shape ...uint64) { s[name+".weight"] = shape }

func (s shapes) affine(name string, shape ...uint64) {
	s.weight(name, shape...)
	s[name+".bias"] = shape[:1]
}

// writeModel returns a folder with a config and weights. It asks next for each element, tensor by tensor in the order of their names.
func writeModel[T float32 | uint16](t *testing.T, config []byte, s shapes, dtype safetensors.DType, next func(name string) T) string {
	t.Helper()
	tensors := map[string]safetensors.TensorView{}
	for _, name := range slices.Sorted(maps.Keys(s)) {
		size := uint64(1)
		for _, extent := range s[name] {
			size *= extent
		}
		data := make([]T, size)
		for i := range data {
			data[i] = next(name)
		}
		view, err := safetensors.NewTensorView(dtype, s[name], mem.Bytes(data))
		check(t, err)
		tensors[name] = view
	}
	file, err := safetensors.Serialize(tensors, nil)
	check(t, err)
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "model.safetensors"), file, 0o600))
	check(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	return dir
}

// seeded returns a checkpoint whose matrices keep their input's size, and whose gains are near 1.
func seeded(t *testing.T, config string, s shapes) *checkpoint.Checkpoint {
	t.Helper()
	r := rand.New(rand.NewPCG(1, 2))
	dir := writeModel(t, fmt.Appendf(nil, `{"vocab_size": %d, %s}`, vocabulary, config), s, safetensors.F32, func(name string) float32 {
		mean, spread := 0.0, 0.1
		if shape := s[name]; len(shape) == 2 {
			spread = 1 / math.Sqrt(float64(shape[1]))
		} else if strings.HasSuffix(name, ".weight") {
			mean = 1
		}
		return float32(mean + spread*r.NormFloat64())
	})
	from, err := checkpoint.Open(dir, io.Discard)
	check(t, err)
	return from
}

// smallGemma returns a folder with the Gemma of testdata/make_references.py, which draws the same weights.
func smallGemma(t *testing.T) string {
	t.Helper()
	const width, hidden, queries, keys = 32, 48, 4 * 16, 2 * 16
	s := shapes{}
	s.weight("model.embed_tokens", 40, width)
	s.weight("model.norm", width)
	for layer := range 3 {
		for name, shape := range (shapes{
			"self_attn.q_proj": {queries, width}, "self_attn.k_proj": {keys, width}, "self_attn.v_proj": {keys, width}, "self_attn.o_proj": {width, queries},
			"mlp.gate_proj": {hidden, width}, "mlp.up_proj": {hidden, width}, "mlp.down_proj": {width, hidden},
			"input_layernorm": {width}, "post_attention_layernorm": {width}, "pre_feedforward_layernorm": {width}, "post_feedforward_layernorm": {width},
		}) {
			s.weight(fmt.Sprintf("model.layers.%d.%s", layer, name), shape...)
		}
	}
	config, err := os.ReadFile("testdata/gemma/config.json")
	check(t, err)
	draw := draws()
	return writeModel(t, config, s, safetensors.BF16, func(string) uint16 { return mem.ToBF16(draw()) })
}

// draws gives the numbers of its namesake in testdata/make_references.py.
func draws() func() float32 {
	state := uint64(0)
	return func() float32 {
		state = state*6364136223846793005 + 1442695040888963407
		return float32(state>>56)/256 - 0.5
	}
}
