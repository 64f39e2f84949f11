// Package gemm runs 16-bit matrix products, with their epilogues, on Hopper's
// wgmma and TMA. The kernel is csrc/gemm.cuh; docs/kernels/gemm.md describes it.
package gemm

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Supports reports whether Recipe can run p.
func Supports(p *plan.Product, gpu kernel.GPU) bool {
	_, err := analyze(p, gpu)
	return err == nil
}

// Preferred reports whether Recipe can run p and is expected to beat cuBLASLt,
// followed by a separate loop if p is not plain.
func Preferred(p *plan.Product, gpu kernel.GPU) bool {
	pr, err := analyze(p, gpu)
	return err == nil && pr.micros(pr.best()) <= pr.libraryMicros()
}

// Recipe runs p in one launch, with the configuration that the cost model ranks first.
func Recipe(p *plan.Product, gpu kernel.GPU) (kernel.Recipe, error) {
	pr, err := analyze(p, gpu)
	if err != nil {
		return kernel.Recipe{}, fmt.Errorf("the Hopper GEMM cannot run this product: %w", err)
	}
	return pr.recipe(pr.best()), nil
}
