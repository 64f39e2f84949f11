package resident

import (
	"slices"
	"sync/atomic"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mem"
)

// mark fills host memory whose value is elsewhere. It is a NaN as a float32, and twice over as a float64,
// so a read through a retained pointer is plainly wrong, and any write shows, even of the value that was there before.
const mark = 0x7ff8dead

func fillWithMarks(data []byte) {
	words := mem.As[uint32](data)
	inChunks(len(words), func(first, end int) {
		part := words[first:end]
		part[0] = mark
		for done := 1; done < len(part); done *= 2 {
			copy(part[done:], part[:done])
		}
	})
}

func allMarks(data []byte) bool {
	words := mem.As[uint32](data)
	var written atomic.Bool
	inChunks(len(words), func(first, end int) {
		if slices.ContainsFunc(words[first:end], func(w uint32) bool { return w != mark }) {
			written.Store(true)
		}
	})
	return !written.Load()
}

// replaceMarks copies into dst the elements of src where it has marks, and reports whether that was all of them.
func replaceMarks(dst []byte, src graph.Tensor) bool {
	if src.DType == graph.F64 {
		return replace(mem.As[uint64](dst), mem.As[uint64](src.Bytes), mark<<32|mark)
	}
	return replace(mem.As[uint32](dst), mem.As[uint32](src.Bytes), mark)
}

func replace[T uint32 | uint64](dst, src []T, mark T) bool {
	var written atomic.Bool
	inChunks(len(dst), func(first, end int) {
		kept := false
		for i := first; i < end; i++ {
			if dst[i] == mark {
				dst[i] = src[i]
			} else {
				kept = true
			}
		}
		if kept {
			written.Store(true)
		}
	})
	return !written.Load()
}
