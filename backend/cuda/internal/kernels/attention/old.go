package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Recipe is the first family's default.
func Recipe(a *plan.Attention, gpu arch.Arch) (kernel.Recipe, error) {
	all, err := Candidates(a, gpu)
	if err != nil {
		all, err = WidenedCandidates(a, gpu)
	}
	if err != nil {
		all, err = PortableCandidates(a, gpu)
	}
	if err != nil {
		return kernel.Recipe{}, fmt.Errorf("attention: %w", err)
	}
	return all[0].Recipe("")
}

// Variants lists the named Candidates.
func Variants(a *plan.Attention, gpu arch.Arch) (variants []kernel.Variant) {
	all, _ := Candidates(a, gpu)
	for _, c := range all {
		if r, err := c.Recipe(""); err == nil && c.Variant != "" {
			variants = append(variants, kernel.Variant{Name: c.Variant, Recipe: r})
		}
	}
	return variants
}
