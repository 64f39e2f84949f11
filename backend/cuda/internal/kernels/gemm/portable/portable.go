// Package portable runs any plan.GEMM on sm_80 and later: every element
// type, size, alignment and view, so convolutions too.
package portable

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/loop"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Candidates gives the one way to run p, or says why there is none.
func Candidates(p *plan.GEMM, gpu arch.Arch) ([]kernel.Candidate, error) {
	switch rows, cols := p.Epilogue.Reduces(); {
	case min(p.Batch, p.M, p.N, p.K) < 1:
		return nil, fmt.Errorf("batch=%d m=%d n=%d k=%d is empty", p.Batch, p.M, p.N, p.K)
	case rows || cols || p.Epilogue.Has(plan.PerRow):
		return nil, errors.New("its epilogue cannot hold a reduction")
	case p.Sum != nil:
		return nil, errors.New("it sums no operand")
	case p.Swap() != 0:
		return nil, errors.New("its epilogue cannot swap columns")
	}
	return codegen.Only(gpu, func(s *codegen.Sequence) { add(s, p) }), nil
}

func add(s *codegen.Sequence, p *plan.GEMM) {
	t := chooseTiling(p, s.GPU)
	if t.splits == 1 {
		addKernel(s, p, &p.Epilogue, t)
		return
	}
	partial, finish := splitEpilogue(s, p, t.splits)
	addKernel(s, p, partial, t)
	loop.Append(s, finish, s.Name+"_sums")
}

// splitEpilogue returns an epilogue that leaves each range's accumulators in scratch
// memory, and a loop that adds them in order and then does p's own epilogue.
func splitEpilogue(s *codegen.Sequence, p *plan.GEMM, splits int) (partial, finish *plan.Loop) {
	rows, n := splits*p.Batch*p.M, p.Batch*p.M*p.N
	parts := s.Temp(p.Epilogue.Compute, splits*n)
	partial = plan.Fill(rows, p.N, parts.DType, plan.Instr{Kind: plan.Accumulator}, plan.Dense(parts, rows, p.N))

	// Each element of the result becomes a row, with a column for each range.
	finish = &plan.Loop{Rows: n, Cols: splits, Compute: parts.DType}
	ranges := finish.Add(plan.Instr{Kind: plan.Load, View: plan.Dense(parts, splits, n).Transpose()})
	finish.Inline(p.Epilogue.Flatten().Transpose(), finish.Add(plan.Instr{Kind: plan.RowSum, Args: []int{ranges}}))
	return partial, finish
}

func addKernel(s *codegen.Sequence, p *plan.GEMM, epilogue *plan.Loop, t tiling) {
	body, err := codegen.New(epilogue)
	if err != nil {
		s.Fail(fmt.Errorf("GEMM %s: %w", s.Name, err))
		return
	}
	second := plan.Matrix{View: p.B.View, Batch: p.B.Batch}
	if p.B2 != nil {
		second = *p.B2
	}
	operands := []plan.Matrix{p.A, transposed(p.B), transposed(second)}
	wide := codegen.Wide(plan.View{Offset: max(epilogue.Rows, p.N, p.K)}) || slices.ContainsFunc(operands, isWide)

	element, across := codegen.Type(tileType(p.A.Buffer.DType)), loop.Across(epilogue)
	var text strings.Builder
	var sig codegen.Signature
	var args []string
	for i, o := range operands {
		kind := []string{"A", "B", "B2"}[i]
		text.WriteString(operandSource(kind, o, []int{p.M, p.N, p.N}[i], p.K, wide))
		args = append(args, kind+bindOperand(&sig, strings.ToLower(kind), o))
	}
	args = append(args, "Epilogue"+body.Bind(&sig, 0))
	fmt.Fprintf(&text, `struct P {
  using Index = %s;
  static constexpr Index kBatch = %d, kRows = %d, kCols = %d, kK = %d, kSplits = %d, kSplitDepth = %d;
  static constexpr int kM = %d, kN = %d, kDepth = %d, kSharedBytes = %d;
  static constexpr bool kDual = %t, kAcross = %t;
  using Core = %s<%s, %s, kM, kN, kDepth>;
};
`, codegen.IndexType(wide), p.Batch, p.M, p.N, p.K, t.splits, t.splitDepth, t.m, t.n, t.depth, t.sharedBytes(p),
		p.B2 != nil, across, t.core, element, codegen.Type(epilogue.Compute))
	text.WriteString(body.Struct("Epilogue", codegen.Shape{Width: codegen.RaggedWidth(epilogue, loop.Width(epilogue))}))

	s.Add(codegen.Kernel{
		Name: s.Name, Header: "sm80/gemm.cuh", Definitions: text.String(),
		Signature: sig, Statements: codegen.Call("portable_gemm<P>", args...),
		Blocks: t.tiles(p) * t.splits, Threads: blockThreads, Resident: t.resident(p), SharedBytes: t.sharedBytes(p),
	})
}
