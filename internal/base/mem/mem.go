// Package mem views raw bytes as typed elements, and converts the 16-bit and
// 8-bit floating-point formats.
package mem

import "unsafe"

// Elem is a type that tensors hold.
type Elem interface {
	~float32 | ~float64 | ~int | ~int64 | ~int32 | ~uint64 | ~uint32 | ~uint16 | ~uint8 | ~bool
}

// Alloc returns n zero bytes, aligned for any element type.
func Alloc(n int) []byte { return Bytes(make([]uint64, (n+7)/8))[:n:n] }

// As views b as elements, without copying. b must be aligned for T.
func As[T Elem](b []byte) []T {
	var zero T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(zero)))
}

// Bytes views s as bytes, without copying.
func Bytes[T Elem](s []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(zero)))
}
