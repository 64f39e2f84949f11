package backward

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const keyTile = 128

// grid cuts the scores into tiles of keyTile keys by queryTile queries. The first
// tile starts shift queries early.
type grid struct{ queryTile, shift int }

func (p problem) keyTiles() int { return codegen.CeilDiv(p.Keys, keyTile) }

func (g grid) queryTiles(p problem) int { return codegen.CeilDiv(p.Queries+g.shift, g.queryTile) }

// scratch hands out a step's scratch memory.
type scratch struct{ bytes int }

func (s *scratch) take(bytes int) kernel.Pointer {
	at := kernel.Pointer{Bytes: s.bytes}
	s.bytes += codegen.RoundUp(bytes, plan.Align)
	return at
}

// mapped reports whether the tiles to visit are only known at run time.
func (p problem) mapped() bool { return p.Sequences != nil || attention.SkipsTiles(&p.Attention) }

// mapParams declares the members of common/attention_grad_map.cuh's TileMap, and mapInit builds it.
const (
	mapParams = "u32* map_bits, Span* map_hulls, Span* map_seeing"
	mapInit   = "{map_bits, map_hulls, map_seeing}"
)

const mapSource = `#include "common/attention_grad_map.cuh"
%s

extern "C" __global__ void __launch_bounds__(kMapThreads) attention_grad_map(` + mapParams + `, %s) {
  fill_map<Grad>(` + mapInit + `, %s);
}
`

// tileMap returns the arguments for mapParams, and the launch that fills the map if p needs one.
func (g grid) tileMap(p problem, memory *scratch) ([]kernel.Arg, []kernel.Launch) {
	if !p.mapped() {
		return []kernel.Arg{kernel.Pointer{}, kernel.Pointer{}, kernel.Pointer{}}, nil
	}
	const threads, spanBytes, mostSharing = 1024, 8, 16
	rows, words, sharing, spans := p.keyTiles(), codegen.CeilDiv(g.queryTiles(p), 32), 1, 0
	if p.Sequences != nil || p.Bias.Stride[0] != 0 {
		rows *= p.Batch
	}
	if p.Sequences != nil {
		spans = rows
	}
	if attention.SkipsTiles(&p.Attention) {
		if sharing = min(words, mostSharing); p.Bias.Stride[1] != 0 {
			rows *= p.Heads
		}
	}
	args := []kernel.Arg{memory.take(4 * rows * words), memory.take(spanBytes * spans), memory.take(spanBytes * spans * keyTile)}
	return args, []kernel.Launch{{
		Name:   "attention_grad_map",
		Source: fmt.Sprintf(mapSource, p.source(g), attention.OptionalParams(&p.Attention), attention.OptionalInit(&p.Attention)),
		Grid:   [3]int{rows, sharing},
		Block:  [3]int{threads},
		Args:   p.args(args),
	}}
}
