package tile

import (
	"github.com/fusegraph/fusegraph/internal/layout"
)

// Axis maps an index to an offset, as layout.Layout does. It has at least one mode.
type Axis layout.Layout

// NewAxis merges d's modes, and multiplies their strides by unit.
func NewAxis(d layout.Layout, unit int) Axis {
	a := Axis(d.Coalesce())
	for i := range a {
		a[i].Stride *= unit
	}
	if len(a) == 0 {
		return Axis{{Size: 1}}
	}
	return a
}

// Inner is the mode that changes fastest.
func (a Axis) Inner() layout.Mode { return a[len(a)-1] }

// Run is consecutive indices whose offsets are evenly spaced.
type Run struct{ Offset, Len, Stride int }

// Run returns the longest run that starts at index i and holds at most n.
func (a Axis) Run(i, n int) Run {
	if len(a) == 1 {
		return Run{i * a[0].Stride, n, a[0].Stride}
	}
	return a.modeRun(i, n)
}

func (a Axis) modeRun(i, n int) Run {
	inner := a.Inner()
	within := i % inner.Size
	offset := layout.Layout(a[:len(a)-1]).At(i/inner.Size) + within*inner.Stride
	return Run{offset, min(n, inner.Size-within), inner.Stride}
}

// Box is like Run, and also says how often the run repeats at an even spacing
// within the n indices.
func (a Axis) Box(i, n int) (run, repeats Run) {
	run = a.Run(i, n)
	if len(a) == 1 || run.Len < a.Inner().Size {
		return run, Run{Len: 1}
	}
	return run, a[:len(a)-1].Run(i/run.Len, n/run.Len)
}

// Fill writes the offsets of the indices from i on.
func (a Axis) Fill(offsets []int, i int) {
	for j := 0; j < len(offsets); {
		run, repeats := a.Box(i+j, len(offsets)-j)
		for range repeats.Len {
			for k := range run.Len {
				offsets[j+k] = run.Offset + k*run.Stride
			}
			run.Offset += repeats.Stride
			j += run.Len
		}
	}
}

// Span returns the least and the greatest offset of n indices from i on.
func (a Axis) Span(i, n int) (lo, hi int) {
	lo = a.Run(i, 1).Offset
	hi = lo
	for end := i + n; i < end; {
		run, repeats := a.Box(i, end-i)
		along, across := (run.Len-1)*run.Stride, (repeats.Len-1)*repeats.Stride
		lo = min(lo, run.Offset+min(0, along)+min(0, across))
		hi = max(hi, run.Offset+max(0, along)+max(0, across))
		i += run.Len * repeats.Len
	}
	return lo, hi
}
