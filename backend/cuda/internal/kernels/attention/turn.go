package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// prepareThreads is the size of a block that lays an operand out.
const prepareThreads = 256

// turnsValues reports whether the Hopper kernel needs V transposed, as it does in FP8 and TF32.
func turnsValues(a *plan.Attention) bool { return a.Q.Buffer.DType.Size() != 2 }

// turnedValues is V with a row for each column.
func turnedValues(a *plan.Attention) Operand {
	d := a.V.Buffer.DType
	turned := dense(d, [4]int{a.Batch, a.KVHeads, a.ValueDim, paddedTo(a.Keys, panelBytes/d.Size())})
	turned.Size[3] = paddedTo(a.Keys, 16)
	return turned
}

const turnSource = `#include "sm90/attention_transpose.cuh"
%s
extern "C" __global__ void attention_turn_values(const Problem::Stored* v, Problem::Stored* turned, %s) {
  turn_values<Problem, %s>(v, Optional<Problem>%s, turned);
}
`

func turnLaunch(a *plan.Attention, turned Operand) kernel.Launch {
	v, d := OperandsOf(a).V, a.V.Buffer.DType
	warps := a.Batch * a.KVHeads * tilesOf(a.Keys, 64/d.Size()) * tilesOf(a.ValueDim, 32)
	return kernel.Launch{
		Name:      "attention_turn_values",
		Source:    fmt.Sprintf(turnSource, ProblemSource(a), OptionalParams(a), turned.Type(), OptionalInit(a)),
		Grid:      [3]int{tilesOf(32*warps, prepareThreads)},
		Block:     [3]int{prepareThreads},
		Dependent: true,
		Args:      append([]kernel.Arg{v.Pointer(), turned.Pointer()}, OptionalArgs(a)...),
	}
}
