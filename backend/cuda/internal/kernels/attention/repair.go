package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Repair describes a call of common/attention_repair.cuh.
type Repair struct {
	Function    string // of that file; it names the kernel too
	Problem     string // the type that Definitions declare
	Definitions string
	Params      []codegen.Param // the function's, after its Pairs
}

// After ends r with the repair, if a's sequences are packed and so share tiles.
func (c Repair) After(r kernel.Recipe, a *plan.Attention, gpu arch.Arch) kernel.Recipe {
	if a.Sequences == nil || !a.Sequences.Packed {
		return r
	}
	o := OperandsOf(a)
	warps := max(a.Heads*codegen.CeilDiv(a.Queries, WarpRows), a.KVHeads*codegen.CeilDiv(a.Keys, WarpRows))
	k := codegen.Kernel{
		Name: "attention_" + c.Function, Header: "common/attention_repair.cuh", Definitions: c.Definitions,
		Blocks: codegen.CeilDiv(arch.WarpSize*warps, prepareThreads), Threads: prepareThreads, Resident: 1,
	}
	operands, own := Bind(&k, o.Q.In("q"), o.K.In("k"), o.V.In("v")), Bind(&k, c.Params...)
	k.Statements = codegen.Call(c.Function, fmt.Sprintf("Pairs<%s>{%s, %s}", c.Problem, operands, BindOptional(&k, a)), own)
	r.Launches = append(r.Launches, k.Launch(gpu))
	return r
}

// repaired ends a forward recipe with the repair of its output.
func repaired(r kernel.Recipe, a *plan.Attention, gpu arch.Arch) kernel.Recipe {
	return Repair{
		Function: "repair_output", Problem: "Problem", Definitions: ProblemSource(a),
		Params: []codegen.Param{OperandsOf(a).Out.Out("out")},
	}.After(r, a, gpu)
}
