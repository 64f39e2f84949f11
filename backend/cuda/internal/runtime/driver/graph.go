package driver

import (
	"errors"
	"slices"
	"unsafe"
)

// Graph is recorded work that is replayed as one launch. The zero Graph holds none.
type Graph struct{ exec uintptr }

// Record makes g hold the work that queue puts on the stream that it is given,
// without running it. If g holds the same launches with other arguments, they
// are patched in place, which is cheaper; replays already queued are unaffected.
// queue must not allocate, free or load anything.
func (c *Context) Record(g *Graph, queue func(Stream) error) (err error) {
	c.capturing.Lock()
	defer c.capturing.Unlock()
	const relaxed = 2 // a capture restricts no other CUDA user in the process
	if err := call(&api.beginCapture, uintptr(c.recorder), relaxed); err != nil {
		return err
	}
	var captured uintptr
	err = queue(c.recorder)
	err = errors.Join(err, call(&api.endCapture, uintptr(c.recorder), uintptr(unsafe.Pointer(&captured))))
	if captured != 0 {
		defer func() { err = errors.Join(err, call(&api.graphDestroy, captured)) }()
	}
	if err != nil {
		return err
	}
	var verdict [3]uintptr // CUgraphExecUpdateResultInfo
	if g.exec != 0 && call(&api.graphExecUpdate, g.exec, captured, uintptr(unsafe.Pointer(&verdict))) == nil {
		return nil
	}
	if err := g.Destroy(); err != nil {
		return err
	}
	return call(&api.graphInstantiate, uintptr(unsafe.Pointer(&g.exec)), captured, 0)
}

// Replay queues the graph's work.
func (s Stream) Replay(g *Graph) error { return call(&api.graphLaunch, g.exec, uintptr(s)) }

// Destroy empties the graph. Replays already queued still run.
func (g *Graph) Destroy() error {
	exec := g.exec
	if g.exec = 0; exec == 0 {
		return nil
	}
	return call(&api.graphExecDestroy, exec)
}

// Node is a piece of work in a graph that is being recorded.
type Node uintptr

// Tail returns what the next work on a recording stream would wait for.
func (s Stream) Tail() ([]Node, error) {
	var status int32
	var nodes *Node
	var n int
	err := call(&api.captureInfo, uintptr(s), uintptr(unsafe.Pointer(&status)), 0, 0, uintptr(unsafe.Pointer(&nodes)), uintptr(unsafe.Pointer(&n)))
	return slices.Clone(unsafe.Slice(nodes, n)), err
}

// Follow makes the next work on a recording stream wait for the given nodes alone.
func (s Stream) Follow(nodes []Node) error {
	const replace = 1
	return call(&api.setCaptureTail, uintptr(s), uintptr(unsafe.Pointer(unsafe.SliceData(nodes))), uintptr(len(nodes)), replace)
}
