// Package attention turns a plan.Attention into a flash-attention kernel: a
// wgmma and TMA one on Hopper where types and layouts allow, else a portable one.
// It also describes a problem to the kernels of the backward pass.
package attention

import (
	"errors"
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	maxDim = 256
	// Kernels add positions to the band's bounds in 32 bits.
	maxExtent = 1 << 28
)

// Recipe returns the launch that computes a, after those that SkipsTiles, FP8 and TF32 may ask for,
// and before the repair that packed sequences need.
func Recipe(a *plan.Attention, gpu arch.Arch) (kernel.Recipe, error) {
	if err := Check(a); err != nil {
		return kernel.Recipe{}, fmt.Errorf("attention: %w", err)
	}
	if all := ranked(a, gpu); len(all) > 0 {
		return repaired(all[0].recipe(a), a, gpu), nil
	}
	if a.K.Buffer.DType.IsFP8() {
		return widenedRecipe(a, gpu)
	}
	return portableRecipe(a, gpu)
}

// Variants lists the ways to run a that are worth timing, Recipe's first. It is
// empty where the Hopper kernel does not apply, or needs scratch memory.
func Variants(a *plan.Attention, gpu arch.Arch) []kernel.Variant {
	const most = 10
	if Check(a) != nil || SkipsTiles(a) || turnsValues(a) {
		return nil
	}
	var variants []kernel.Variant
	all := ranked(a, gpu)
	for _, t := range all[:min(len(all), most)] {
		variants = append(variants, kernel.Variant{Name: t.name(), Recipe: repaired(t.recipe(a), a, gpu)})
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
	case max(a.Batch, a.Heads, a.Queries, a.Keys, -a.Lo/2, a.Lo/2, -a.Hi/2, a.Hi/2) > maxExtent:
		return fmt.Errorf("an axis or bound exceeds %d in %v; split the input", maxExtent, a)
	case a.Heads%a.KVHeads != 0:
		return fmt.Errorf("%d heads cannot share %d KV heads evenly", a.Heads, a.KVHeads)
	case a.K.Buffer.DType.IsFP8():
		if err := checkFP8(a); err != nil {
			return err
		}
	case a.FP8 != plan.FP8{}:
		return fmt.Errorf("descales and promotion need K and V in e4m3, not %v", a.K.Buffer.DType)
	case !elem.IsFloat() || elem.Size() == 1 || a.K.Buffer.DType != elem || a.V.Buffer.DType != elem || a.Out.Buffer.DType != elem:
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
	for _, b := range []*plan.Buffer{a.ScaleAt.Buffer, a.Bias.Buffer, a.Sinks, a.LSE} {
		if b != nil && b.DType != compute {
			return fmt.Errorf("want the scale, bias, sinks and LSE in %v, but b%d is %v", compute, b.ID, b.DType)
		}
	}
	return errors.Join(checkSequences(a), checkScore(a))
}

func checkSequences(a *plan.Attention) error {
	s := a.Sequences
	if s == nil {
		return nil
	}
	bounds, batch := s.Count, s.Count
	if s.Packed {
		bounds, batch = s.Count+1, 1
	}
	if s.Count < 1 || s.Count > maxExtent || a.Batch != batch {
		return fmt.Errorf("%d sequences do not suit a batch of %d", s.Count, a.Batch)
	}
	for _, b := range []*plan.Buffer{s.Queries, s.Keys} {
		if b.DType != graph.I64 || b.Len < bounds {
			return fmt.Errorf("want %d lengths or offsets in i64, but b%d has %d in %v", bounds, b.ID, b.Len, b.DType)
		}
	}
	return nil
}

func tilesOf(n, tile int) int { return (n + tile - 1) / tile }

func paddedTo(n, multiple int) int { return tilesOf(n, multiple) * multiple }
