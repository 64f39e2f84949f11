// Package resident keeps values on a device between runs. The device copy of an
// input belongs to its tensor, and that of a gradient to its node, so all the
// machines and solvers of a process share them.
package resident

import (
	"sync"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mem"
	"github.com/fusegraph/fusegraph/internal/ranks"
)

// Copy is a value's elements on one device, in one storage type.
type Copy struct {
	Device backend.Device
	DType  graph.DType
	Memory backend.Memory
}

func newCopy(device backend.Device, d graph.DType, n int) (Copy, error) {
	memory, err := ranks.Alloc(device, d, n)
	return Copy{device, d, memory}, err
}

func (c Copy) upload(t graph.Tensor) error { return c.Memory.Upload(convert(t, c.DType).Bytes) }

func (c Copy) download(t graph.Type) (graph.Tensor, error) {
	stored := graph.NewTensor(graph.Type{DType: c.DType, Shape: t.Shape}, nil)
	if err := c.Memory.Download(stored.Bytes); err != nil {
		return graph.Tensor{}, err
	}
	return convert(stored, t.DType), nil
}

// convert changes between float32 and a storage type for it.
func convert(t graph.Tensor, to graph.DType) graph.Tensor {
	if t.DType == to {
		return t
	}
	out := graph.NewTensor(graph.Type{DType: to, Shape: t.Shape}, nil)
	const chunk = 1 << 20
	var wg sync.WaitGroup
	for first := 0; first < t.Len(); first += chunk {
		wg.Go(func() { convertRange(out, t, first, min(first+chunk, t.Len())) })
	}
	wg.Wait()
	return out
}

func convertRange(dst, src graph.Tensor, first, end int) {
	if src.DType == graph.F32 && dst.DType == graph.BF16 { // the common case, without a dispatch for each element
		narrow := mem.As[uint16](dst.Bytes)[first:end]
		for i, x := range mem.As[float32](src.Bytes)[first:end] {
			narrow[i] = mem.ToBF16(x)
		}
		return
	}
	for i := first; i < end; i++ {
		dst.Set(i, src.At(i))
	}
}

// shared counts the holders of the entries of a process-wide table.
type shared[K comparable, V Tensor | Result] struct {
	sync.Mutex
	entries map[K]*V
	holders map[K]int
}

func (s *shared[K, V]) find(key K) *V {
	s.Lock()
	defer s.Unlock()
	return s.entries[key]
}

func (s *shared[K, V]) hold(key K, create func() *V) *V {
	s.Lock()
	defer s.Unlock()
	if s.entries == nil {
		s.entries, s.holders = map[K]*V{}, map[K]int{}
	}
	if s.holders[key]++; s.holders[key] == 1 {
		s.entries[key] = create()
	}
	return s.entries[key]
}

// release reports whether the caller was the last holder.
func (s *shared[K, V]) release(key K) bool {
	s.Lock()
	defer s.Unlock()
	if s.holders[key]--; s.holders[key] > 0 {
		return false
	}
	delete(s.entries, key)
	delete(s.holders, key)
	return true
}
