package work

import (
	"syscall"
	"unsafe"
)

// adviseHuge asks for huge pages. A refusal costs only speed, so it is ignored.
func adviseHuge(p unsafe.Pointer, bytes int) {
	_ = syscall.Madvise(unsafe.Slice((*byte)(p), bytes), syscall.MADV_HUGEPAGE)
}
