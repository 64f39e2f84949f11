package attention

import (
	"fmt"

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

// LiveTiles is the size of the tiles in the table of common/attention_live.cuh.
type LiveTiles struct{ Rows, Keys int }

func (t LiveTiles) words(a *plan.Attention) int {
	bias, words := OperandsOf(a).Bias, codegen.CeilDiv(a.Keys, 32*t.Keys)
	for axis, n := range []int{a.Batch, a.Heads, codegen.CeilDiv(a.Queries, t.Rows)} {
		if bias.stride(axis) != 0 {
			words *= n
		}
	}
	return words
}

// Bytes is the size of the table.
func (t LiveTiles) Bytes(a *plan.Attention) int { return 4 * t.words(a) }

const liveSource = `#include "common/attention_live.cuh"
%s
extern "C" __global__ void __launch_bounds__(1024) attention_live_tiles(const Problem::Real* bias, u32* live) {
  LiveTiles<Problem, %d, %d>::mark(bias, live);
}
`

// Launch writes the table at the start of the step's scratch memory.
func (t LiveTiles) Launch(a *plan.Attention) kernel.Launch {
	return kernel.Launch{
		Name:   "attention_live_tiles",
		Source: fmt.Sprintf(liveSource, ProblemSource(a), t.Rows, t.Keys),
		Grid:   [3]int{t.words(a)},
		Block:  [3]int{1024},
		Args:   []kernel.Arg{OperandsOf(a).Bias.Pointer(), kernel.Pointer{}},
	}
}

// before makes a recipe of the launch, after the table if that is used.
func (t LiveTiles) before(a *plan.Attention, launch kernel.Launch) kernel.Recipe {
	if !SkipsTiles(a) {
		return kernel.Recipe{Launches: []kernel.Launch{launch}}
	}
	return kernel.Recipe{Launches: []kernel.Launch{t.Launch(a), launch}, Scratch: t.Bytes(a)}
}
