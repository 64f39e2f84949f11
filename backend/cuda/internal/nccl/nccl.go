// Package nccl binds NVIDIA's library of collectives. As in package driver, its
// calls must be made from within Context.Do. Most of them may wait for other ranks.
package nccl

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/driver"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// ID is what the ranks of a communicator find each other by.
type ID [128]byte

// NewID returns the id of a communicator to come, whose first contact this process will be.
func NewID() (id ID, err error) {
	if err := load(); err != nil {
		return id, err
	}
	err = call(&api.uniqueID, uintptr(unsafe.Pointer(&id)))
	return id, err
}

// Comm is one rank's handle on a group of ranks.
type Comm struct {
	handle     uintptr
	rank, size int
}

// Join returns once all size ranks have called it.
func Join(id ID, rank, size int) (*Comm, error) {
	if err := load(); err != nil {
		return nil, err
	}
	c := &Comm{rank: rank, size: size}
	return c, call(&api.initRank, uintptr(unsafe.Pointer(&c.handle)), uintptr(size), uintptr(rank), 1, uintptr(unsafe.Pointer(&id)), 0)
}

// Split returns the communicator of a group, given as ascending ranks of c. Every
// rank of c must call it, each with its own group.
func (c *Comm) Split(group []int, member int) (*Comm, error) {
	part := &Comm{rank: member, size: len(group)}
	return part, call(&api.split, c.handle, uintptr(group[0]), uintptr(member), uintptr(unsafe.Pointer(&part.handle)), 0)
}

// Err reports a failure that happened in the background, such as a lost connection. It does not wait.
func (c *Comm) Err() error {
	const inProgress = 7
	var code int32
	if err := call(&api.asyncError, c.handle, uintptr(unsafe.Pointer(&code))); err != nil || code == 0 || code == inProgress {
		return err
	}
	return failure(code)
}

// Abort makes the communicator's kernels exit. It needs no context, and does not
// wait: the library's call returns only once the CUDA graphs that hold them are destroyed.
func (c *Comm) Abort() {
	flushLog()
	go func() {
		runtime.LockOSThread() // for good, since the library changes the thread's context
		api.abort.Call(c.handle)
	}()
}

// Destroy waits for what was sent to leave. No CUDA graph may hold the communicator's kernels.
func (c *Comm) Destroy() error {
	defer flushLog()
	return call(&api.destroy, c.handle)
}

// Values of ncclDataType_t and ncclRedOp_t.
const (
	byteType = 1
	sumOp    = 0
	maxOp    = 2
)

var numberTypes = map[graph.DType]uintptr{graph.I32: 2, graph.I64: 4, graph.F16: 6, graph.F32: 7, graph.F64: 8, graph.BF16: 9}

// Queue puts a collective on a stream.
func (c *Comm) Queue(s driver.Stream, w *plan.Collective, in, out driver.Ptr) error {
	switch w.Op {
	case graph.AllGather:
		return call(&api.allGather, uintptr(in), uintptr(out), uintptr(w.In.Bytes()), byteType, c.handle, uintptr(s))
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
	return call(f, uintptr(in), uintptr(out), uintptr(w.Out.Len), dtype, op, c.handle, uintptr(s))
}

func (c *Comm) exchange(s driver.Stream, shift int, in, out driver.Ptr, bytes int) error {
	to, from := c.rank+shift, c.rank-shift
	member := func(rank int) bool { return rank >= 0 && rank < c.size }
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
		err = call(&api.send, uintptr(in), uintptr(bytes), byteType, uintptr(to), c.handle, uintptr(s))
	}
	if member(from) && err == nil {
		err = call(&api.receive, uintptr(out), uintptr(bytes), byteType, uintptr(from), c.handle, uintptr(s))
	}
	return errors.Join(err, call(&api.groupEnd))
}
