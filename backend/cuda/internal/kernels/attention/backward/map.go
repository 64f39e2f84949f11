package backward

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
)

const keyTile = 128

// grid cuts the scores into tiles of keyTile keys by queryTile queries. The first
// tile starts shift queries early.
type grid struct{ queryTile, shift int }

func (p problem) keyTiles() int { return codegen.CeilDiv(p.Keys, keyTile) }

func (g grid) queryTiles(p problem) int { return codegen.CeilDiv(p.Queries+g.shift, g.queryTile) }

// mapped reports whether the tiles to visit are only known at run time.
func (p problem) mapped() bool { return p.Sequences != nil || attention.SkipsTiles(&p.Attention) }

// tileMap returns the parameters that are the members of common/attention_grad_map.cuh's
// TileMap, and adds the launch that fills the map if p needs one.
func (g grid) tileMap(s *codegen.Sequence, p problem) []codegen.Param {
	members := func(bits, hulls, seeing kernel.Pointer) []codegen.Param {
		return []codegen.Param{attention.Param("TileBits*", "map_bits", bits), attention.Param("Span*", "map_hulls", hulls), attention.Param("Span*", "map_seeing", seeing)}
	}
	if !p.mapped() {
		return members(kernel.Pointer{}, kernel.Pointer{}, kernel.Pointer{})
	}
	const spanBytes, mostSharing = 8, 16
	rows, words, sharing, spans := p.keyTiles(), codegen.CeilDiv(g.queryTiles(p), attention.WordBits), 1, 0
	if p.Sequences != nil || p.Bias.Stride[0] != 0 {
		rows *= p.Batch
	}
	if p.Sequences != nil {
		spans = rows
	}
	if attention.SkipsTiles(&p.Attention) {
		if sharing = min(attention.BlocksAWord*words, mostSharing); p.Bias.Stride[1] != 0 {
			rows *= p.Heads
		}
	}
	params := members(s.Reserve(attention.WordBytes*rows*words), s.Reserve(spanBytes*spans), s.Reserve(spanBytes*spans*keyTile))
	k := codegen.Kernel{
		Name: "attention_grad_map", Header: "common/attention_grad_map.cuh", Definitions: p.source(g),
		Blocks: rows, BlocksY: sharing, Threads: attention.MarkThreads,
	}
	k.Statements = codegen.Call("fill_map<Grad>", codegen.Braces(attention.Bind(&k, params...)), attention.BindOptional(&k, &p.Attention))
	s.Add(k)
	return params
}
