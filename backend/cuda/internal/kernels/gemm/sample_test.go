package gemm

import (
	"regexp"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
)

// codePath matches what picks a path through the headers: a setting that is not a size, or a function that is called.
var codePath = regexp.MustCompile(`\b(k\w+|T[AB]) = [a-zA-Z][\w:]*|\bk(Tile[MN]|Cluster[MN]|SplitK|Gemms|Consumers|Promote|Slice) = \d+|\b[a-z_]{4,}[(<]`)

// sample keeps, under -short, the last recipe and each that takes a path which no earlier one does.
func sample(recipes []kernel.Recipe) (kept []kernel.Recipe) {
	seen := map[string]bool{}
	for i, r := range recipes {
		before := len(seen)
		for _, l := range r.Launches {
			for _, path := range codePath.FindAllString(l.Source, -1) {
				seen[path] = true
			}
		}
		if !testing.Short() || len(seen) > before || i == len(recipes)-1 {
			kept = append(kept, r)
		}
	}
	return kept
}
