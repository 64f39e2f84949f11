package nccl

import (
	"errors"
	"fmt"
	"sync"
	"time"
)

const (
	// watchPeriod is how often a wait for other ranks asks the library whether one was lost.
	watchPeriod = 20 * time.Millisecond
	// abortGrace is how long aborted work gets to drain, before it is left behind.
	abortGrace = 2 * time.Second
)

// Within calls f with the context current. If a rank is lost or the time runs out,
// it aborts. f has a goroutine of its own, since no wait of the driver's times out.
func (w *World) Within(timeout time.Duration, f func() error) error {
	if err := w.check(); err != nil {
		return err
	}
	var result error
	done := make(chan struct{})
	go func() {
		defer close(done)
		result = w.context.Do(f)
	}()
	watch := time.NewTicker(watchPeriod)
	defer watch.Stop()
	for deadline := time.Now().Add(timeout); ; {
		select {
		case <-done:
			// A kernel whose connection was lost may end early, with nothing received.
			if lost := w.check(); lost != nil {
				return lost
			}
			return result
		case <-watch.C:
		}
		if time.Now().After(deadline) {
			w.Abort(fmt.Errorf("rank %d waited %v for the other ranks: one has died, has stalled, or needs a longer WithMeshTimeout", w.rank, timeout.Round(time.Millisecond)))
		}
		if err := w.check(); err != nil {
			await(done)
			return err
		}
	}
}

func await(done <-chan struct{}) {
	select {
	case <-done:
	case <-time.After(abortGrace):
	}
}

// check returns why the world is broken, and breaks it if the library has lost a rank.
func (w *World) check() error {
	if w.inside.TryLock() { // or else the thread that is inside polls
		defer w.inside.Unlock()
		if w.Err() == nil {
			if _, err := w.state(); err != nil {
				w.lose(err)
			}
		}
	}
	return w.Err()
}

// Err returns why the world is broken, or nil.
func (w *World) Err() error {
	select {
	case <-w.broken:
		return w.cause
	default:
		return nil
	}
}

// Abort breaks the world, and makes the kernels that wait for other ranks exit. It
// does not wait: the library returns only once the CUDA graphs that hold them are destroyed.
func (w *World) Abort(cause error) {
	w.breaking.Do(func() {
		w.cause = cause
		close(w.broken)
		go func() {
			defer close(w.freed)
			stop := sync.OnceFunc(func() { close(w.stopped) })
			defer stop()
			_ = w.context.Do(func() error { return w.abortAll(stop) }) // the cause says more than a second failure
		}()
	})
}

// abortAll aborts in one group, which tells all communicators to stop before it
// waits for any: the kernel of one may be queued behind that of another.
func (w *World) abortAll(stopped func()) error {
	w.inside.Lock()
	defer flushLog()
	err := call(&api.groupStart)
	for _, c := range w.comms {
		for c.handle.Load() == 0 { // a split hands its communicator over once its parent's abort has ended it
			time.Sleep(time.Millisecond)
		}
		err = errors.Join(err, call(&api.abort, c.handle.Load()))
	}
	w.inside.Unlock() // no thread enters a broken world, but those that try must learn so
	stopped()
	return errors.Join(err, call(&api.groupEnd))
}
