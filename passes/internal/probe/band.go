package probe

import (
	"bytes"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/passes/internal/view"
)

const (
	// Hides is the weakest fill that counts as hiding a key. A weaker one could be outweighed by a score.
	Hides = -1e8
	// Underflows is how far below its row's best a score must lie to get no weight, with room to spare.
	Underflows = -1e4
	// level is how far below a mask's maximum a key may lie and still outweigh hidden ones.
	level = 1e3
)

// Band describes an additive mask that is 0 where Lo <= key-query <= Hi, and hides every other key.
type Band struct {
	Lo, Hi int
	Finite bool // some hidden key is not -Inf, and counts in a row that sees no other
}

type banded struct {
	Band
	ok bool
}

// matrices is a field whose last two axes are queries and keys.
type matrices struct {
	field
	batch         layout.Layout // without repeats
	queries, keys int
	row, col      int     // strides
	hides         float64 // the weakest fill that hides a key
}

func (o *Oracle) matrices(mask *graph.Value) (m matrices, ok bool) {
	m = matrices{queries: mask.Dim(-2), keys: mask.Dim(-1)}
	if m.field, ok = o.trace(mask); !ok {
		return m, false
	}
	axes, ok := m.Modes.Axes(graph.Shape{mask.Len() / m.queries / m.keys, m.queries, m.keys})
	if !ok || len(axes[1]) > 1 || len(axes[2]) > 1 {
		return m, false
	}
	m.batch = slices.DeleteFunc(slices.Clone(axes[0]), func(mode layout.Mode) bool { return mode.Stride == 0 })
	m.row, _ = axes[1].Stride()
	m.col, _ = axes[2].Stride()
	return m, true
}

func (m matrices) String() string { return fmt.Sprint(m.field, m.queries, m.keys, m.hides) }

// Band reports whether every matrix of mask is the same band. A finite
// fill hides a key if it is at most hides.
// A guard holds as long as that band stays the same.
func (o *Oracle) Band(mask *graph.Value, hides float64) (Band, bool) {
	m, ok := o.matrices(mask)
	if !ok {
		return Band{}, false
	}
	m.hides = hides
	var found banded
	switch m.leaf.Node.Op {
	case graph.Band:
		found = m.ofBandOp()
	case graph.Input, graph.Const:
		// One query's input mask is no larger than a key, and moves on with each token that is decoded.
		if m.queries > 1 || m.leaf.Node.Op == graph.Const {
			found = o.bands.ask(o, m.leaf, m.String(), m.scan)
		}
	default:
		q := question{constant: m.leaf, text: m.String()}
		if found, ok = o.bands[q]; !ok {
			if t, constant := computed(m.leaf); constant {
				found = m.scan(t)
			}
			o.bands[q] = found
		}
	}
	return found.Band, found.ok
}

// cell is what an element of a mask does to its key.
type cell uint8

const (
	visible cell = iota
	hidden
	hiddenFinitely
	biased
)

func (m matrices) classify(x float64) cell {
	switch x = m.apply(x); {
	case x == 0:
		return visible
	case math.IsInf(x, -1):
		return hidden
	case x <= m.hides:
		return hiddenFinitely
	}
	return biased
}

// edges returns the band that the first column and row of a matrix describe.
func (m matrices) edges(start int, at func(i int) float64) banded {
	b := banded{Band{Lo: m.keys, Hi: -m.queries}, true}
	for d := 1 - m.queries; d < m.keys; d++ {
		switch c := m.classify(at(start + max(-d, 0)*m.row + max(d, 0)*m.col)); {
		case c == biased, c == visible && b.Lo <= b.Hi && b.Hi != d-1:
			return banded{}
		case c == visible:
			b.Lo, b.Hi = min(b.Lo, d), d
		case c == hiddenFinitely:
			b.Finite = true
		}
	}
	if b.Lo > b.Hi {
		return banded{}
	}
	return b
}

