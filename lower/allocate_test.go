package lower

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestLiveBuffersNeverOverlap(t *testing.T) {
	for name, place := range map[string]func([]life){"pack": pack, "recycle": recycle} {
		r := rand.New(rand.NewPCG(1, 2))
		lives := make([]life, 600)
		for i := range lives {
			lives[i] = life{&plan.Buffer{DType: graph.F32, Len: 100 << r.IntN(4)}, i / 2, i/2 + r.IntN(8)}
		}
		place(slices.Clone(lives))
		total, top := 0, 0
		for i, a := range lives {
			total, top = total+a.Bytes(), max(top, a.end())
			for _, b := range lives[:i] {
				if a.first <= b.last && b.first <= a.last && a.Offset < b.end() && b.Offset < a.end() {
					t.Fatalf("%s: two live buffers lie at %d and %d", name, a.Offset, b.Offset)
				}
			}
		}
		if top > total/10 {
			t.Errorf("%s: short-lived buffers of %d bytes take %d", name, total, top)
		}
	}
}
