package nccl

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Comm is one rank's handle on a group of ranks.
type Comm struct {
	// handle is 0 until the library writes it, which after a split one of its own threads does.
	handle atomic.Uintptr
	world  *World
	group  []int
	rank   int // in the group
}

// state reports whether the last operation is still in progress, or a failure
// that happened in the background, such as a lost connection.
func (c *Comm) state() (busy bool, err error) {
	handle := c.handle.Load()
	if handle == 0 {
		return true, nil
	}
	var code int32
	if err := call(&api.asyncError, handle, uintptr(unsafe.Pointer(&code))); err != nil || code == 0 || code == inProgress {
		return code == inProgress, err
	}
	return false, failure(code)
}

// Values of ncclDataType_t and ncclRedOp_t.
const (
	byteType = 1
	sumOp    = 0
	maxOp    = 2
)

var numberTypes = map[graph.DType]uintptr{graph.I32: 2, graph.I64: 4, graph.F16: 6, graph.F32: 7, graph.F64: 8, graph.BF16: 9}

// Queue puts a collective on a stream. It returns once the library's thread has
// done so, since other work, or the end of a recording, would else overtake it.
func (c *Comm) Queue(s driver.Stream, w *plan.Collective, in, out driver.Ptr) error {
	return c.world.complete(func() error { return c.begin(s, w, in, out) })
}

func (c *Comm) begin(s driver.Stream, w *plan.Collective, in, out driver.Ptr) error {
	switch w.Op {
	case graph.AllGather:
		return call(&api.allGather, uintptr(in), uintptr(out), uintptr(w.In.Bytes()), byteType, c.handle.Load(), uintptr(s))
	case graph.Exchange:
		return c.exchange(s, w.Comm.Shift, in, out, w.In.Bytes())
	}
	f, op := &api.allReduce, uintptr(sumOp)
	if w.Op == graph.ReduceScatter {
		f = &api.reduceScatter
	}
	if w.Comm.Max {
		op = maxOp
	}
	dtype, ok := numberTypes[w.In.DType]
	if !ok {
		return fmt.Errorf("NCCL cannot reduce %v", w.In.DType)
	}
	return call(f, uintptr(in), uintptr(out), uintptr(w.Out.Len), dtype, op, c.handle.Load(), uintptr(s))
}

func (c *Comm) exchange(s driver.Stream, shift int, in, out driver.Ptr, bytes int) error {
	to, from := c.rank+shift, c.rank-shift
	member := func(rank int) bool { return rank >= 0 && rank < len(c.group) }
	if !member(from) {
		if err := s.Fill(out, 0, bytes); err != nil {
			return err
		}
	}
	// Ungrouped, each send would wait for its receiver's own send.
	err := call(&api.groupStart)
	if err != nil {
		return err
	}
	if member(to) {
		err = call(&api.send, uintptr(in), uintptr(bytes), byteType, uintptr(to), c.handle.Load(), uintptr(s))
	}
	if member(from) && err == nil {
		err = call(&api.receive, uintptr(out), uintptr(bytes), byteType, uintptr(from), c.handle.Load(), uintptr(s))
	}
	return errors.Join(err, call(&api.groupEnd))
}
