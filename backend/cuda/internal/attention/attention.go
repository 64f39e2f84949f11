// Package attention turns a plan.Attention into a flash-attention kernel: a
// wgmma and TMA one on Hopper where types and layouts allow, else a portable one.
// It also describes a problem to the kernels of the backward pass.
package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	maxDim = 256
	// Kernels add positions to the band's bounds in 32 bits.
	maxExtent = 1 << 29
)

// Recipe returns the one launch that computes a.
func Recipe(a *plan.Attention, gpu kernel.GPU) (kernel.Recipe, error) {
	if err := Check(a); err != nil {
		return kernel.Recipe{}, fmt.Errorf("attention: %w", err)
	}
	if all := ranked(a, gpu); len(all) > 0 {
		return all[0].recipe(a), nil
	}
	return portableRecipe(a, gpu)
}

// Variants lists the ways to run a that are worth timing, Recipe's first. It is
// empty where the Hopper kernel does not apply.
func Variants(a *plan.Attention, gpu kernel.GPU) []kernel.Variant {
	const most = 10
	if Check(a) != nil {
		return nil
	}
	var variants []kernel.Variant
	all := ranked(a, gpu)
	for _, t := range all[:min(len(all), most)] {
		variants = append(variants, kernel.Variant{Name: t.name(), Recipe: t.recipe(a)})
	}
	return variants
}

// Check reports why no kernel can run a, or its gradient.
func Check(a *plan.Attention) error {
	elem := a.Q.Buffer.DType
	switch {
	case min(a.Batch, a.Heads, a.KVHeads, a.Queries, a.Keys, a.Dim, a.ValueDim) < 1:
		return fmt.Errorf("every size must be positive in %v", a)
	case max(a.Dim, a.ValueDim) > maxDim:
		return fmt.Errorf("head sizes are %d and %d, and the kernels hold at most %d; use more and smaller heads", a.Dim, a.ValueDim, maxDim)
	case max(a.Batch, a.Heads, a.Queries, a.Keys, -a.Lo, a.Lo, -a.Hi, a.Hi) > maxExtent:
		return fmt.Errorf("an axis or bound exceeds %d in %v; split the input", maxExtent, a)
	case a.Heads%a.KVHeads != 0:
		return fmt.Errorf("%d heads cannot share %d KV heads evenly", a.Heads, a.KVHeads)
	case !elem.IsFloat() || a.K.Buffer.DType != elem || a.V.Buffer.DType != elem || a.Out.Buffer.DType != elem:
		return fmt.Errorf("want one floating-point type for Q, K, V and the output, got %v, %v, %v and %v",
			elem, a.K.Buffer.DType, a.V.Buffer.DType, a.Out.Buffer.DType)
	}
	compute := graph.F32
	if elem == graph.F64 {
		compute = graph.F64
	}
	if a.Compute != compute {
		return fmt.Errorf("%v operands are computed in %v, not %v", elem, compute, a.Compute)
	}
	for _, b := range []*plan.Buffer{a.ScaleAt.Buffer, a.Bias.Buffer, a.LSE} {
		if b != nil && b.DType != compute {
			return fmt.Errorf("want the scale, bias and LSE in %v, but b%d is %v", compute, b.ID, b.DType)
		}
	}
	return nil
}

// optionalParams declares the parameters that OptionalArgs fills.
const optionalParams = "const Problem::Real* scale, const Problem::Real* bias, Problem::Real* lse, const RandomState* random"

func tilesOf(n, tile int) int { return (n + tile - 1) / tile }

func paddedTo(n, multiple int) int { return tilesOf(n, multiple) * multiple }
