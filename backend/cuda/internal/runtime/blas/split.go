package blas

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The library's fast kernels need lines that start on a vector's boundary and hold whole vectors, so padding alone
// gains nothing. A large GEMM is therefore split into a body of whole vectors and thin tails, which slow kernels take.

const (
	vectorBytes = 16
	// splitMultiplies is the work that pays for more launches. A side below splitSide takes as long as one of that length.
	splitMultiplies, splitSide = 1 << 27, 64
)

func (l matrixLayout) aligned() bool {
	return (l.alignment|l.leading*l.dtype.Size())%vectorBytes == 0
}

// depth is the length of op(l)'s rows.
func (l matrixLayout) depth() int {
	if l.transposed {
		return l.rows
	}
	return l.cols
}

func splits(a, b matrixLayout, tf32 bool, batch, m, n int) bool {
	return (a.dtype.Size() == 2 || tf32) && a.aligned() && b.aligned() && batch*max(m, splitSide)*max(n, splitSide)*a.depth() >= splitMultiplies
}

func (p Problem) splits() bool { return splits(p.a, p.b, p.tf32, p.batch, p.d.rows, p.d.cols) }

// Splits reports whether the library's fast kernels do nearly all of p's multiplying, even if its sizes are odd.
func Splits(p *plan.GEMM) bool {
	a, okA := operand{p.A, p.M, p.K}.eitherWay()
	b, okB := operand{p.B, p.K, p.N}.eitherWay()
	return okA && okB && splits(a, b, p.TF32, p.Batch, p.M, p.N)
}

// staged returns c with an aligned result in scratch memory and nothing added, if its own result would slow it down.
func (c Call) staged() (Call, bool) {
	if !c.splits() || c.d.aligned() || c.d.cols == 1 && c.batch == 1 && c.d.alignment%vectorBytes == 0 {
		return c, false
	}
	unit := plan.Align / c.d.dtype.Size()
	c.d.leading = (c.d.rows + unit - 1) / unit * unit
	c.D, c.C, c.d.batchStride, c.d.alignment = kernel.Pointer{}, kernel.Pointer{}, c.d.leading*c.d.cols, plan.Align
	return c, true
}

// Scratch is the bytes of scratch memory that c needs.
func (c Call) Scratch() int {
	if s, ok := c.staged(); ok {
		return s.batch * s.d.batchStride * s.d.dtype.Size()
	}
	return 0
}

// part is one call of the library.
type part struct {
	Call
	adds bool // C counts, though it may be in scratch memory
}

// parts lists calls that do what c does, in order.
func (c Call) parts() []part {
	rest := part{c, c.C.Buffer != nil}
	if !c.splits() {
		return []part{rest}
	}
	var all []part
	unit := vectorBytes / c.a.dtype.Size()
	m, n, k := c.d.rows, c.d.cols, c.a.depth()
	if body := m / unit * unit; body > 0 && body < m {
		all, rest, m = append(all, rest.block(body, m, 0, n, 0, k)), rest.block(0, body, 0, n, 0, k), body
	}
	if body := n / unit * unit; body > 0 && body < n && c.b.transposed {
		all, rest, n = append(all, rest.block(0, m, body, n, 0, k)), rest.block(0, m, 0, body, 0, k), body
	}
	// The tail goes first, so that a 16-bit result is rounded only once at its full size.
	if body := k / unit * unit; body > 0 && body < k && (c.a.transposed || !c.b.transposed) {
		all, rest = append(all, rest.block(0, m, 0, n, body, k)), rest.block(0, m, 0, n, 0, body)
		rest.C, rest.adds = rest.D, true
	}
	return append(all, rest)
}

// block narrows p to ranges of the result's rows and columns, and of K.
func (p part) block(top, bottom, left, right, front, back int) part {
	p.A.Bytes += p.a.narrow(top, bottom, front, back)
	p.B.Bytes += p.b.narrow(front, back, left, right)
	bytes := p.d.narrow(top, bottom, left, right)
	p.C.Bytes, p.D.Bytes = p.C.Bytes+bytes, p.D.Bytes+bytes
	return p
}

// narrow keeps ranges of op(l)'s rows and columns, and returns the bytes by which its start moves.
func (l *matrixLayout) narrow(top, bottom, left, right int) int {
	if l.transposed {
		top, bottom, left, right = left, right, top, bottom
	}
	bytes := (top + left*l.leading) * l.dtype.Size()
	bits := bytes | l.alignment
	l.rows, l.cols, l.alignment = bottom-top, right-left, bits&-bits
	return bytes
}
