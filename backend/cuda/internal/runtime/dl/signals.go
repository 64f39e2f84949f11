//go:build linux && (amd64 || arm64) && !nocuda

package dl

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// action is the kernel's struct sigaction.
type action struct{ handler, flags, restorer, mask uintptr }

// exchange cannot fail: the signal and both pointers are valid.
func exchange(signal unix.Signal, set *action) (old action) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(&old)), unsafe.Sizeof(old.mask), 0, 0)
	return old
}

// KeepSignals notes Go's handlers of SIGINT and SIGTERM, and returns a function
// that mends them. A library that borrows one with signal(2) gives it back without
// SA_ONSTACK, and the next such signal would crash the runtime.
func KeepSignals() (mend func()) {
	noted := map[unix.Signal]action{unix.SIGINT: exchange(unix.SIGINT, nil), unix.SIGTERM: exchange(unix.SIGTERM, nil)}
	return func() {
		for signal, want := range noted {
			if got := exchange(signal, nil); got.handler == want.handler && got != want {
				exchange(signal, &want)
			}
		}
	}
}
