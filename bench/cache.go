package main

import (
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/base/parallel"
	"github.com/fusegraph/fusegraph/nn"
)

// cached is decoding through an nn.KVCache, whose last position each run writes.
var (
	cached = family{
		name: "cached", check: checkDecoding, work: decoding.work, elements: decoding.elements,
		build: func(n *net, s size) node { return buildCached(n, s, false) },
	}
	cachedFP8 = family{
		name: "cached_fp8", check: checkDecoding, work: decoding.work, plain: &cached,
		build: func(n *net, s size) node { return buildCached(n, s, true) },
		bytes: func(s size) int {
			return 2 * s["batch"] * (2*s["heads"]*s["dim"] + s["kv_heads"]*s["length"]*(s["dim"]+1))
		},
	}
)

// buildCached fills the cache with values that either kind holds exactly.
func buildCached(n *net, s size, inFP8 bool) node {
	batch, heads, length, dim := s["batch"], s["kv_heads"], s["length"], s["dim"]
	cache, err := nn.NewKVCache(nn.KVCacheOptions{Dtype: n.dtype, Batch: batch, KVHeads: heads, HeadSize: dim, Length: length, FP8: inFP8})
	if err != nil {
		panic(err)
	}
	q := n.input("q", batch, s["heads"], 1, dim)
	newest := func(name string) node {
		seed, all := n.nextSeed(), make([]float32, batch*heads*length*dim)
		parallel.For(batch*heads, func(head int) {
			for i := head * length * dim; i < (head+1)*length*dim; i++ {
				all[i] = randomCode(seed+uint64(i)) / codeDeviation
			}
		})
		n.decoded[name] = all
		return n.fill(name, []int{batch, heads, 1, dim}, func(i int) float32 { return all[((i/dim+1)*length-1)*dim+i%dim] })
	}
	start := G.NodeFromAny(n.graph, tensor.New(tensor.WithShape(batch), tensor.WithBacking(slices.Repeat([]int{length - 1}, batch))), G.WithName("start"))
	y := G.Must(cache.Attention(q, newest("k"), newest("v"), start, nn.AttentionOptions{}))

	tables, scale := cache.Nodes(n.graph), float32(1)
	n.inputs = slices.Concat(n.inputs, tables, G.Nodes{start})
	for _, descales := range tables[2:] {
		scale = codeDeviation
		data := descales.Value().Data().([]float32)
		copy(data, slices.Repeat([]float32{1 / scale}, len(data)))
	}
	for t, name := range []string{"k", "v"} {
		table := tables[t].Value().Data().([]float32) // [batch, length, heads, dim]
		parallel.For(batch*heads, func(head int) {
			for i, x := range n.decoded[name][head*length*dim:][:(length-1)*dim] {
				table[((head/heads*length+i/dim)*heads+head%heads)*dim+i%dim] = x * scale
			}
		})
	}
	return y
}
