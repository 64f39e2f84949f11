//go:build cu

package driver

import (
	"reflect"
	"runtime"
	"unsafe"

	"gorgonia.org/cu"
)

// These are the calls of core.go, made through gorgonia.org/cu. Its contexts and
// streams are structs of one unexported handle, so they convert only by a cast.

func handleOf[T cu.CUContext | cu.Stream](value T) uintptr {
	return *(*uintptr)(unsafe.Pointer(&value))
}

func wrap[T cu.CUContext | cu.Stream](handle uintptr) T { return *(*T)(unsafe.Pointer(&handle)) }

// checked turns an error of cu, which is a CUresult of an unexported type, into an *Error.
func checked(call string, err error) error {
	if code := reflect.ValueOf(err); code.CanInt() {
		return &Error{call, int(code.Int())}
	}
	return err
}

func deviceCount() (int, error) {
	n, err := cu.NumDevices()
	return n, checked("cu.NumDevices", err)
}

// attach shares the caller's current context if it is on this card, and else
// retains the card's primary context.
func attach(ordinal int) (device int, context uintptr, err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	d, err := cu.GetDevice(ordinal)
	if err != nil {
		return 0, 0, checked("cu.GetDevice", err)
	}
	if current, err := cu.CurrentDevice(); err == nil && current == d {
		ctx, err := cu.CurrentContext()
		return int(d), handleOf(ctx), checked("cu.CurrentContext", err)
	}
	ctx, err := d.RetainPrimaryCtx()
	return int(d), handleOf(ctx), checked("cu.RetainPrimaryCtx", err)
}

func pushContext(context uintptr) error {
	return checked("cu.PushCurrentCtx", cu.PushCurrentCtx(wrap[cu.CUContext](context)))
}

func popContext() error {
	_, err := cu.PopCurrentCtx()
	return checked("cu.PopCurrentCtx", err)
}

func memAlloc(bytes int) (Ptr, error) {
	p, err := cu.MemAlloc(int64(bytes))
	return Ptr(p), checked("cu.MemAlloc", err)
}

func memFree(p Ptr) error { return checked("cu.MemFree", cu.MemFree(cu.DevicePtr(p))) }

func copyToDevice(dst Ptr, src unsafe.Pointer, bytes int, s Stream) error {
	return checked("cu.MemcpyHtoDAsync", cu.MemcpyHtoDAsync(cu.DevicePtr(dst), src, int64(bytes), wrap[cu.Stream](uintptr(s))))
}

func copyToHost(dst unsafe.Pointer, src Ptr, bytes int, s Stream) error {
	return checked("cu.MemcpyDtoHAsync", cu.MemcpyDtoHAsync(dst, cu.DevicePtr(src), int64(bytes), wrap[cu.Stream](uintptr(s))))
}

// workStream is ordered with the default stream, so that cu's plain copies and
// launches see the results of earlier runs, and later runs see theirs.
const workStream = 0

func streamCreate(flags uintptr) (Stream, error) {
	s, err := cu.MakeStream(cu.StreamFlags(flags))
	return Stream(handleOf(s)), checked("cu.MakeStream", err)
}

func streamSynchronize(s Stream) error {
	return checked("cu.Stream.Synchronize", wrap[cu.Stream](uintptr(s)).Synchronize())
}
