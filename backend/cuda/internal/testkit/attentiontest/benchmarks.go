package attentiontest

import (
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// Pairs counts the pairs of a query and a key that it sees, over all heads.
func Pairs(a *plan.Attention) int {
	pairs := 0
	for i := range a.Queries {
		pairs += max(min(i+a.Hi+1, a.Keys)-max(i+a.Lo, 0), 0)
	}
	return pairs * a.Batch * a.Heads
}

// Benchmarks holds the attention of the project's benchmark cases, and neighbours of them.
var Benchmarks = []plantest.Attention{
	{Name: "A1", Batch: 1, Heads: 32, KVHeads: 8, Queries: 16384, Dim: 128, Left: 4095},
	{Name: "A2", Batch: 4, Heads: 32, KVHeads: 8, Queries: 8192, Dim: 128, Left: 1023},
	{Name: "A3", Batch: 4, Heads: 8, KVHeads: 4, Queries: 8192, Dim: 256, Left: 1023},
	{Name: "A4", Batch: 8, Heads: 12, Queries: 8192, Dim: 64, Left: 64, Right: 64},
	{Name: "A5", Batch: 2, Heads: 32, KVHeads: 8, Queries: 8192, Dim: 128, Left: plantest.Open},
	{Name: "B1", Batch: 2, Heads: 16, KVHeads: 4, Queries: 4096, Dim: 128, Left: 1023, Layout: plantest.PackedQKV},
	{Name: "B2", Batch: 8, Heads: 4, Queries: 256, Dim: 64, Left: 63, Layout: plantest.PackedQKV},
	{Name: "A2near", Batch: 4, Heads: 32, KVHeads: 8, Queries: 8000, Dim: 128, Left: 776},
	{Name: "A3near", Batch: 4, Heads: 8, KVHeads: 4, Queries: 8000, Dim: 256, Left: 776},
	{Name: "A4near", Batch: 8, Heads: 12, Queries: 8000, Dim: 64, Left: 70, Right: 70},
	{Name: "A5near", Batch: 2, Heads: 32, KVHeads: 8, Queries: 8000, Dim: 128, Left: plantest.Open},
}
