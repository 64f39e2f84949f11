package tile

import (
	"math/bits"
	"unsafe"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
)

// grid addresses elements by two strides, in bytes.
type grid struct {
	at       unsafe.Pointer
	row, col int
}

func (g grid) element(i, j int) unsafe.Pointer { return unsafe.Add(g.at, i*g.row+j*g.col) }
func (g grid) moved(bytes int) grid            { return grid{unsafe.Add(g.at, bytes), g.row, g.col} }
func (g grid) transposed() grid                { return grid{g.at, g.col, g.row} }

// mover copies a block of elements. It touches no element of dst outside the
// block, and none of src before the block's first or after its last.
type mover func(dst, src grid, rows, cols int)

// Transpose fills rows × cols elements of dst from cols × rows elements of src.
func Transpose(set *simd.Set, dst, src simd.Operand, rows, cols int) {
	copier{set}.move(grid{dst.At, dst.Row, set.Size}, grid{src.At, set.Size, src.Row}, rows, cols)
}

// copier moves elements that need no conversion.
type copier struct{ *simd.Set }

func (c copier) move(dst, src grid, rows, cols int) {
	if cols == 1 || rows > 1 && dst.row == c.Size && dst.col != c.Size {
		dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
	}
	switch {
	case dst.col != c.Size:
		c.scalars(dst, src, rows, cols)
	case src.col == c.Size:
		c.rows(dst, src, rows, cols)
	case src.col == 0 && cols >= c.Lanes:
		c.cover(c.Splat, dst, src, rows, cols)
	case src.row == c.Size && min(rows, cols) >= c.Block:
		c.transpose(dst, src, rows, cols)
	case src.col == 2*c.Size:
		if rows == 1 {
			src.row = cols * src.col // a single row has any stride
		}
		c.evens(dst, src, rows, cols)
	default:
		c.scalars(dst, src, rows, cols)
	}
}

// cover runs a kernel over rows of at least one vector. A last vector overlaps
// the one before, in place of a partial one.
func (c copier) cover(kernel simd.Move, dst, src grid, rows, cols int) {
	whole, step := c.Vectors(cols+1)-1, c.Bytes()
	kernel(rows, whole, simd.Operand{At: dst.at, Row: dst.row, Step: step}, simd.Operand{At: src.at, Row: src.row, Step: step})
	if j := cols - c.Lanes; whole*c.Lanes < cols {
		kernel(rows, 1, simd.Operand{At: dst.element(0, j), Row: dst.row}, simd.Operand{At: src.element(0, j), Row: src.row})
	}
}

func (c copier) rows(dst, src grid, rows, cols int) {
	bytes := cols * c.Size
	if dst.row == bytes && src.row == bytes {
		rows, cols, bytes = 1, rows*cols, rows*bytes
	}
	switch {
	case cols >= c.Lanes && c.Lanes > 1:
		c.cover(c.Copy, dst, src, rows, cols)
	case bytes > 64:
		for i := range rows {
			copy(unsafe.Slice((*byte)(dst.element(i, 0)), bytes), unsafe.Slice((*byte)(src.element(i, 0)), bytes))
		}
	case bytes >= 32:
		copyEnds[[32]byte](dst, src, rows, bytes)
	case bytes >= 16:
		copyEnds[[16]byte](dst, src, rows, bytes)
	case bytes >= 8:
		copyEnds[[8]byte](dst, src, rows, bytes)
	default:
		copyEnds[[4]byte](dst, src, rows, bytes)
	}
}

// copyEnds copies rows that are between one and two Chunks long.
func copyEnds[Chunk [4]byte | [8]byte | [16]byte | [32]byte](dst, src grid, rows, bytes int) {
	var chunk Chunk
	last := bytes - len(chunk)
	for i := range rows {
		to, from := dst.element(i, 0), src.element(i, 0)
		head, tail := *(*Chunk)(from), *(*Chunk)(unsafe.Add(from, last))
		*(*Chunk)(to), *(*Chunk)(unsafe.Add(to, last)) = head, tail
	}
}

// transpose fills contiguous rows from contiguous columns. Blocks at the edges
// overlap their neighbours.
func (c copier) transpose(dst, src grid, rows, cols int) {
	whole := rows / c.Block
	strip := func(i, j, blocks int) {
		c.Transpose(1, blocks, simd.Operand{At: dst.element(i, j), Row: dst.row}, simd.Operand{At: src.element(i, j), Row: src.col})
	}
	for j := 0; j < cols; j += c.Block {
		j := min(j, cols-c.Block)
		strip(0, j, whole)
		if whole*c.Block < rows {
			strip(rows-c.Block, j, 1)
		}
	}
}

// evens copies a source whose stride is two elements. The kernel reads past
// each row, so the ends of the rows that lie highest in memory are left to Go.
func (c copier) evens(dst, src grid, rows, cols int) {
	part := func(i, height, j, blocks int) {
		if height > 0 && blocks > 0 {
			c.Evens(height, blocks, simd.Operand{At: dst.element(i, j), Row: dst.row}, simd.Operand{At: src.element(i, j), Row: src.row})
		}
	}
	last, whole := rows-1, cols>>bits.TrailingZeros(uint(c.Block))
	switch extra := (whole+1)*c.Block - cols; {
	case extra == c.Block && src.row > 0:
		part(0, last, 0, whole)
		whole--
	case extra <= cols && extra < c.Block && dst.row == cols*c.Size && src.row > 2*extra*c.Size:
		// What a row writes past its end, the next row overwrites.
		part(0, last, 0, whole+1)
	case extra < c.Block && whole > 0 && src.row > 0:
		part(0, last, 0, whole)
		part(0, last, cols-c.Block, 1)
	default:
		c.scalars(dst, src, rows, cols)
		return
	}
	part(last, 1, 0, whole)
	j := whole * c.Block
	c.scalars(grid{dst.element(last, j), 0, dst.col}, grid{src.element(last, j), 0, src.col}, 1, cols-j)
}

func (c copier) scalars(dst, src grid, rows, cols int) {
	if cols < 4 && rows > cols {
		dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
	}
	if c.Size == 4 {
		cast[uint32, uint32](dst, src, rows, cols)
	} else {
		cast[uint64, uint64](dst, src, rows, cols)
	}
}
