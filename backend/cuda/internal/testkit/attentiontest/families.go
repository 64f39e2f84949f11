package attentiontest

import (
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Family is a kernel family's offer for a step.
type Family[W plan.Work] func(W, arch.Arch) ([]kernel.Candidate, error)

// Families lists kernel families in order of preference.
type Families[W plan.Work] []Family[W]

// Recipe gives the default of the first family that takes w, or else the last one's reason.
func (f Families[W]) Recipe(w W, gpu arch.Arch) (_ kernel.Recipe, err error) {
	for _, family := range f {
		var all []kernel.Candidate
		if all, err = family(w, gpu); err == nil {
			return all[0].Recipe("test")
		}
	}
	return kernel.Recipe{}, err
}

// MustRecipe is Recipe, and fails the test if no family takes w.
func (f Families[W]) MustRecipe(t testing.TB, w W, gpu arch.Arch) kernel.Recipe {
	t.Helper()
	r, err := f.Recipe(w, gpu)
	if err != nil {
		t.Fatal(err)
	}
	return r
}
