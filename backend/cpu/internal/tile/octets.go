package tile

import "unsafe"

// octets returns the movers of an 8-bit floating-point type.
func octets[T float](widen func(uint8) float32, narrow func(float32) uint8) (load, store mover) {
	var table [256]T
	for b := range table {
		table[b] = T(widen(uint8(b)))
	}
	// Both follow the bytes through memory: the tile is in cache, whichever way it is walked.
	load = func(dst, src grid, rows, cols int) {
		if src.row == 1 && rows > 1 {
			dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
		}
		for i := range rows {
			to, from := dst.element(i, 0), src.element(i, 0)
			for j, t, f := 0, 0, 0; j < cols; j, t, f = j+1, t+dst.col, f+src.col {
				*(*T)(unsafe.Add(to, t)) = table[*(*uint8)(unsafe.Add(from, f))]
			}
		}
	}
	store = func(dst, src grid, rows, cols int) {
		if dst.row == 1 && rows > 1 {
			dst, src, rows, cols = dst.transposed(), src.transposed(), cols, rows
		}
		for i := range rows {
			to, from := dst.element(i, 0), src.element(i, 0)
			for j, t, f := 0, 0, 0; j < cols; j, t, f = j+1, t+dst.col, f+src.col {
				*(*uint8)(unsafe.Add(to, t)) = narrow(float32(*(*T)(unsafe.Add(from, f))))
			}
		}
	}
	return load, store
}
