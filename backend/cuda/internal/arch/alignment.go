package arch

import "github.com/fusegraph/fusegraph/internal/plan"

// LineBytes is the size of a line of the L1 and L2 caches.
const LineBytes = 128

// UnalignedLibrarySpeed is the part of its speed that cuBLASLt keeps on Hopper's tensor cores where TMA cannot serve it.
const UnalignedLibrarySpeed = 0.15

// Alignment is what TMA and vector accesses want of a matrix. Without TMA
// a copy serves only the GEMMs that are large enough for cuBLASLt to split.
func (a Arch) Alignment() plan.Alignment {
	alignment := plan.Alignment{Bytes: TMAAlign, LineBytes: LineBytes, MinWidth: 17, CopyMultiplies: 1 << 27, CopyReuse: 64}
	if a.WGMMA {
		alignment.CopyMultiplies = 1 << 25
	}
	return alignment
}
