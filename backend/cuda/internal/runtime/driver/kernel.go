package driver

import (
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/dl"
)

// Module is loaded machine code. It lives as long as the process.
type Module uintptr

// Function is a kernel in a module.
type Function uintptr

// Load puts a cubin on the card.
func (c *Context) Load(cubin []byte) (Module, error) {
	c.capturing.Lock()
	defer c.capturing.Unlock()
	var m Module
	err := call(&api.moduleLoad, uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(&cubin[0])))
	return m, err
}

// Function finds an extern "C" kernel.
func (c *Context) Function(m Module, name string) (Function, error) {
	c.capturing.Lock() // this is when a lazily loaded module reaches the card
	defer c.capturing.Unlock()
	var f Function
	err := call(&api.moduleGetFunction, uintptr(unsafe.Pointer(&f)), uintptr(m), uintptr(unsafe.Pointer(dl.CString(name))))
	return f, err
}

// AllowShared sets the most dynamic shared memory that a launch of f may ask for.
func (f Function) AllowShared(bytes int) error {
	const maxDynamicSharedBytes = 8
	return call(&api.funcSetAttribute, uintptr(f), maxDynamicSharedBytes, uintptr(bytes))
}

// Shape says how a kernel is launched.
type Shape struct {
	Grid, Block [3]int // 0 counts as 1
	Cluster     int    // blocks in a cluster, along x; 0 for none
	SharedBytes int
	Dependent   bool // programmatic dependent launch
}

// launchConfig is CUlaunchConfig.
type launchConfig struct {
	grid, block [3]uint32
	sharedBytes uint32
	stream      Stream
	attributes  *[2]launchAttribute
	count       uint32
}

// launchAttribute is CUlaunchAttribute.
type launchAttribute struct {
	id    uint64
	value [16]uint32
}

// Launch queues a kernel. Each of args points to the value of one parameter.
func (s Stream) Launch(f Function, shape Shape, args []unsafe.Pointer) error {
	const clusterDimension, programmaticSerialization = 4, 6
	config := &launchConfig{sharedBytes: uint32(shape.SharedBytes), stream: s, attributes: new([2]launchAttribute)}
	for i := range 3 {
		if shape.Grid[i] >= 1<<31 {
			return fmt.Errorf("a grid of %v blocks is too large", shape.Grid)
		}
		config.grid[i], config.block[i] = uint32(max(shape.Grid[i], 1)), uint32(max(shape.Block[i], 1))
	}
	if shape.Cluster > 1 {
		config.attributes[config.count] = launchAttribute{clusterDimension, [16]uint32{uint32(shape.Cluster), 1, 1}}
		config.count++
	}
	if shape.Dependent {
		config.attributes[config.count] = launchAttribute{programmaticSerialization, [16]uint32{1}}
		config.count++
	}
	return call(&api.launch, uintptr(unsafe.Pointer(config)), uintptr(f), uintptr(unsafe.Pointer(unsafe.SliceData(args))), 0)
}

// TensorMap is an encoded TMA descriptor.
type TensorMap [128]byte

// Tiling describes a tensor for TMA, innermost axis first.
type Tiling struct {
	Base    Ptr
	Elem    uint32 // CUtensorMapDataType
	Sizes   []int
	Strides []int // in bytes, for every axis but the first
	Box     []int
	Swizzle int // 0, 32, 64 or 128 bytes
	// WideLines makes L2 fetch 256 bytes around what it misses, rather than 128.
	WideLines bool
	// Im2Col, if not nil, takes the axes as channels, x, y and images. Box is then channels and pixels.
	Im2Col *Im2Col
}

// Im2Col is the corners of a bounding box, and the steps through it, along x and along y.
type Im2Col struct{ Lower, Upper, Step [2]int }

// Encode makes the descriptor.
func (t Tiling) Encode() (*TensorMap, error) {
	const maxRank, alignment, l2Lines128, l2Lines256 = 5, 64, 2, 3
	rank := len(t.Sizes)
	extents := rank
	if t.Im2Col != nil {
		extents = 2
	}
	if rank < 1 || rank > maxRank || len(t.Box) != extents || len(t.Strides) != rank-1 {
		return nil, fmt.Errorf("tensor map %+v: want 1 to %d sizes, one stride fewer and %d box extents", t, maxRank, extents)
	}
	var sizes, strides [maxRank]uint64
	var box, steps [maxRank]uint32
	for i := range rank {
		sizes[i], steps[i] = uint64(t.Sizes[i]), 1
	}
	for i, extent := range t.Box {
		box[i] = uint32(extent)
	}
	for i, stride := range t.Strides {
		strides[i] = uint64(stride)
	}
	room := make([]byte, len(TensorMap{})+alignment)
	out := (*TensorMap)(room[-uintptr(unsafe.Pointer(&room[0]))%alignment:])
	swizzle := bits.Len(uint(t.Swizzle / 32)) // CUtensorMapSwizzle counts 0, 1, 2, 3
	lines := uintptr(l2Lines128)
	if t.WideLines {
		lines = l2Lines256
	}
	var err error
	if t.Im2Col == nil {
		err = call(&api.encodeTile, uintptr(unsafe.Pointer(out)), uintptr(t.Elem), uintptr(rank), uintptr(t.Base),
			uintptr(unsafe.Pointer(&sizes)), uintptr(unsafe.Pointer(&strides)), uintptr(unsafe.Pointer(&box)),
			uintptr(unsafe.Pointer(&steps)), 0, uintptr(swizzle), lines, 0)
	} else {
		var lower, upper [2]int32
		for i := range 2 {
			lower[i], upper[i], steps[1+i] = int32(t.Im2Col.Lower[i]), int32(t.Im2Col.Upper[i]), uint32(t.Im2Col.Step[i])
		}
		err = call(&api.encodeIm2Col, uintptr(unsafe.Pointer(out)), uintptr(t.Elem), uintptr(rank), uintptr(t.Base),
			uintptr(unsafe.Pointer(&sizes)), uintptr(unsafe.Pointer(&strides)), uintptr(unsafe.Pointer(&lower)), uintptr(unsafe.Pointer(&upper)),
			uintptr(box[0]), uintptr(box[1]), uintptr(unsafe.Pointer(&steps)), 0, uintptr(swizzle), lines, 0)
	}
	if err != nil {
		return nil, fmt.Errorf("tensor map %+v: %w", t, err)
	}
	return out, nil
}
