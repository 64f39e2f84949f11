package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// prepareThreads is the size of a block that lays an operand out.
const prepareThreads = 256

// transposesValues reports whether the Hopper kernel needs V transposed, as it does in FP8 and TF32.
func transposesValues(a *plan.Attention) bool { return a.Q.Buffer.DType.Size() != 2 }

// transposedValues is V with a row for each column.
func transposedValues(a *plan.Attention) Operand {
	d := a.V.Buffer.DType
	transposed := dense(d, [4]int{a.Batch, a.KVHeads, a.ValueDim, codegen.RoundUp(a.Keys, panelBytes/d.Size())})
	transposed.Size[3] = codegen.RoundUp(a.Keys, 16)
	return transposed
}

const transposeSource = `#include "sm90/attention_transpose.cuh"
%s
extern "C" __global__ void attention_transpose_values(const Problem::Stored* v, Problem::Stored* transposed, %s) {
  transpose_values<Problem, %s>(v, Optional<Problem>%s, transposed);
}
`

func transposeLaunch(a *plan.Attention, transposed Operand) kernel.Launch {
	v, d := OperandsOf(a).V, a.V.Buffer.DType
	warps := a.Batch * a.KVHeads * codegen.CeilDiv(a.Keys, 64/d.Size()) * codegen.CeilDiv(a.ValueDim, 32)
	return kernel.Launch{
		Name:      "attention_transpose_values",
		Source:    fmt.Sprintf(transposeSource, ProblemSource(a), OptionalParams(a), transposed.Type(), OptionalInit(a)),
		Grid:      [3]int{codegen.CeilDiv(arch.WarpSize*warps, prepareThreads)},
		Block:     [3]int{prepareThreads},
		Dependent: true,
		Args:      append([]kernel.Arg{v.Pointer(), transposed.Pointer()}, OptionalArgs(a)...),
	}
}
