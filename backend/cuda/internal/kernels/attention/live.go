package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// SkipsTiles reports whether finding the tiles that a's bias hides is worth a
// launch: rows must have several tiles, and the whole some tens of microseconds of work.
func SkipsTiles(a *plan.Attention) bool {
	const fewestKeys, fewestPairs = 512, 1 << 23
	keys := min(a.Keys, a.Hi-a.Lo+1)
	return a.Bias.Buffer != nil && keys >= fewestKeys && float64(a.Batch*a.Heads)*float64(a.Queries*keys) >= fewestPairs
}

const (
	// WordBits is the number of tiles in a word of a table.
	WordBits = 32
	// WordBytes is the size of such a word, a TileBits.
	WordBytes = 8
	// BlocksAWord blocks of MarkThreads threads decide a word.
	BlocksAWord, MarkThreads = 4, 32 * arch.WarpSize
)

// markLiveTiles adds the launch that writes the table of common/attention_live.cuh, for tiles of rows queries
// by keys keys, if a skips any. Kernels find the table at the start of scratch memory, so nothing else is reserved.
func markLiveTiles(s *codegen.Sequence, a *plan.Attention, rows, keys int) {
	if !SkipsTiles(a) {
		return
	}
	bias, words := OperandsOf(a).Bias, codegen.CeilDiv(a.Keys, WordBits*keys)
	for axis, n := range []int{a.Batch, a.Heads, codegen.CeilDiv(a.Queries, rows)} {
		if bias.stride(axis) != 0 {
			words *= n
		}
	}
	k := codegen.Kernel{
		Name: "attention_live_tiles", Header: "common/attention_live.cuh", Definitions: ProblemSource(a),
		Blocks: BlocksAWord * words, Threads: MarkThreads,
	}
	k.Statements = codegen.Call(fmt.Sprintf("LiveTiles<Problem, %d, %d>::mark", rows, keys), Bind(&k, bias.In("bias"), Param("u32*", "live", s.Reserve(WordBytes*words))))
	s.Add(k)
}
