package cpu

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/target"
)

// stamps numbers allocations and their contents, from 1.
var stamps atomic.Uint64

// memory is resident data. It changes only through Upload and the plans that
// write it, and takes a new stamp when it does, so packed copies can be kept.
type memory struct {
	id    uint64 // runs lock their memories in this order
	mu    sync.RWMutex
	data  []byte // nil once freed
	stamp uint64
}

var errFreed = errors.New("cpu: the memory has been freed")

func (*device) Alloc(bytes int) (target.Memory, error) {
	if err := checkSize(bytes); err != nil {
		return nil, err
	}
	id := stamps.Add(1)
	return &memory{id: id, stamp: id, data: unsafe.Slice((*byte)(work.Alloc(bytes)), bytes)}, nil
}

// checkSize refuses an allocation that cannot succeed: Go would end the process.
func checkSize(bytes int) error {
	if limit := memoryLimit(); bytes < 0 || uint64(bytes) > limit {
		return fmt.Errorf("cpu: cannot allocate %d bytes on a machine with %d; use a smaller batch or model", bytes, limit)
	}
	return nil
}

// holds checks that the memory is live and has the given size.
func (m *memory) holds(bytes int) error {
	switch {
	case m.data == nil:
		return errFreed
	case len(m.data) != bytes:
		return fmt.Errorf("cpu: the memory holds %d bytes, not %d", len(m.data), bytes)
	}
	return nil
}

func (m *memory) Upload(src []byte) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.holds(len(src)); err != nil {
		return err
	}
	copy(m.data, src)
	m.stamp = stamps.Add(1)
	return nil
}

func (m *memory) Download(dst []byte) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if err := m.holds(len(dst)); err != nil {
		return err
	}
	copy(dst, m.data)
	return nil
}

func (m *memory) Free() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.data = nil
	return nil
}

// lease is a run's hold on a memory.
type lease struct {
	*memory
	writes bool
}

func (l lease) acquire() {
	if l.writes {
		l.mu.Lock()
	} else {
		l.mu.RLock()
	}
}

func (l lease) release() {
	if l.writes {
		l.stamp = stamps.Add(1)
		l.mu.Unlock()
	} else {
		l.mu.RUnlock()
	}
}
