package driver

import (
	"errors"
	"unsafe"
)

// pageBytes is what the driver rounds a plain allocation up to, unless that takes at most half of it.
const pageBytes = 2 << 20

// wastesPages reports whether that rounding adds over 3%, as it adds 78% to a float32 matrix of 768 × 768.
func wastesPages(bytes int) bool {
	return bytes > pageBytes/2 && -bytes&(pageBytes-1) > bytes/32
}

// pool packs allocations side by side. It returns pages to the card as they become free.
type pool struct {
	handle uintptr // 0 if the card has no pools
	holds  map[Ptr]bool
}

func newPool(device int) (pool, error) {
	const hasPools, pinned, onDevice = 115, 1, 1
	var supported int32
	if err := call(&api.deviceGetAttribute, uintptr(unsafe.Pointer(&supported)), hasPools, uintptr(device)); err != nil || supported == 0 {
		return pool{}, err
	}
	p, properties := pool{holds: map[Ptr]bool{}}, [22]int32{pinned, 0, onDevice, int32(device)} // CUmemPoolProps
	err := call(&api.memPoolCreate, uintptr(unsafe.Pointer(&p.handle)), uintptr(unsafe.Pointer(&properties)))
	return p, err
}

// alloc takes an idle stream, and waits for it, so that any other may use the memory.
func (p pool) alloc(bytes int, idle Stream) (at Ptr, err error) {
	if err := call(&api.memAllocFromPool, uintptr(unsafe.Pointer(&at)), uintptr(bytes), p.handle, uintptr(idle)); err != nil {
		return 0, err
	}
	p.holds[at] = true
	return at, idle.Synchronize()
}

func (p pool) free(at Ptr, idle Stream) error {
	delete(p.holds, at)
	return errors.Join(call(&api.memFreeAsync, uintptr(at), uintptr(idle)), idle.Synchronize(), call(&api.memPoolTrim, p.handle, 0))
}
