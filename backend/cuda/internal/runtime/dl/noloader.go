//go:build !linux || !(amd64 || arm64) || nocuda

package dl

import "errors"

var errNoLoader = errors.New("this binary has no CUDA support; build it for linux/amd64 or linux/arm64, without the nocuda tag")

func open(string) (uintptr, error) { return 0, errNoLoader }

func lookup(uintptr, string) (uintptr, error) { return 0, errNoLoader }

func pathOf(uintptr) string { return "" }

// call is never reached, since no Func can be bound.
func call(uintptr, []uintptr) uintptr { panic(errNoLoader) }

// KeepSignals has nothing to mend, since no library is loaded.
func KeepSignals() (mend func()) { return func() {} }
