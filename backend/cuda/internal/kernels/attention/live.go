package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// SkipsTiles reports whether finding the tiles that a's bias hides is worth a
// launch: rows must have several tiles, and the whole some tens of microseconds of work.
func SkipsTiles(a *plan.Attention) bool {
	const fewestKeys, fewestPairs = 512, 1 << 23
	keys := min(a.Keys, a.Hi-a.Lo+1)
	return a.Bias.Buffer != nil && keys >= fewestKeys && float64(a.Batch*a.Heads)*float64(a.Queries*keys) >= fewestPairs
}

// WordBits is the number of tiles in a word of a table. A warp decides each.
const WordBits = 32

// liveTiles is the size of the tiles in the table of common/attention_live.cuh.
type liveTiles struct{ rows, keys int }

func (t liveTiles) words(a *plan.Attention) int {
	bias, words := OperandsOf(a).Bias, codegen.CeilDiv(a.Keys, WordBits*t.keys)
	for axis, n := range []int{a.Batch, a.Heads, codegen.CeilDiv(a.Queries, t.rows)} {
		if bias.stride(axis) != 0 {
			words *= n
		}
	}
	return words
}

// before makes a recipe of the launch. If that skips tiles, another first writes the table at the start of scratch memory.
func (t liveTiles) before(a *plan.Attention, launch kernel.Launch) kernel.Recipe {
	if !SkipsTiles(a) {
		return kernel.Recipe{Launches: []kernel.Launch{launch}}
	}
	k := codegen.Kernel{
		Name: "attention_live_tiles", Header: "common/attention_live.cuh", Definitions: ProblemSource(a),
		Blocks: t.words(a), Threads: WordBits * arch.WarpSize,
	}
	k.Statements = codegen.Call(fmt.Sprintf("LiveTiles<Problem, %d, %d>::mark", t.rows, t.keys),
		Bind(&k, OperandsOf(a).Bias.In("bias"), Param("u32*", "live", kernel.Pointer{})))
	return kernel.Recipe{Launches: []kernel.Launch{Serial(k), launch}, Scratch: 4 * t.words(a)}
}
