package simd

import (
	"math/bits"
	"unsafe"
)

// StripRows is the number of rows that the main kernel of Multiply holds in registers.
const StripRows = 6

const maxVectors = 4

// Left is the left operand of a GEMM. Element (i, k) lies Rows[i]+Depth[k]
// bytes from At. Kernels broadcast it an element at a time, so it can have any
// layout, the overlapping windows of a convolution included, and is never packed.
type Left struct {
	At          unsafe.Pointer
	Rows, Depth []int
}

// strip multiplies a few rows of a Left by consecutive panels of b, each a fixed
// number of vectors wide, and stores the results side by side in c, or adds them
// if add is 1. Here b.Step leads from the end of a panel's k rows to the next panel.
type strip func(panels int, legs *leg, a unsafe.Pointer, rows, depth *int, b, c Operand, add int)

// leg is a stretch of k, before which a kernel prefetches a panel's width of
// memory. A leg of depth 0 ends the list.
type leg struct {
	depth int
	ahead uintptr // from the panel's first element of c; it may point anywhere
}

// Multiplier is one thread's means of multiplying.
type Multiplier struct {
	hints [maxHints]struct {
		at  uintptr
		row int
	}
	count int
	legs  [maxHints*StripRows + 1]leg
}

const maxHints = 6

// Hint makes the next Multiply prefetch rows from at+offset on, as many and as
// long as those of its c. Memory is then busy while the processor multiplies.
// It reports whether there was room for another hint.
func (m *Multiplier) Hint(at unsafe.Pointer, offset, row int) bool {
	if m.count == maxHints {
		return false
	}
	m.hints[m.count].at, m.hints[m.count].row = uintptr(at)+uintptr(offset), row
	m.count++
	return true
}

// spread cuts k into a leg for each hinted row of a strip. Prefetches that came
// all at once would fill the queue of misses, and stall the kernel's own loads.
func (m *Multiplier) spread(k, first, rows int, c unsafe.Pointer) {
	n, depth := 0, k/(m.count*rows)
	for _, h := range m.hints[:m.count] {
		for i := first; i < first+rows; i++ {
			m.legs[n] = leg{depth, h.at + uintptr(i*h.row) - uintptr(c)}
			n++
		}
	}
	m.legs[n-1].depth, m.legs[n].depth = k-(n-1)*depth, 0
}

// PanelBytes is the size of one row of a panel.
func (s *Set) PanelBytes() int { return s.Panel * s.Bytes() }

// Multiply sets c, whose rows are the given number of vectors long, to a·b, or
// adds a·b to it. The rows of b lie b.Row bytes apart, and are cut into panels
// of s.Panel vectors that lie b.Step bytes apart. So a packed b has
// Row = PanelBytes, and a row-major one has Step = PanelBytes.
//
// Every kernel sums an element in the order of k, starting from zero, so its
// value does not depend on how the caller cuts rows and columns.
func (m *Multiplier) Multiply(s *Set, c Operand, vectors int, a Left, b Operand, add bool) {
	k, depth, adds := len(a.Depth), &a.Depth[0], 0
	if add {
		adds = 1
	}
	// Legs shorter than this would cost more than they save.
	if m.count = min(m.count, k/(4*StripRows)); m.count == 0 {
		m.legs[0], m.legs[1].depth = leg{depth: k}, 0
	}
	for i := 0; i < len(a.Rows); {
		rows := stripHeight[min(len(a.Rows)-i, StripRows)]
		kernels, out, width, step := &s.multiply[rows], c.Down(i), s.Panel, b.Step
		if kernels[maxVectors] != nil && step == s.PanelBytes() {
			// A short strip needs more columns to hide the latency of its sums.
			width, step = maxVectors, maxVectors*s.Bytes()
		}
		if m.count > 0 {
			m.spread(k, i, rows, out.At)
		}
		panels, rest := vectors>>bits.TrailingZeros(uint(width)), vectors&(width-1)
		if panels > 0 {
			kernels[width](panels, &m.legs[0], a.At, &a.Rows[i], depth, Operand{b.At, b.Row, step - k*b.Row}, out, adds)
		}
		if rest > 0 {
			out.At = unsafe.Add(out.At, panels*width*s.Bytes())
			kernels[rest](1, &m.legs[0], a.At, &a.Rows[i], depth, Operand{At: unsafe.Add(b.At, panels*step), Row: b.Row}, out, adds)
		}
		i += rows
	}
	m.count = 0
}

// stripHeight gives the tallest kernel that fits a number of rows.
var stripHeight = [StripRows + 1]int{0, 1, 2, 2, 4, 4, 6}
