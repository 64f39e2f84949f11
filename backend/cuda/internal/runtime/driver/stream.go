package driver

import (
	"time"
	"unsafe"
)

// Stream is a queue of device work, done in order. It lives as long as the process.
type Stream uintptr

// nonBlocking is the flag that frees a stream from its order with the default stream.
const nonBlocking = 1

// NewStream returns a stream to run work on.
func NewStream() (Stream, error) { return streamCreate(workStream) }

// Synchronize waits for everything queued so far.
func (s Stream) Synchronize() error { return streamSynchronize(s) }

// Upload queues a copy to the device. A pinned src is read when the stream gets
// there; any other is read before Upload returns.
func (s Stream) Upload(dst Ptr, src []byte) error {
	if len(src) == 0 {
		return nil
	}
	return copyToDevice(dst, unsafe.Pointer(&src[0]), len(src), s)
}

// Download queues a copy to the host. A pinned dst is written when the stream
// gets there; any other is written before Download returns.
func (s Stream) Download(dst []byte, src Ptr) error {
	if len(dst) == 0 {
		return nil
	}
	return copyToHost(unsafe.Pointer(&dst[0]), src, len(dst), s)
}

// Fill queues setting every byte of a range to one value.
func (s Stream) Fill(dst Ptr, value byte, bytes int) error {
	if bytes == 0 {
		return nil
	}
	return call(&api.memset, uintptr(dst), uintptr(value), uintptr(bytes), uintptr(s))
}

// Record makes e stand for everything queued so far.
func (s Stream) Record(e Event) error { return call(&api.eventRecord, uintptr(e), uintptr(s)) }

// Await holds the stream's later work back until all that other has queued so far is done.
// It records e, which is free for another use as soon as it returns.
func (s Stream) Await(other Stream, e Event) error {
	if err := other.Record(e); err != nil {
		return err
	}
	return call(&api.streamWaitEvent, uintptr(s), uintptr(e), 0)
}

// Event marks a point in a stream. One that was never recorded counts as reached.
type Event uintptr

// NewEvent returns an event. Only a timed one serves Since, and it costs more.
func NewEvent(timed bool) (Event, error) {
	const disableTiming = 2
	var flags uintptr
	if !timed {
		flags = disableTiming
	}
	var e Event
	err := call(&api.eventCreate, uintptr(unsafe.Pointer(&e)), flags)
	return e, err
}

// Synchronize waits until the event is reached.
func (e Event) Synchronize() error { return call(&api.eventSync, uintptr(e)) }

// Since is the device's time from start to e. Both must have been reached.
func (e Event) Since(start Event) (time.Duration, error) {
	var ms float32
	err := call(&api.eventElapsed, uintptr(unsafe.Pointer(&ms)), uintptr(start), uintptr(e))
	return time.Duration(float64(ms) * float64(time.Millisecond)), err
}

// Destroy releases the event.
func (e Event) Destroy() error { return call(&api.eventDestroy, uintptr(e)) }
