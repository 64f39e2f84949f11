package gemm

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/loop"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// compileBlocks prepares an MXFP8 GEMM. Its operands are first multiplied by
// their scales, which is exact, and then take the ordinary path.
func compileBlocks(env *work.Env, p *plan.GEMM) work.Step {
	var steps work.Steps
	// expand takes matrices whose columns run along k.
	expand := func(codes, scales plan.Matrix, rows int) plan.Matrix {
		batch := p.Batch
		if codes.Batch.Coalesce().Fixed() && scales.Batch.Coalesce().Fixed() {
			batch = 1
		}
		repeated := stacked(scales, batch, rows, p.K/plan.Block)
		repeated.Cols = layout.Concat(repeated.Cols, layout.Of(plan.Block, 0))
		wide := env.Temp(p.Epilogue.Compute, batch*rows*p.K)
		steps = append(steps, loop.Compile(env, &plan.Loop{
			Rows: batch * rows, Cols: p.K, Compute: wide.DType,
			Instrs: []plan.Instr{
				{Kind: plan.Load, View: stacked(codes, batch, rows, p.K)}, {Kind: plan.Load, View: repeated},
				{Kind: plan.Apply, Op: graph.Mul, Args: []int{0, 1}},
			},
			Stores: []plan.Store{{Value: 2, View: plan.Dense(wide, batch*rows, p.K)}},
		}))
		return plan.Matrix{View: plan.Dense(wide, rows, p.K), Batch: layout.Of(batch, rows*p.K)}
	}
	q := *p
	if p.A.Scales != nil {
		q.A = expand(p.A, *p.A.Scales, p.M)
	}
	if p.B.Scales != nil {
		q.B = transposed(expand(transposed(p.B), transposed(*p.B.Scales), p.N))
	}
	if p.B2 != nil && p.B2.Scales != nil {
		q.B2 = new(transposed(expand(transposed(*p.B2), transposed(*p.B2.Scales), p.N)))
	}
	return append(steps, Compile(env, &q))
}
