//go:build !linux

package work

import "unsafe"

func adviseHuge(unsafe.Pointer, int) {}
