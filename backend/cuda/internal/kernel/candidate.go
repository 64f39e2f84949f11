package kernel

// Candidate is one way in which a kernel family can run a step.
type Candidate struct {
	// Variant tells it from the family's other candidates, and is what the tuning file stores. It should
	// mean the same for work of a slightly different size. A candidate without one is never tuned.
	Variant string
	// Cycles estimates its time from the step and the arch.Arch alone. It is 0 if the family has no cost model.
	Cycles float64
	// Recipe generates the launches. Kernels that have no name of their own take name, an identifier.
	Recipe func(name string) (Recipe, error)
}

// Only is the offer of a family that has one way to run a step, and no cost model.
func Only(recipe func(name string) (Recipe, error)) []Candidate { return []Candidate{{Recipe: recipe}} }
