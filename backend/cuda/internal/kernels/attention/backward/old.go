package backward

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Recipe is the first family's default.
func Recipe(g *plan.AttentionGrad, gpu arch.Arch) (kernel.Recipe, error) {
	all, err := Candidates(g, gpu)
	if err != nil {
		all, err = PortableCandidates(g, gpu)
	}
	if err != nil {
		return kernel.Recipe{}, fmt.Errorf("attention gradient: %w", err)
	}
	return all[0].Recipe("")
}
