package resident

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// mark fills host memory whose value is elsewhere. It is a signalling NaN, so a read through a retained pointer
// is plainly wrong, any write shows, even of the value that was there before, and so does arithmetic, which quiets it.
type mark[T uint32 | uint64] struct {
	bits T
	// loose are the bits that arithmetic may set: the sign, and the quiet bit.
	loose T
}

var (
	mark32 = mark[uint32]{0x7fa0dead, 1<<31 | 1<<22}
	mark64 = mark[uint64]{0x7ff4dead_deaddead, 1<<63 | 1<<51}
)

var errComputedFromMarks = errors.New("the program changed a tensor by arithmetic on its elements while those were only on the device, " +
	"so the change was undone: call Download first, or change it through the node's Value()")

// marker is a mark of either size.
type marker interface {
	fill(data []byte)
	all(data []byte) bool
	starts(data []byte) bool
	replace(dst, src []byte) (untouched bool, err error)
}

func markOf(d graph.DType) marker {
	if d == graph.F64 {
		return &mark64
	}
	return &mark32
}

func (m *mark[T]) fill(data []byte) {
	words := mem.As[T](data)
	inChunks(len(words), func(first, end int) {
		part := words[first:end]
		part[0] = m.bits
		for done := 1; done < len(part); done *= 2 {
			copy(part[done:], part[:done])
		}
	})
}

func (m *mark[T]) starts(data []byte) bool { return mem.As[T](data)[0] == m.bits }

func (m *mark[T]) all(data []byte) bool {
	words, bits := mem.As[T](data), m.bits
	var written atomic.Bool
	inChunks(len(words), func(first, end int) {
		if slices.ContainsFunc(words[first:end], func(w T) bool { return w != bits }) {
			written.Store(true)
		}
	})
	return !written.Load()
}

// replace copies into dst the elements of src where it has marks, or what arithmetic made of them, which is an error.
func (m *mark[T]) replace(dst, src []byte) (untouched bool, err error) {
	to, from, bits, loose := mem.As[T](dst), mem.As[T](src), m.bits, m.loose
	var written, computed atomic.Bool
	inChunks(len(to), func(first, end int) {
		kept, changed := false, T(0)
		for i := first; i < end; i++ {
			if to[i]&^loose == bits {
				changed, to[i] = changed|to[i]&loose, from[i]
			} else {
				kept = true
			}
		}
		if kept {
			written.Store(true)
		}
		if changed != 0 {
			computed.Store(true)
		}
	})
	if computed.Load() {
		err = errComputedFromMarks
	}
	return !written.Load(), err
}
