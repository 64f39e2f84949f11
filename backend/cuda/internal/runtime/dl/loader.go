//go:build linux && (amd64 || arm64) && !nocuda

package dl

import (
	"unsafe"

	"github.com/ebitengine/purego"
)

var errNoLoader error

func open(path string) (uintptr, error) {
	return purego.Dlopen(path, purego.RTLD_LAZY|purego.RTLD_LOCAL)
}

func lookup(handle uintptr, name string) (uintptr, error) { return purego.Dlsym(handle, name) }

// pathOf says which file the system's loader took.
func pathOf(handle uintptr) string {
	const linkMap = 2
	var entry *struct{ base, name uintptr }
	if dlinfo, err := lookup(purego.RTLD_DEFAULT, "dlinfo"); err == nil {
		(&Func{address: dlinfo}).Call(handle, linkMap, uintptr(unsafe.Pointer(&entry)))
	}
	if entry == nil {
		return ""
	}
	return GoString(entry.name)
}

func call(address uintptr, args []uintptr) uintptr {
	result, _, _ := purego.SyscallN(address, args...)
	return result
}
