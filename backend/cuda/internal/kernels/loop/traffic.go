package loop

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// stream is a view that carries a large part of a loop's memory traffic. The
// others, such as a bias, stay in cache however they are read.
type stream struct {
	plan.View
	stored bool
}

func (s stream) size() int { return s.Buffer.DType.Size() }

// distinct counts the elements that the view visits, broadcasts apart.
func (s stream) distinct() int { return s.Rows.Distinct() * s.Cols.Distinct() }

// traffic lists a loop's streams, the one with the most bytes first.
type traffic []stream

func trafficOf(l *plan.Loop) traffic {
	var all traffic
	for _, in := range l.Instrs {
		if in.Kind == plan.Load {
			all = append(all, stream{View: in.View})
		}
	}
	for _, s := range l.Stores {
		if s.Kind == plan.Each {
			all = append(all, stream{s.View, true})
		}
	}
	most := 0
	for _, s := range all {
		most = max(most, s.distinct())
	}
	all = slices.DeleteFunc(all, func(s stream) bool { return s.distinct()*4 <= most })
	slices.SortStableFunc(all, func(a, b stream) int { return cmp.Compare(b.distinct()*b.size(), a.distinct()*a.size()) })
	return all
}

// innermost is the last mode of d, with the magnitude of its stride.
func innermost(d layout.Layout) layout.Mode {
	last := d.Inner()
	return layout.Mode{Size: last.Size, Stride: max(last.Stride, -last.Stride)}
}

// Width is the number of columns that a thread of l should handle at once.
func Width(l *plan.Loop) int {
	t, limit, longest := trafficOf(l), 2*codegen.VectorBytes/l.Compute.Size(), 1
	for _, s := range t {
		limit, longest = min(limit, codegen.VectorBytes/s.size()), max(longest, codegen.Run(s.View, codegen.VectorBytes))
	}
	width := min(limit, longest)
	for _, s := range slices.Concat(t, t) { // a later stream may leave an earlier one too narrow to shift
		// The cache merges the pieces of a narrow load, but not those of a store.
		if s.stored && innermost(s.Cols).Stride == 1 {
			width = codegen.StoreWidth(s.View, width)
		}
	}
	return width
}

// Across reports whether neighbouring threads should take neighbouring rows of
// l, since those lie closer together in memory than its columns let them.
func Across(l *plan.Loop) bool {
	t := trafficOf(l)
	if len(t) == 0 {
		return false
	}
	row, col := innermost(t[0].Rows), innermost(t[0].Cols)
	close := row.Stride > 0 && row.Stride*t[0].size() <= codegen.VectorBytes
	return close && (col.Stride != 1 || col.Size*t[0].size() < arch.SectorBytes)
}

// packsInFlight is how many packs a thread should load at once, at most limit.
func (t traffic) packsInFlight(width, limit int, gpu arch.Arch) int {
	bytes := 0
	for _, s := range t {
		if !s.stored {
			bytes += width * s.size()
		}
	}
	if bytes == 0 {
		return 1
	}
	return min(codegen.CeilPow2(codegen.CeilDiv(gpu.Loop.FlightBytes, bytes)), limit)
}

// sectorLanes is the number of packs that fill a sector of the largest stream.
func (t traffic) sectorLanes(width int) int {
	if len(t) == 0 {
		return 1
	}
	return min(arch.SectorBytes/(width*t[0].size()), 8)
}

// alignedBytes is the size of an element of each stream whose packs are aligned vectors.
func (t traffic) alignedBytes() (bytes int) {
	for _, s := range t {
		if codegen.Run(s.View, codegen.VectorBytes)*s.size() >= codegen.VectorBytes {
			bytes += s.size()
		}
	}
	return bytes
}

// largestLoad is nil if no stream is read.
func (t traffic) largestLoad() *stream {
	if i := slices.IndexFunc(t, func(s stream) bool { return !s.stored }); i >= 0 {
		return &t[i]
	}
	return nil
}
