// Package gemm runs 16-bit, FP8 and TF32 matrix products, with their epilogues, on Hopper's
// wgmma and TMA. The kernels are csrc/sm90/gemm.cuh and sm90/gemm_tf32.cuh; docs/internals/kernels/gemm.md describes them.
package gemm

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Supports reports whether Recipe can run p.
func Supports(p *plan.GEMM, gpu arch.Arch) bool {
	_, err := analyze(p, gpu)
	return err == nil
}

// Reads reports whether Recipe could form p's sums, were it to do no more than store them.
func Reads(p *plan.GEMM, gpu arch.Arch) bool {
	plain, e := *p, &p.Epilogue
	sums := plan.Dense(&plan.Buffer{DType: e.Compute, Len: e.Rows * e.Cols}, e.Rows, e.Cols)
	plain.Epilogue.Instrs, plain.Epilogue.Stores = []plan.Instr{{Kind: plan.Accumulator}}, []plan.Store{{View: sums}}
	return Supports(&plain, gpu)
}

// Preferred reports whether Recipe can run p and is expected to beat cuBLASLt,
// followed by a separate loop if p is not plain.
func Preferred(p *plan.GEMM, gpu arch.Arch) bool {
	pr, err := analyze(p, gpu)
	return err == nil && pr.cycles(pr.best()) <= pr.libraryCycles()
}

// Recipe runs p with the configuration that the cost model ranks first.
func Recipe(p *plan.GEMM, gpu arch.Arch) (kernel.Recipe, error) {
	pr, err := analyze(p, gpu)
	if err != nil {
		return kernel.Recipe{}, fmt.Errorf("the Hopper GEMM cannot run this product: %w", err)
	}
	return pr.recipe(pr.best()), nil
}

// Variants lists the ways to run p that are worth timing, Recipe's first. Those
// of a dual GEMM never split K. It is empty if p is not supported.
func Variants(p *plan.GEMM, gpu arch.Arch) []kernel.Variant {
	const most = 12
	pr, err := analyze(p, gpu)
	if err != nil {
		return nil
	}
	ranked := pr.ranked()
	configs := slices.Clip(ranked[:min(most, len(ranked))])
	// With fewer stages, blocks that share operands stay closer together.
	if shallow := configs[0]; shallow.stages > 3 {
		shallow.stages = max(3, shallow.stages/2)
		configs = append(configs, shallow)
	}
	variants := make([]kernel.Variant, len(configs))
	for i, c := range configs {
		variants[i] = kernel.Variant{Name: c.String(), Recipe: pr.recipe(c)}
	}
	return variants
}
