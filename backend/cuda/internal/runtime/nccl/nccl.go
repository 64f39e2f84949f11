// Package nccl binds NVIDIA's library of collectives, by the rules of its guide:
//
//   - Communicators do not block, since only those can be aborted at any point.
//   - An operation is polled to its end before the next begins.
//   - One thread is inside the library at a time, during an abort too.
//   - A communicator is finalized before it is destroyed, and aborted if it has failed.
package nccl

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
	"unsafe"
)

// ID is what the ranks of a job find each other by.
type ID [128]byte

// NewID returns the id of a job whose first contact this process will be. As in
// package driver, it must be called from within Context.Do.
func NewID() (id ID, err error) {
	if err := load(); err != nil {
		return id, err
	}
	err = call(&api.uniqueID, uintptr(unsafe.Pointer(&id)))
	return id, err
}

// Context is a card's driver.Context.
type Context interface{ Do(func() error) error }

// World is one rank's communicators. Comm and Comm.Queue must be called from
// within Within, and all ranks must call them in one order.
type World struct {
	context Context
	rank    int

	inside sync.Mutex // held by the thread that is in the library; it guards comms
	comms  []*Comm    // the whole job's first

	breaking sync.Once
	cause    error
	broken   chan struct{} // closed once cause is set
	stopped  chan struct{} // then once the library's threads queue no more work
	freed    chan struct{} // then once the abort has ended
}

// Join returns once all size ranks have called it.
func Join(context Context, id ID, rank, size int, timeout time.Duration) (*World, error) {
	if err := load(); err != nil {
		return nil, err
	}
	w := &World{context: context, rank: rank, broken: make(chan struct{}), stopped: make(chan struct{}), freed: make(chan struct{})}
	everyone := make([]int, size)
	for i := range everyone {
		everyone[i] = i
	}
	if err := w.Within(timeout, func() error {
		return w.complete(func() error {
			c := &Comm{world: w, group: everyone, rank: rank}
			err := call(&api.initRank, uintptr(unsafe.Pointer(&c.handle)), uintptr(size), uintptr(rank), 1, uintptr(unsafe.Pointer(&id)), uintptr(unsafe.Pointer(nonBlocking())))
			return w.keep(c, err)
		})
	}); err != nil {
		return nil, errors.Join(err, w.Close(timeout))
	}
	return w, nil
}

// keep adds a communicator, unless the call that was to make it failed without doing so.
func (w *World) keep(c *Comm, made error) error {
	if made == nil || c.handle.Load() != 0 {
		w.comms = append(w.comms, c)
	}
	return made
}

// Comm returns the communicator of a group, given as ascending ranks. The first
// call for a group waits for every rank of the job, each with its own group.
func (w *World) Comm(group []int) (c *Comm, err error) {
	err = w.complete(func() error {
		if i := slices.IndexFunc(w.comms, func(c *Comm) bool { return slices.Equal(c.group, group) }); i >= 0 {
			c = w.comms[i]
			return nil
		}
		c = &Comm{world: w, group: group, rank: slices.Index(group, w.rank)}
		const parentsConfig = 0
		return w.keep(c, call(&api.split, w.comms[0].handle.Load(), uintptr(group[0]), uintptr(c.rank), uintptr(unsafe.Pointer(&c.handle)), parentsConfig))
	})
	return c, err
}

// enter calls f as the one thread in the library, unless the world is broken.
func (w *World) enter(f func() error) error {
	w.inside.Lock()
	defer w.inside.Unlock()
	if err := w.Err(); err != nil {
		return err
	}
	return f()
}

// complete begins an operation and polls it to its end. Any failure breaks the
// world, since the other ranks may have begun their part.
func (w *World) complete(begin func() error) error {
	err := w.enter(begin)
	for start := time.Now(); err == nil; time.Sleep(min(time.Since(start)/4, watchPeriod)) {
		var busy bool
		if err = w.enter(func() (err error) {
			busy, err = w.state()
			return err
		}); err == nil && !busy {
			return nil
		}
	}
	w.lose(err)
	<-w.stopped // until then the operation may use the stream, and this thread's storage
	return w.Err()
}

// state is that of all the communicators.
func (w *World) state() (busy bool, err error) {
	for _, c := range w.comms {
		b, e := c.state()
		busy, err = busy || b, errors.Join(err, e)
	}
	return busy, err
}

// Close waits for what was sent to leave, and frees the communicators. No CUDA
// graph may hold their kernels. It does not report again why a world is broken.
func (w *World) Close(timeout time.Duration) (err error) {
	defer flushLog()
	if w.Err() == nil {
		err = w.Within(timeout, w.destroy)
	}
	if w.Err() != nil {
		await(w.freed)
	}
	return err
}

func (w *World) destroy() error {
	for last := len(w.comms) - 1; last >= 0; last-- {
		if err := w.complete(func() error { return call(&api.finalize, w.comms[last].handle.Load()) }); err != nil {
			return err
		}
		if err := w.enter(func() error {
			handle := w.comms[last].handle.Load()
			w.comms = w.comms[:last]
			return call(&api.destroy, handle)
		}); err != nil {
			w.lose(err)
			return err
		}
	}
	return nil
}

func (w *World) lose(cause error) {
	w.Abort(fmt.Errorf("rank %d cannot reach the other ranks: %w", w.rank, cause))
}
