package loop

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// digit is one digit of a loop's index, with its stride in each view.
type digit struct {
	size    int
	strides []int
}

// regridded returns a loop without reductions on the grid that suits vectors:
// columns follow the first store through memory, and are long enough to fill
// them. It returns l itself if the views do not agree on the index's digits.
func regridded(l *plan.Loop, lanes int) *plan.Loop {
	out := Clone(l)
	views := Views(out)
	digits, ok := commonDigits(views)
	if !ok || len(digits) == 0 {
		return l
	}
	slices.SortStableFunc(digits, func(a, b digit) int { return cmp.Compare(abs(b.strides[0]), abs(a.strides[0])) })
	digits = merged(digits)
	lay := func(rows, cols []digit) *plan.Loop {
		for n, v := range views {
			v.Rows, v.Cols = dimsOf(rows, n), dimsOf(cols, n)
		}
		out.Rows, out.Cols = views[0].Rows.Len(), views[0].Cols.Len()
		return out
	}
	if places, window := splitWindow(digits); window != nil {
		return regridded(unrolled(lay(places, window)), lanes)
	}

	// Short columns take in another digit, and a third only to fill half a vector,
	// because tiles move two digits at a time.
	split, across := len(digits)-1, transposedDigit(digits)
	for cols, enough := digits[split].size, 4*lanes; split > across+1 && cols < enough && cols%lanes != 0; enough = lanes / 2 {
		split--
		cols *= digits[split].size
	}
	if across >= 0 {
		d := digits[across]
		digits = slices.Insert(slices.Delete(digits, across, across+1), split-1, d)
	}
	return lay(digits[:split], digits[split:])
}

// splitWindow finds the short digits over which some values are spread, as in
// upsampling and in the gradient of pooling. Unrolling those computes each such
// value once, and moves it in long runs. The window is nil if there is none.
func splitWindow(digits []digit) (places, window []digit) {
	// A view that is the same everywhere says nothing.
	spreads := func(d digit) (views []int) {
		for n, stride := range d.strides {
			if stride == 0 && slices.ContainsFunc(digits, func(other digit) bool { return other.strides[n] != 0 }) {
				views = append(views, n)
			}
		}
		return views
	}
	inner, size := spreads(digits[len(digits)-1]), 1
	for _, d := range digits {
		if slices.Equal(spreads(d), inner) {
			window, size = append(window, d), size*d.size
		} else {
			places = append(places, d)
		}
	}
	if len(inner) == 0 || len(window) < 2 || size > maxUnroll {
		return nil, nil
	}
	return places, window
}

// commonDigits cuts the index wherever any view does.
func commonDigits(views []*plan.View) (digits []digit, ok bool) {
	rest := make([]layout.Layout, len(views))
	for n, v := range views {
		rest[n] = slices.Concat(v.Rows, v.Cols).Coalesce()
	}
	for len(rest) > 0 && len(rest[0]) > 0 {
		d := digit{size: rest[0].Len()}
		for _, dims := range rest {
			d.size = min(d.size, dims[len(dims)-1].Size)
		}
		for n, dims := range rest {
			var inner layout.Layout
			if rest[n], inner, ok = dims.Split(d.size); !ok {
				return nil, false
			}
			d.strides = append(d.strides, inner[0].Stride)
		}
		digits = slices.Insert(digits, 0, d)
	}
	return digits, true
}

// merged joins neighbouring digits that every view lays out as one.
func merged(digits []digit) []digit {
	out := digits[:1]
	for _, d := range digits[1:] {
		last := &out[len(out)-1]
		if slices.EqualFunc(last.strides, d.strides, func(outer, inner int) bool { return outer == d.size*inner }) {
			*last = digit{last.size * d.size, d.strides}
		} else {
			out = append(out, d)
		}
	}
	return out
}

// transposedDigit finds a long digit along which a view is contiguous, given
// that the view is scattered along the innermost digit. It returns -1 for none.
func transposedDigit(digits []digit) int {
	for n, stride := range digits[len(digits)-1].strides {
		if abs(stride) > 2 {
			if i := slices.IndexFunc(digits, func(d digit) bool { return d.strides[n] == 1 && d.size >= 4 }); i >= 0 {
				return i
			}
		}
	}
	return -1
}

// transposes reports whether a view of l is contiguous down its columns only.
func transposes(l *plan.Loop) bool {
	return slices.ContainsFunc(Views(l), func(v *plan.View) bool { return innerStride(v.Rows) == 1 && innerStride(v.Cols) > 2 })
}

func dimsOf(digits []digit, view int) layout.Layout {
	var dims layout.Layout
	for _, d := range digits {
		dims = append(dims, layout.Mode{Size: d.size, Stride: d.strides[view]})
	}
	return dims.Coalesce()
}

// innerStride is the magnitude of the stride of d's fastest digit.
func innerStride(d layout.Layout) int {
	if len(d) == 0 {
		return 0
	}
	return abs(d[len(d)-1].Stride)
}

func abs(n int) int { return max(n, -n) }
