// Package attention holds the kernel families of a plan.Attention: flash attention on wgmma
// and TMA, the same after widening FP8 operands, and a portable one. It also describes
// a problem to the kernels of decoding and of the backward pass.
package attention

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Candidates offers the tilings of the Hopper kernel that are worth timing, the fastest first.
func Candidates(a *plan.Attention, gpu arch.Arch) ([]kernel.Candidate, error) {
	const mostTimed = 10
	if err := checkHopper(a, gpu); err != nil {
		return nil, err
	}
	var all []kernel.Candidate
	for _, t := range tilings(a, gpu) {
		all = append(all, kernel.Candidate{Variant: t.name(), Cycles: t.cycles(a, gpu), Recipe: func(string) (kernel.Recipe, error) {
			return repaired(t.recipe(a, gpu), a, gpu), nil
		}})
	}
	if len(all) == 0 {
		return nil, errors.New("no tile fits the registers and shared memory")
	}
	slices.SortStableFunc(all, func(c, d kernel.Candidate) int { return cmp.Compare(c.Cycles, d.Cycles) })
	if SkipsTiles(a) || transposesValues(a) { // a step that needs scratch memory is not tuned
		all[0].Variant = ""
		return all[:1], nil
	}
	return all[:min(len(all), mostTimed)], nil
}

// WidenedCandidates serves FP8 operands that no kernel reads as they are. It writes
// them out in the output's type, and runs that type's kernel.
func WidenedCandidates(a *plan.Attention, gpu arch.Arch) ([]kernel.Candidate, error) {
	if err := Check(a); err != nil {
		return nil, err
	}
	if !a.K.Buffer.DType.IsFP8() {
		return nil, errors.New("the keys and values are not in FP8")
	}
	return kernel.Only(func(name string) (kernel.Recipe, error) { return widenedRecipe(a, name, gpu) }), nil
}

// PortableCandidates offers the kernel for sm_80 and later, which takes any layout.
func PortableCandidates(a *plan.Attention, gpu arch.Arch) ([]kernel.Candidate, error) {
	if err := Check(a); err != nil {
		return nil, err
	}
	if a.K.Buffer.DType.IsFP8() {
		return nil, errors.New("the keys and values are in FP8, and must be widened first")
	}
	t := choosePortable(a, gpu)
	if need := t.sharedBytes(a); need > gpu.SharedBytes {
		return nil, fmt.Errorf("heads of size %d in %v need %d bytes of shared memory, and this GPU has %d; use smaller heads or a narrower type",
			a.Dim, a.Q.Buffer.DType, need, gpu.SharedBytes)
	}
	return kernel.Only(func(string) (kernel.Recipe, error) { return repaired(t.recipe(a), a, gpu), nil }), nil
}
