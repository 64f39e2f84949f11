package loop

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// exclusiveBytes is the shared memory that gives a block an SM to itself, if l reads its rows several
// times and L2 holds one for each SM, but not two. Otherwise it is 0. The memory is not used.
func exclusiveBytes(l *plan.Loop, y blockShape, width int, gpu arch.Arch) int {
	rereads := slices.Max(l.Stages()) > 1 || l.Has(plan.Each)
	if y.across || y.lanes < maxThreads || y.lanes*y.held*width >= l.Cols || !rereads {
		return 0
	}
	rowBytes := 0
	for _, s := range trafficOf(l) {
		if !s.stored {
			rowBytes += s.Cols.Distinct() * s.size()
		}
	}
	if share := float64(rowBytes*gpu.SMs) / float64(gpu.L2Bytes); share < gpu.Loop.LeastRereadShare || share > gpu.Loop.MostRereadShare {
		return 0
	}
	return gpu.SharedBytes/2 + 1<<10
}
