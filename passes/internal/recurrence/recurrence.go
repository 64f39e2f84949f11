// Package recurrence finds the loop in a recurrence that was unrolled by hand, and takes out of it
// what need not be there. It matches no cell: a step is a use of the same weights, and a
// recurrence is steps that depend on one another.
//
// Hoist runs before differentiation, so the backward pass gains as the forward one does.
// JoinSums then makes one op of what each step adds to a gradient.
package recurrence

import "github.com/fusegraph/fusegraph/graph"

// MinSteps is the fewest uses of the same weights that count as a loop.
const MinSteps = 4

// Found describes a graph's recurrences. It is zero if there are none.
type Found struct {
	Steps int      // of the longest
	Names []string // of its last product
}

// Hoist leaves each step of a recurrence one product for each of its states, and computes the rest for all steps at once.
// It returns g itself if that has no recurrence.
func Hoist(g *graph.Graph) (*graph.Graph, Found, error) {
	s := survey(g)
	found := s.longest()
	if found.Steps == 0 {
		return g, found, nil
	}
	for _, stage := range []func(*loops) (*graph.Graph, error){splitInputs, joinGates, batchSteps} {
		if s.g != g {
			s = survey(g)
		}
		var err error
		if g, err = stage(s); err != nil {
			return nil, found, err
		}
	}
	return g, found, nil
}

// IsSmall reports whether a step's product of rows × depth by depth × cols gains by joining the other steps':
// it has so few rows that reading the weights is much of its cost, or is so small that its launch is.
// A larger one would only keep all steps' operands alive.
func IsSmall(rows, depth, cols int) bool {
	const fewRows, fewElements = 256, 1 << 20
	return rows <= fewRows || rows*(depth+cols) <= fewElements
}
