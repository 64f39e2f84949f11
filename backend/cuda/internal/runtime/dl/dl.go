// Package dl finds CUDA's shared libraries and calls into them, without cgo.
package dl

import (
	"fmt"
	"path/filepath"
	"strings"
	"unsafe"
)

// Spec describes a library to look for.
type Spec struct {
	Title   string   // its name for people, such as "NVRTC"
	Files   []string // acceptable file names, best first
	Needs   string   // a glob for files beside it that it loads by name alone, or ""
	Install string   // how to get it
	// System is set for a library that no Python package holds, so that the search starts no interpreter.
	System bool
	// Accept, if set, says why a library will not do, in words that follow its path. The search then goes on.
	Accept func(*Library) error
}

// Library is an open shared library. It is never closed.
type Library struct {
	Path   string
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
	var refusals []string
	refused := map[uintptr]bool{}
	for path := range candidates(spec) {
		handle, err := open(path)
		if err != nil && filepath.IsAbs(path) {
			refusals = append(refusals, err.Error())
		}
		if err != nil || refused[handle] {
			continue
		}
		l := &Library{pathOf(handle), handle}
		if spec.Accept != nil {
			if err := spec.Accept(l); err != nil {
				refused[handle], refusals = true, append(refusals, fmt.Sprint(l.Path, " ", err))
				continue
			}
		}
		loadNeighbours(l.Path, spec.Needs)
		return l, nil
	}
	problem := "was not found"
	if refusals != nil {
		problem = "cannot be used: " + strings.Join(refusals, "; ")
	}
	return nil, fmt.Errorf("%s (%s) %s. %s, or set %s to the folder that holds it",
		spec.Title, strings.Join(spec.Files, " or "), problem, spec.Install, pathVariable)
}

// Bind resolves each function by its name.
func (l *Library) Bind(funcs map[string]*Func) error {
	for name, f := range funcs {
		address, err := lookup(l.handle, name)
		if err != nil {
			return fmt.Errorf("is too old: it lacks %s", name)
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
