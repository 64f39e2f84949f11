package attention

import (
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

func transposeLaunch(a *plan.Attention, transposed Operand, gpu arch.Arch) kernel.Launch {
	const warpKeyBytes, warpCols = 64, 32
	v := OperandsOf(a).V
	warps := a.Batch * a.KVHeads * codegen.CeilDiv(a.Keys, warpKeyBytes/v.Buffer.DType.Size()) * codegen.CeilDiv(a.ValueDim, warpCols)
	k := codegen.Kernel{
		Name: "attention_transpose_values", Header: "sm90/attention_transpose.cuh", Definitions: ProblemSource(a),
		Blocks: codegen.CeilDiv(arch.WarpSize*warps, prepareThreads), Threads: prepareThreads, Unbounded: true, SkeletonWaits: true,
	}
	from, to := Bind(&k, v.In("v")), Bind(&k, transposed.Out("transposed"))
	k.Statements = codegen.Call("transpose_values<Problem, "+transposed.Type()+">", from, "Optional<Problem>"+BindOptional(&k, a), to)
	return k.Launch(gpu)
}
