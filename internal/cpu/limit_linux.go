package cpu

import (
	"math"
	"sync"
	"syscall"
)

// memoryLimit is the machine's memory and swap, in bytes.
var memoryLimit = sync.OnceValue(func() uint64 {
	var info syscall.Sysinfo_t
	if syscall.Sysinfo(&info) != nil {
		return math.MaxInt
	}
	return (uint64(info.Totalram) + uint64(info.Totalswap)) * uint64(info.Unit) //nolint:unconvert // narrower on 32-bit systems
})
