package loop

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// mode is one mode of a loop's index, with its stride in each view.
type mode struct {
	size    int
	strides []int
}

// vectorized returns a loop without reductions on the grid that suits vectors:
// columns follow the first store through memory, and are long enough to fill
// them. It returns l itself if the views do not agree on the index's modes.
func vectorized(l *plan.Loop, lanes int) *plan.Loop {
	out := l.Clone()
	views := out.Views()
	modes, ok := commonModes(views)
	if !ok || len(modes) == 0 {
		return l
	}
	slices.SortStableFunc(modes, func(a, b mode) int { return cmp.Compare(abs(b.strides[0]), abs(a.strides[0])) })
	modes = coalesced(modes)
	lay := func(rows, cols []mode) *plan.Loop {
		for n, v := range views {
			v.Rows, v.Cols = layoutOf(rows, n), layoutOf(cols, n)
		}
		out.Rows, out.Cols = views[0].Rows.Len(), views[0].Cols.Len()
		return out
	}
	if places, window := splitWindow(modes); window != nil {
		return vectorized(lay(places, window).Unroll(), lanes)
	}

	// Short columns take in another mode, and a third only to fill half a vector,
	// because tiles move two modes at a time.
	split, across := len(modes)-1, transposedMode(modes)
	for cols, enough := modes[split].size, 4*lanes; split > across+1 && cols < enough && cols%lanes != 0; enough = lanes / 2 {
		split--
		cols *= modes[split].size
	}
	if across >= 0 {
		d := modes[across]
		modes = slices.Insert(slices.Delete(modes, across, across+1), split-1, d)
	}
	return lay(modes[:split], modes[split:])
}

// splitWindow finds the short modes over which some values are spread, as in
// upsampling and in the gradient of pooling. Unrolling those computes each such
// value once, and moves it in long runs. The window is nil if there is none.
func splitWindow(modes []mode) (places, window []mode) {
	// A view that is the same everywhere, or in every window, says nothing.
	distinct := func(n int) int { return layoutOf(modes, n).Distinct() }
	spreads := func(d mode) (views []int) {
		for n, stride := range d.strides {
			if stride == 0 && distinct(n) > maxUnroll {
				views = append(views, n)
			}
		}
		return views
	}
	inner, size := spreads(modes[len(modes)-1]), 1
	for _, d := range modes {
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

// commonModes cuts the index wherever any view does.
func commonModes(views []*plan.View) (modes []mode, ok bool) {
	rest := lists.Map(views, func(v *plan.View) layout.Layout { return layout.Concat(v.Rows, v.Cols) })
	for len(rest) > 0 && len(rest[0]) > 0 {
		d := mode{size: rest[0].Len()}
		for _, l := range rest {
			d.size = min(d.size, l[len(l)-1].Size)
		}
		for n, l := range rest {
			var inner layout.Layout
			if rest[n], inner, ok = l.Split(d.size); !ok {
				return nil, false
			}
			d.strides = append(d.strides, inner[0].Stride)
		}
		modes = slices.Insert(modes, 0, d)
	}
	return modes, true
}

// coalesced joins neighbouring modes that every view lays out as one.
func coalesced(modes []mode) []mode {
	out := modes[:1]
	for _, d := range modes[1:] {
		last := &out[len(out)-1]
		if slices.EqualFunc(last.strides, d.strides, func(outer, inner int) bool { return outer == d.size*inner }) {
			*last = mode{last.size * d.size, d.strides}
		} else {
			out = append(out, d)
		}
	}
	return out
}

// transposedMode finds a long mode along which a view is contiguous, given
// that the view is scattered along the innermost mode. It returns -1 for none.
func transposedMode(modes []mode) int {
	for n, stride := range modes[len(modes)-1].strides {
		if abs(stride) > 2 {
			if i := slices.IndexFunc(modes, func(d mode) bool { return d.strides[n] == 1 && d.size >= 4 }); i >= 0 {
				return i
			}
		}
	}
	return -1
}

// transposes reports whether a view of l is contiguous down its columns only.
func transposes(l *plan.Loop) bool {
	return slices.ContainsFunc(l.Views(), func(v *plan.View) bool { return innerStride(v.Rows) == 1 && innerStride(v.Cols) > 2 })
}

func layoutOf(modes []mode, view int) layout.Layout {
	return layout.Layout(lists.Map(modes, func(d mode) layout.Mode { return layout.Mode{Size: d.size, Stride: d.strides[view]} })).Coalesce()
}

// innerStride is the magnitude of the stride of d's fastest mode.
func innerStride(d layout.Layout) int { return abs(d.Inner().Stride) }

func abs(n int) int { return max(n, -n) }
