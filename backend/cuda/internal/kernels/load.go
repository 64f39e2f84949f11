package kernels

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/blas"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
)

// Load readies a recipe on a card, from within card.Do. For one of the library's the error may be blas.ErrNoAlgorithm.
func Load(card *launch.Card, r kernel.Recipe) (launch.Work, error) {
	if r.Library == nil {
		return card.Load(r)
	}
	call, _ := blas.Describe(r.Library) // the family offers nothing that it cannot describe
	return blas.Prepare(card, call)
}
