package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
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

// widen adds the launch that writes out an operand's real values in type d, and returns them.
func widen(s *codegen.Sequence, from, descale Operand, d graph.DType) plan.Heads {
	const blocksAnSM = 64
	to := dense(s, d, from.Size)
	width, descales := codegen.Pow2Factor(from.aligned()|from.Size[3], 16/d.Size()), from.Pointer()
	if descale.Buffer != nil {
		descales = descale.Pointer()
	}
	k := codegen.Kernel{
		Name: "attention_widen", Header: "common/attention_fp8.cuh",
		Definitions: fmt.Sprintf(widenSource, from.Size[0], from.Size[1], from.Size[2], from.Size[3], descale.descaleType()),
		Blocks:      min(codegen.CeilDiv(to.Buffer.Len/width, prepareThreads), blocksAnSM*s.GPU.SMs), Threads: prepareThreads, Unbounded: true, SkeletonWaits: true,
	}
	k.Statements = codegen.Call(fmt.Sprintf("widen_operand<Size, %s, %d>", from.Type(), width), Bind(&k, from.In("from")),
		"Factors"+codegen.Braces(Bind(&k, Param("decltype(Factors::base)", "descales", descales))), Bind(&k, to.Out("to")))
	s.Add(k)
	return to.Heads
}

func addWidened(s *codegen.Sequence, a *plan.Attention) {
	o, wide, d := OperandsOf(a), *a, a.Out.Buffer.DType
	wide.FP8 = plan.FP8{}
	if inFP8(a) {
		wide.Q = widen(s, o.Q, o.DescaleQ, d)
	}
	wide.V, wide.K = widen(s, o.V, o.DescaleV, d), widen(s, o.K, o.DescaleK, d)
	if ranked, err := rankedTilings(&wide, s.GPU); err == nil {
		ranked[0].add(s, &wide)
	} else if CheckSplit(&wide, s.GPU) == nil {
		SplitTilings(&wide, s.GPU, wide.Queries, false)[0].add(s, &wide)
	} else if t, err := choosePortable(&wide, s.GPU); err == nil {
		t.add(s, &wide)
	} else {
		s.Fail(err)
	}
}
