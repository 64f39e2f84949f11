package kernel

import (
	"cmp"
	"slices"
)

// Candidate is one way in which a kernel family can run a step.
type Candidate struct {
	// Variant tells it from the family's other candidates, and is what the tuning file stores. It should
	// mean the same for work of a slightly different size. A candidate without one is never tuned.
	Variant string
	// Cycles estimates its time from the step and the arch.Arch alone. It is 0 if the family has no cost model.
	Cycles float64
	// Untimed marks one that is not worth the tuner's time. It is still offered, since a tuning file may name it.
	Untimed bool
	// Recipe generates the launches. Kernels that have no name of their own take name, an identifier.
	Recipe func(name string) (Recipe, error)
}

// Rank sorts a family's configurations by their estimates, the fastest first.
func Rank[T comparable](all []T, estimate func(T) float64) []T {
	cycles := map[T]float64{}
	for _, c := range all {
		cycles[c] = estimate(c)
	}
	slices.SortStableFunc(all, func(a, b T) int { return cmp.Compare(cycles[a], cycles[b]) })
	return all
}
