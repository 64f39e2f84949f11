package staging

import (
	"syscall"
	"testing"
)

func TestOnlyGoMemoryIsPinned(t *testing.T) {
	mapped, err := syscall.Mmap(-1, 0, 1<<20, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	if own := make([]byte, 1<<20); !collected(&own[100]) || collected(&mapped[0]) {
		t.Errorf("collected is %t for a slice and %t for a mapping", collected(&own[100]), collected(&mapped[0]))
	}
	if err := syscall.Munmap(mapped); err != nil {
		t.Fatal(err)
	}
}
