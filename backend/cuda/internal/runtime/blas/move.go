package blas

import (
	"errors"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/graph"
)

// mover brings a staged result from scratch memory to its place, and adds the call's C.
type mover struct {
	handle, desc, from, to uintptr
	one, zero              float32
}

func (lib *library) moverOf(batch int, from, to matrixLayout) (*mover, error) {
	key := Problem{batch: batch, d: to}
	if m := lib.movers[key]; m != nil {
		return m, nil
	}
	m := &mover{handle: lib.handle, one: 1}
	if err := errors.Join(call(&api.transformCreate, uintptr(unsafe.Pointer(&m.desc)), dataTypes[graph.F32]),
		from.create(&m.from, batch), to.create(&m.to, batch)); err != nil {
		return nil, err
	}
	lib.movers[key] = m
	return m, nil
}

func (m *mover) queue(s driver.Stream, at launch.Addresses, c Call) error {
	addend, layout, beta := uintptr(0), uintptr(0), &m.zero
	if c.C.Buffer != nil {
		addend, layout, beta = uintptr(at.Of(c.C)), m.to, &m.one
	}
	return call(&api.transform, m.handle, m.desc, uintptr(unsafe.Pointer(&m.one)), uintptr(at.Scratch), m.from,
		uintptr(unsafe.Pointer(beta)), addend, layout, uintptr(at.Of(c.D)), m.to, uintptr(s))
}
