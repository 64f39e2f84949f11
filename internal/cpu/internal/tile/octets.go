package tile

import (
	"math"
	"sync"
	"unsafe"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// octet converts an 8-bit floating-point type by tables.
type octet struct {
	wide [256]float32
	// narrow is indexed by the leading bits of a float32, the last of which also stands for all that
	// follow it. That leaves the bit that decides a rounding, and whether there is a tie.
	narrow [1 << (32 - trailingBits)]uint8
}

const trailingBits = 18

var octets = map[graph.DType]func() *octet{
	graph.E4M3: tabulate(mem.FromE4M3, mem.ToE4M3),
	graph.E5M2: tabulate(mem.FromE5M2, mem.ToE5M2),
	graph.E8M0: tabulate(mem.FromE8M0, mem.ToE8M0),
}

func tabulate(widen func(uint8) float32, narrow func(float32) uint8) func() *octet {
	return sync.OnceValue(func() *octet {
		o := new(octet)
		for b := range o.wide {
			o.wide[b] = widen(uint8(b))
		}
		for i := range o.narrow {
			o.narrow[i] = narrow(math.Float32frombits(uint32(i) << trailingBits))
		}
		return o
	})
}

// octetMovers follow the bytes through memory: the tile is in cache, whichever way it is walked.
func octetMovers[T float](o *octet) (load, store mover) {
	load = func(dst, src grid, rows, cols int) {
		if src.row == 1 && rows > 1 {
			dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
		}
		for i := range rows {
			to, from := dst.element(i, 0), src.element(i, 0)
			for j, t, f := 0, 0, 0; j < cols; j, t, f = j+1, t+dst.col, f+src.col {
				*(*T)(unsafe.Add(to, t)) = T(o.wide[*(*uint8)(unsafe.Add(from, f))])
			}
		}
	}
	store = func(dst, src grid, rows, cols int) {
		const trailing = 1<<trailingBits - 1
		if dst.row == 1 && rows > 1 {
			dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
		}
		for i := range rows {
			to, from := dst.element(i, 0), src.element(i, 0)
			for j, t, f := 0, 0, 0; j < cols; j, t, f = j+1, t+dst.col, f+src.col {
				bits := math.Float32bits(float32(*(*T)(unsafe.Add(from, f))))
				*(*uint8)(unsafe.Add(to, t)) = o.narrow[(bits|(bits&trailing+trailing))>>trailingBits]
			}
		}
	}
	return load, store
}