// ofBandOp handles a view of a graph.Band, whose diagonals stay diagonals in any block of it, transposed or not.
func (m matrices) ofBandOp() banded {
	n, width := m.leaf.Node, m.leaf.Dim(1)
	block := func(rows, down, cols, across int) bool {
		return (rows == 1 || down == width) && (cols == 1 || across == 1) && m.Offset%width+cols <= width
	}
	if len(m.batch) > 0 || !block(m.queries, m.row, m.keys, m.col) && !block(m.keys, m.col, m.queries, m.row) {
		return banded{}
	}
	lo, hi := n.Window.Bounds(m.leaf.Dim(0), width)
	return m.edges(m.Offset, func(i int) float64 {
		if d := i%width - i/width; d < lo || d > hi {
			return n.Value
		}
		return 0
	})
}

// scan finds the band in a tensor. It runs before every run whose mask is an
// input, so it leaves nearly all of the work to memory comparisons.
func (m matrices) scan(t graph.Tensor) banded {
	all := m.edges(m.Offset, t.At)
	for i := 1; i < m.batch.Len() && all.ok; i++ {
		b := m.edges(m.Offset+m.batch.At(i), t.At)
		all.ok, all.Finite = b.ok && b.Lo == all.Lo && b.Hi == all.Hi, all.Finite || b.Finite
	}
	if !all.ok {
		return banded{}
	}
	if m.row == 1 { // a transposed mask has the same diagonals, and its lines are contiguous
		m.queries, m.keys, m.row, m.col = m.keys, m.queries, m.col, m.row
	}
	var broken, finite atomic.Bool
	inParallel(m.batch.Len()*(m.queries-1), m.keys*t.DType.Size(), func(first, end int) {
		for i := first; i < end && !broken.Load(); i++ {
			above := m.Offset + m.batch.At(i/(m.queries-1)) + i%(m.queries-1)*m.row
			same, anyFinite := m.shifted(t, above)
			if !same {
				broken.Store(true)
			}
			if anyFinite {
				finite.Store(true)
			}
		}
	})
	if broken.Load() {
		return banded{}
	}
	all.Finite = all.Finite || finite.Load()
	return all
}

// shifted reports whether the row after the one at the given index hides the
// same keys, moved by one, and whether it brings in a finite fill.
func (m matrices) shifted(t graph.Tensor, above int) (same, finite bool) {
	below, size := above+m.row+m.col, t.DType.Size()
	if n := (m.keys - 1) * size; m.col == 1 && bytes.Equal(t.Bytes[above*size:][:n], t.Bytes[below*size:][:n]) {
		return true, false
	}
	for j := range m.keys - 1 {
		x, y := t.At(above+j*m.col), t.At(below+j*m.col)
		if x == y {
			continue
		}
		c := m.classify(y)
		if c == biased || (c == visible) != (m.classify(x) == visible) {
			return false, false
		}
		finite = finite || c == hiddenFinitely
	}
	return true, finite
}

// inParallel shares out the items [0, n), each of the given size in bytes.
func inParallel(n, size int, work func(first, end int)) {
	const worthAThread = 1 << 21
	parts := min(runtime.GOMAXPROCS(0), 1+n/(1+worthAThread/size))
	var wg sync.WaitGroup
	for p := 1; p < parts; p++ {
		wg.Go(func() { work(p*n/parts, (p+1)*n/parts) })
	}
	work(0, n/parts)
	wg.Wait()
}

// LeavesOpen reports whether mask leaves each query a key inside the band that
// is close to the mask's maximum, and so outweighs the keys outside.
func (o *Oracle) LeavesOpen(mask *graph.Value, band Band) bool {
	m, ok := o.matrices(mask)
	return ok && o.flags.ask(o, m.leaf, fmt.Sprint(m, " open in ", band.Lo, band.Hi), func(t graph.Tensor) bool {
		top := math.Inf(-1)
		for i := range t.Len() {
			top = max(top, m.apply(t.At(i)))
		}
		for row := range m.batch.Len() * m.queries {
			i := row % m.queries
			start := m.Offset + m.batch.At(row/m.queries) + i*m.row
			j, first := min(i+band.Hi, m.keys-1), max(i+band.Lo, 0)
			for j >= first && !(top-m.apply(t.At(start+j*m.col)) <= level) {
				j--
			}
			if j < first {
				return false
			}
		}
		return true
	})
}

// Declared returns the window of the graph.Band that mask repeats, or nil.
func Declared(mask *graph.Value) *graph.Window {
	base, _ := view.Peel(mask, view.Repetitions)
	if base.Node.Op != graph.Band {
		return nil
	}
	return base.Node.Window
}
