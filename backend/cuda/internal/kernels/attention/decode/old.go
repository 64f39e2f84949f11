package decode

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Suits reports whether Candidates offers any.
func Suits(a *plan.Attention, gpu arch.Arch) bool {
	_, err := Candidates(a, gpu)
	return err == nil
}

// Recipe is the one candidate's.
func Recipe(a *plan.Attention, gpu arch.Arch) (kernel.Recipe, error) {
	return recipe(a, gpu, shapeOf(a, gpu))
}
