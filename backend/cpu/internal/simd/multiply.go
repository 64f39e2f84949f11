package simd

import (
	"math/bits"
	"unsafe"
)

// StripRows is the number of rows that the main kernel of Multiply holds in registers.
const StripRows = 6

const maxVectors = 4

// Left is the left operand of a product. Element (i, k) lies Rows[i]+Depth[k]
// bytes from At. Kernels broadcast it an element at a time, so it can have any
// layout, the overlapping windows of a convolution included, and is never packed.
type Left struct {
	At          unsafe.Pointer
	Rows, Depth []int
}

// strip multiplies a few rows of a Left by consecutive panels of b, each a fixed
// number of vectors wide, and stores the results side by side in c, or adds them if add is 1.
type strip func(panels, k int, a unsafe.Pointer, rows, depth *int, b, c Operand, add int, hints *Hint, count int)

// Hint names rows that will soon be needed. Kernels prefetch a panel's width of
// them with each panel, so that memory is busy while the processor multiplies.
// A hint may point anywhere.
type Hint struct {
	ahead uintptr // from the first element of a strip of c
	row   int
}

// NewHint names rows from at on, to be fetched in step with those of c.
func NewHint(c Operand, at unsafe.Pointer, offset, row int) Hint {
	return Hint{uintptr(at) + uintptr(offset) - uintptr(c.At), row}
}

// PanelBytes is the size of one row of a panel.
func (s *Set) PanelBytes() int { return s.Panel * s.Bytes() }

// Multiply sets c, whose rows are the given number of vectors long, to a·b, or
// adds a·b to it. The rows of b lie b.Row bytes apart, and are cut into panels
// of s.Panel vectors that lie b.Step bytes apart. So a packed b has
// Row = PanelBytes, and a row-major one has Step = PanelBytes.
//
// Every kernel sums an element in the order of k, starting from zero, so its
// value does not depend on how the caller cuts rows and columns. It uses up the hints.
func (s *Set) Multiply(c Operand, vectors int, a Left, b Operand, add bool, hints []Hint) {
	k, depth, adds := len(a.Depth), &a.Depth[0], 0
	if add {
		adds = 1
	}
	for i := 0; i < len(a.Rows); {
		rows := stripHeight[min(len(a.Rows)-i, StripRows)]
		kernels, right, out, width := &s.multiply[rows], b, c.Down(i), s.Panel
		if kernels[maxVectors] != nil && b.Step == s.PanelBytes() {
			// A short strip needs more columns to hide the latency of its sums.
			width, right.Step = maxVectors, maxVectors*s.Bytes()
		}
		shift := bits.TrailingZeros(uint(width))
		panels, rest := vectors>>shift, vectors&(width-1)
		if panels > 0 {
			kernels[width](panels, k, a.At, &a.Rows[i], depth, right, out, adds, unsafe.SliceData(hints), len(hints))
		}
		if rest > 0 {
			right.At = unsafe.Add(right.At, panels*right.Step)
			out.At = unsafe.Add(out.At, panels*width*s.Bytes())
			kernels[rest](1, k, a.At, &a.Rows[i], depth, right, out, adds, unsafe.SliceData(hints), len(hints))
		}
		for n := range hints {
			hints[n].ahead += uintptr(rows * (hints[n].row - c.Row))
		}
		i += rows
	}
}

// stripHeight gives the tallest kernel that fits a number of rows.
var stripHeight = [StripRows + 1]int{0, 1, 2, 2, 4, 4, 6}
