package attention

import (
	"fmt"
	"slices"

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
	// Params declares the function's arguments after its Pairs, Names lists them, and Args supplies them.
	Params, Names string
	Args          []kernel.Arg
}

const repairSource = `#include "common/attention_repair.cuh"
%s
extern "C" __global__ void __launch_bounds__(%d, 1) attention_%s(
    const Problem::Elem* q, const Problem::Stored* k, const Problem::Stored* v, %s,
    %s) {
  follow_prior_grid();
  %[3]s(Pairs<%[6]s>{q, k, v, %[7]s}, %[8]s);
}
`

// After ends r with the repair, if a's sequences are packed and so share tiles.
func (c Repair) After(r kernel.Recipe, a *plan.Attention, gpu arch.Arch) kernel.Recipe {
	if a.Sequences == nil || !a.Sequences.Packed {
		return r
	}
	o := OperandsOf(a)
	warps := max(a.Heads*codegen.CeilDiv(a.Queries, WarpRows), a.KVHeads*codegen.CeilDiv(a.Keys, WarpRows))
	r.Launches = append(r.Launches, kernel.Launch{
		Name:      "attention_" + c.Function,
		Source:    fmt.Sprintf(repairSource, c.Definitions, prepareThreads, c.Function, c.Params, OptionalParams(a), c.Problem, OptionalInit(a), c.Names),
		Grid:      [3]int{codegen.CeilDiv(arch.WarpSize*warps, prepareThreads)},
		Block:     [3]int{prepareThreads},
		Dependent: gpu.PDL,
		Args:      slices.Concat([]kernel.Arg{o.Q.Pointer(), o.K.Pointer(), o.V.Pointer()}, c.Args, OptionalArgs(a)),
	})
	return r
}

// repaired ends a forward recipe with the repair of its output.
func repaired(r kernel.Recipe, a *plan.Attention, gpu arch.Arch) kernel.Recipe {
	return Repair{
		Function: "repair_output", Problem: "Problem", Definitions: ProblemSource(a),
		Params: "Problem::Result* out", Names: "out", Args: []kernel.Arg{OperandsOf(a).Out.Pointer()},
	}.After(r, a, gpu)
}
