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

func TestTemporariesBorrowOutputsOnlyBeforeThoseAreWritten(t *testing.T) {
	const layers, unit = 20, minBorrowed / 4
	var lives []life
	for i := range layers {
		lives = append(lives, life{&plan.Buffer{DType: graph.F32, Len: unit + 1}, i, 2*layers - i}, life{&plan.Buffer{DType: graph.F32, Len: 2 * unit}, i, 2*layers - i})
	}
	for i := range layers {
		lives = append(lives, life{&plan.Buffer{DType: graph.F32, Len: 4 * unit, Class: plan.Output, Resident: i > 0}, layers + 1 + i, layers + 1 + i})
	}
	borrow(slices.Clone(lives), layers)
	borrowed := slices.DeleteFunc(slices.Clone(lives), func(l life) bool { return l.Within == nil })
	for i, a := range borrowed {
		out := lives[slices.IndexFunc(lives, func(l life) bool { return l.Buffer == a.Within })]
		overlaps := func(b life) bool { return a.Within == b.Within && a.Offset < b.end() && b.Offset < a.end() }
		if !out.Resident || out.first <= a.last || a.Offset%plan.Align != 0 || a.Offset+a.Bytes() > out.Bytes() || slices.ContainsFunc(borrowed[:i], overlaps) {
			t.Errorf("%v, which dies at step %d, lies in %v, which step %d writes", a.Buffer, a.last, out.Buffer, out.first)
		}
	}
	if len(borrowed) < layers {
		t.Errorf("only %d of %d temporaries borrow", len(borrowed), 2*layers)
	}
}
