package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// inFP8 reports whether a's GEMMs may run in FP8.
func inFP8(a *plan.Attention) bool { return a.Q.Buffer.DType.IsFP8() }

func checkFP8(a *plan.Attention) error {
	q, k, v, out := a.Q.Buffer.DType, a.K.Buffer.DType, a.V.Buffer.DType, a.Out.Buffer.DType
	half := out == graph.BF16 || out == graph.F16
	if k != graph.E4M3 || v != k || (q != k || !half) && (q != out || !half && out != graph.F32) {
		return fmt.Errorf("FP8 needs K and V in e4m3, and Q in e4m3 with a 16-bit output or in the output's type; got %v, %v, %v and %v", k, v, q, out)
	}
	if a.Promote < 0 || a.Promote%32 != 0 {
		return fmt.Errorf("the promotion interval is %d keys; use a multiple of 32, or 0 for none", a.Promote)
	}
	if a.DescaleQ.Buffer != nil && q != k {
		return fmt.Errorf("a Q in %v takes no descale", q)
	}
	for _, b := range []*plan.Buffer{a.DescaleQ.Buffer, a.DescaleK.Buffer, a.DescaleV.Buffer} {
		if b != nil && b.DType != graph.F32 && b.DType != graph.E8M0 {
			return fmt.Errorf("want descales in f32 or e8m0, but b%d is %v", b.ID, b.DType)
		}
	}
	return nil
}

const widenSource = `struct Size { static constexpr int kBatch = %d, kHeads = %d, kRows = %d, kCols = %d; };
using Factors = %s;
`

func widenLaunch(from, descale, to Operand, gpu arch.Arch) kernel.Launch {
	const blocksAnSM = 64
	width, descales := codegen.Pow2Factor(from.aligned()|from.Size[3], 16/to.Buffer.DType.Size()), from.Pointer()
	if descale.Buffer != nil {
		descales = descale.Pointer()
	}
	k := codegen.Kernel{
		Name: "attention_widen", Header: "common/attention_fp8.cuh",
		Definitions: fmt.Sprintf(widenSource, from.Size[0], from.Size[1], from.Size[2], from.Size[3], descale.descaleType()),
		Blocks:      min(codegen.CeilDiv(to.Buffer.Len/width, prepareThreads), blocksAnSM*gpu.SMs), Threads: prepareThreads, Unbounded: true, SkeletonWaits: true,
	}
	k.Statements = codegen.Call(fmt.Sprintf("widen_operand<Size, %s, %d>", from.Type(), width), Bind(&k, from.In("from")),
		"Factors"+codegen.Braces(Bind(&k, Param("decltype(Factors::base)", "descales", descales))), Bind(&k, to.Out("to")))
	return k.Launch(gpu)
}

func widenedRecipe(a *plan.Attention, name string, gpu arch.Arch) (kernel.Recipe, error) {
	o, wide := OperandsOf(a), *a
	wide.FP8 = plan.FP8{}
	operands := []struct {
		from, descale Operand
		to            *plan.Heads
	}{{o.K, o.DescaleK, &wide.K}, {o.V, o.DescaleV, &wide.V}, {o.Q, o.DescaleQ, &wide.Q}}
	if !inFP8(a) {
		operands = operands[:2]
	}
	for _, x := range operands {
		*x.to = dense(a.Out.Buffer.DType, x.from.Size).Heads
	}
	all, err := Candidates(&wide, gpu)
	if err != nil {
		all, err = PortableCandidates(&wide, gpu)
	}
	if err != nil {
		return kernel.Recipe{}, err
	}
	r, err := all[0].Recipe(name)
	for _, x := range operands {
		r = r.After(x.to.Buffer, widenLaunch(x.from, x.descale, Operand{*x.to, x.from.Size}, gpu))
	}
	return r, err
}
