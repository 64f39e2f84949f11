package tile

import (
	"math"
	"unsafe"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Source computes the tiles of an Index, Keep or Uniform instruction, whose
// view gives element numbers in place of addresses.
//
// Random numbers come in blocks, so a tile's are drawn for the whole range of
// numbers that it spans, and then picked out as if from a buffer.
type Source struct {
	plan.Instr
	set        *simd.Set
	rows, cols Axis // in elements
	picker     View // of a range that has been drawn
	bits, span work.Area
	threshold  simd.Operand
}

const (
	maxSpan = 1 << 13 // elements drawn at once
	// spanSlack covers the rounding of a span to groups of blocks and to vectors.
	spanSlack = 16*simd.PhiloxGroup + simd.MaxVectorBytes
)

// NewSource prepares an instruction for tiles of the set's type.
func NewSource(env *work.Env, set *simd.Set, in plan.Instr) *Source {
	s := &Source{Instr: in, set: set, rows: NewAxis(in.View.Rows, 1), cols: NewAxis(in.View.Cols, 1)}
	if in.Kind != plan.Index {
		s.bits, s.span = env.Reserve(4*(maxSpan+spanSlack)), env.Reserve(set.Size*(maxSpan+spanSlack))
		s.picker = View{Rows: NewAxis(in.View.Rows, set.Size), Cols: NewAxis(in.View.Cols, set.Size), Size: set.Size, set: set}
		s.threshold = set.Constant(float64(in.Threshold))
		s.picker.load, _ = movers(set, set.DType)
	}
	return s
}

// Fill computes r into dst, whose rows are contiguous. It writes nothing else.
func (s *Source) Fill(w *work.Worker, dst simd.Operand, r Rect) {
	switch {
	case s.Kind != plan.Index:
		s.random(w, dst, r)
	case s.set.DType == graph.F32:
		fillIndex[float32](s, dst, r)
	case s.set.DType == graph.I32:
		fillIndex[int32](s, dst, r)
	case s.set.DType == graph.I64:
		fillIndex[int64](s, dst, r)
	default:
		fillIndex[float64](s, dst, r)
	}
}

func fillIndex[T number](s *Source, dst simd.Operand, r Rect) {
	for i := range r.Rows {
		row, start := unsafe.Slice((*T)(dst.Down(i).At), r.Cols), s.View.Offset+s.rows.Run(r.Row+i, 1).Offset
		for j := 0; j < r.Cols; {
			run := s.cols.Run(r.Col+j, r.Cols-j)
			for k := range run.Len {
				row[j+k] = T(start + run.Offset + k*run.Stride)
			}
			j += run.Len
		}
	}
}

// random halves r until its numbers lie close enough together to draw them all.
func (s *Source) random(w *work.Worker, dst simd.Operand, r Rect) {
	top, bottom := s.rows.Span(r.Row, r.Rows)
	left, right := s.cols.Span(r.Col, r.Cols)
	first, n := top+left, bottom-top+right-left+1
	switch {
	case n <= min(maxSpan, 4*r.Rows*r.Cols+8*simd.PhiloxGroup):
		s.pick(w, dst, r, first, n)
	case r.Cols == 1 || r.Rows > 1 && bottom-top >= right-left:
		half := r.Rows / 2
		s.random(w, dst, Rect{r.Row, r.Col, half, r.Cols})
		s.random(w, dst.Down(half), Rect{r.Row + half, r.Col, r.Rows - half, r.Cols})
	default:
		half := r.Cols / 2
		s.random(w, dst, Rect{r.Row, r.Col, r.Rows, half})
		dst.At = unsafe.Add(dst.At, half*s.set.Size)
		s.random(w, dst, Rect{r.Row, r.Col + half, r.Rows, r.Cols - half})
	}
}

// pick draws the n numbers from offset first of the view, and copies r out of them.
func (s *Source) pick(w *work.Worker, dst simd.Operand, r Rect, first, n int) {
	set, span, e := s.set, w.Scratch(s.span), uint64(s.View.Offset+first)
	if s.Kind == plan.Uniform {
		words := unsafe.Slice((*uint32)(s.draw(w, e, n, 4)), n)
		if set.DType == graph.F32 {
			fillUniform(unsafe.Slice((*float32)(span), n), words)
		} else {
			fillUniform(unsafe.Slice((*float64)(span), n), words)
		}
	} else {
		draws := simd.Operand{At: s.draw(w, e, n, 2), Step: 2 * set.Lanes}
		rows, cols := s.rows.Run(r.Row, r.Rows), s.cols.Run(r.Col, r.Cols)
		if rows.Len == r.Rows && rows.Stride >= 0 && cols.Len == r.Cols && cols.Stride == 1 && set.Pad(r.Cols) == r.Cols {
			draws.Row, dst.Step = 2*rows.Stride, set.Bytes()
			set.Keep(r.Rows, set.Vectors(r.Cols), dst, draws, s.threshold, simd.Operand{})
			return
		}
		set.Keep(1, set.Vectors(n), set.Dense(span, n), draws, s.threshold, simd.Operand{})
	}
	s.picker.walk(span, -first*set.Size, grid{dst.At, dst.Row, set.Size}, r, false)
}

func fillUniform[T float](dst []T, words []uint32) {
	for i, word := range words {
		dst[i] = (T(word>>9) + 0.5) * 0x1p-23
	}
}

// draw returns the random bits of n elements from number e on, which take the
// given number of bytes each. Groups of blocks start at multiples of their
// length, so none straddles a carry into the counter's last word.
func (s *Source) draw(w *work.Worker, e uint64, n, bytes int) unsafe.Pointer {
	const groupBytes = 16 * simd.PhiloxGroup
	bits, start := w.Scratch(s.bits), e*uint64(bytes)
	skip := int(start % groupBytes)
	block, groups := start/groupBytes*simd.PhiloxGroup, work.Ceil(skip+n*bytes, groupBytes)
	for done := 0; done < groups; {
		c := counter(w.Random, s.Ordinal, block+uint64(done*simd.PhiloxGroup))
		count := min(groups-done, int((math.MaxUint32-c[2])/simd.PhiloxGroup)+1)
		s.set.Philox(unsafe.Add(bits, done*groupBytes), count, c, uint32(w.Random.Seed), uint32(w.Random.Seed>>32))
		done += count
	}
	return unsafe.Add(bits, skip)
}

// counter is the one that philox.State.Words encrypts.
func counter(s *philox.State, ordinal int, block uint64) [4]uint32 {
	w := s.For(ordinal)
	return [4]uint32{w[2], w[3], uint32(block), uint32(block >> 32)}
}
