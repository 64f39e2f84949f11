package cpu

import (
	"os"
	"syscall"
	"testing"
)

// fenced returns n bytes that touch an unmapped page at their end, or at their
// start, so that a kernel that strays past that edge faults.
func fenced(t *testing.T, n int, atEnd bool) []byte {
	t.Helper()
	page := os.Getpagesize()
	size := (n + page - 1) / page * page
	all, err := syscall.Mmap(-1, 0, size+2*page, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	must(t, err)
	t.Cleanup(func() { must(t, syscall.Munmap(all)) })
	open := all[page : page+size]
	must(t, syscall.Mprotect(open, syscall.PROT_READ|syscall.PROT_WRITE))
	if atEnd {
		return open[size-n:]
	}
	return open[:n]
}
