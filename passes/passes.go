// Package passes optimizes a graph: it simplifies it, fuses the patterns that
// have kernels of their own, and then differentiates it.
//
// It knows nothing of Gorgonia or of devices.
//
// It serves this module alone, and may change in any release.
package passes

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/graph"
)

// Options adjusts Run. The zero value applies every rule, and treats each input as unbound.
type Options struct {
	// Without names the rules to turn off.
	Without []string
	// Verify checks the graph after each pass.
	Verify bool
	// Value returns an input's current value, and whether it has one. Run reads
	// only those that decide a fusion, such as masks, and keeps none.
	Value func(input int) (graph.Tensor, bool)
}

// Result is an optimized graph, with the story of how it came about.
type Result struct {
	// Graph has the inputs and outputs of the original, and no Grad or Watch node.
	// It equals the original for as long as every guard holds.
	Graph *graph.Graph
	// Counts holds the number of nodes of each op after the fusions, and before differentiation.
	Counts  map[graph.Op]int
	Remarks []Remark
	Guards  []Guard
}

// Guard is an assumption about the value of an input.
type Guard struct {
	Input int
	// Holds reports whether the rules would decide the same for this value. It
	// is never true of an input that was unbound. It is safe for concurrent use.
	Holds func(graph.Tensor) bool
}

// RemarkKind says what became of a pattern.
type RemarkKind string

// The kinds of remark.
const (
	Fused    RemarkKind = "fused"
	Declined RemarkKind = "not fused"
	Pending  RemarkKind = "pending" // the outcome depends on an unbound input
)

// Remark describes a fusion or a near miss.
type Remark struct {
	Kind   RemarkKind
	Rule   string
	Detail string   // a fusion's attributes, as in window=(1023,0), or the reason for a miss
	Names  []string // the user's nodes, the one that gives the result last
}

// String returns one line for a report.
func (r Remark) String() string {
	text := r.Rule + ": " + string(r.Kind)
	switch {
	case r.Kind != Fused:
		text += ": " + r.Detail
	case r.Detail != "":
		text += " " + r.Detail
	}
	const shown = 4
	names := make([]string, 0, shown+1)
	if hidden := len(r.Names) - shown; hidden > 0 {
		names = append(names, fmt.Sprintf("%d more", hidden))
	}
	for _, name := range r.Names[max(len(r.Names)-shown, 0):] {
		names = append(names, fmt.Sprintf("%q", name))
	}
	if len(names) == 0 {
		return text
	}
	return text + " [" + strings.Join(names, ", ") + "]"
}
