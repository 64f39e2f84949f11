//go:build !unix

package diskcache

import "os"

// private has nothing to protect here: kernels are compiled and run only on Linux.
func private(os.FileInfo) bool { return true }
