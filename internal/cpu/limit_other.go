//go:build !linux

package cpu

import "math"

// memoryLimit is more than any machine holds, in bytes.
func memoryLimit() uint64 { return min(1<<44, math.MaxInt) }
