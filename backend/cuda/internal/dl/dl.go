// Package dl finds CUDA's shared libraries and calls into them, without cgo.
package dl

import (
	"fmt"
	"os"
	"strings"
	"unsafe"
)

// Spec describes a library to look for.
type Spec struct {
	Title   string   // its name for people, such as "NVRTC"
	Files   []string // acceptable file names, best first
	Needs   string   // a glob for files beside it that it loads by name alone, or ""
	Install string   // how to get it
}

// Library is an open shared library. It is never closed.
type Library struct {
	Path   string
	spec   Spec
	handle uintptr
}

// Func is a C function whose parameters are integers or pointers.
type Func struct {
	Name    string
	address uintptr
}

// Open loads the first library that fits spec, from the places that searchOrder lists.
func Open(spec Spec) (*Library, error) {
	if errNoLoader != nil {
		return nil, fmt.Errorf("cannot load %s: %w", spec.Title, errNoLoader)
	}
	var broken []string
	for path := range candidates(spec.Files) {
		loadNeighbours(path, spec.Needs)
		handle, err := open(path)
		if err == nil {
			return &Library{resolve(path), spec, handle}, nil
		}
		if strings.ContainsRune(path, os.PathSeparator) {
			broken = append(broken, "; "+err.Error())
		}
	}
	return nil, fmt.Errorf("%s (%s) was not found%s. %s, or set %s to the folder that holds it",
		spec.Title, strings.Join(spec.Files, " or "), strings.Join(broken, ""), spec.Install, pathVariable)
}

// Bind resolves each function by its name.
func (l *Library) Bind(funcs map[string]*Func) error {
	for name, f := range funcs {
		address, err := lookup(l.handle, name)
		if err != nil {
			return fmt.Errorf("%s at %s is too old: it lacks %s. %s", l.spec.Title, l.Path, name, l.spec.Install)
		}
		*f = Func{name, address}
	}
	return nil
}

// Call calls f. Pass a pointer as uintptr(unsafe.Pointer(p)), converted in the
// argument list itself: that keeps it alive and in place until f returns.
//
//go:uintptrescapes
func (f *Func) Call(args ...uintptr) uintptr { return call(f.address, args) }

// CString returns s with a terminating zero.
func CString(s string) *byte { return &append([]byte(s), 0)[0] }

// GoString copies the zero-terminated string at an address that C returned.
func GoString(address uintptr) string {
	start := *(**byte)(unsafe.Pointer(&address))
	if start == nil {
		return ""
	}
	n := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(start), n)) != 0 {
		n++
	}
	return string(unsafe.Slice(start, n))
}
