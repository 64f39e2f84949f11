//go:build !cu

package driver

import "unsafe"

// These are the calls on devices, contexts, memory and streams, which the cu
// build tag routes through gorgonia.org/cu instead.

func deviceCount() (int, error) {
	var n int32
	err := call(&api.deviceGetCount, uintptr(unsafe.Pointer(&n)))
	return int(n), err
}

// attach retains the card's primary context, which the CUDA runtime API shares.
func attach(ordinal int) (device int, context uintptr, err error) {
	var d int32
	if err := call(&api.deviceGet, uintptr(unsafe.Pointer(&d)), uintptr(ordinal)); err != nil {
		return 0, 0, err
	}
	err = call(&api.primaryCtxRetain, uintptr(unsafe.Pointer(&context)), uintptr(d))
	return int(d), context, err
}

func pushContext(context uintptr) error { return call(&api.ctxPush, context) }

func popContext() error {
	var popped uintptr
	return call(&api.ctxPop, uintptr(unsafe.Pointer(&popped)))
}

func memAlloc(bytes int) (Ptr, error) {
	var p Ptr
	err := call(&api.memAlloc, uintptr(unsafe.Pointer(&p)), uintptr(bytes))
	return p, err
}

func memFree(p Ptr) error { return call(&api.memFree, uintptr(p)) }

func copyToDevice(dst Ptr, src unsafe.Pointer, bytes int, s Stream) error {
	return call(&api.memcpyHtoD, uintptr(dst), uintptr(src), uintptr(bytes), uintptr(s))
}

func copyToHost(dst unsafe.Pointer, src Ptr, bytes int, s Stream) error {
	return call(&api.memcpyDtoH, uintptr(dst), uintptr(src), uintptr(bytes), uintptr(s))
}

// workStream has no order with the default stream, so other CUDA users in the process do not delay it.
const workStream = nonBlocking

func streamCreate(flags uintptr) (Stream, error) {
	var s Stream
	err := call(&api.streamCreate, uintptr(unsafe.Pointer(&s)), flags)
	return s, err
}

func streamSynchronize(s Stream) error { return call(&api.streamSynchronize, uintptr(s)) }
