package gemm

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// implicit is what makes a GEMM a pass of a convolution: see NoConv in csrc/sm90/gemm_conv.cuh.
type implicit struct {
	windows
	windowed       string // "A", "B", or empty if the windows are a plain matrix
	firstFilterTap int
	filterTaps     [2]int // from one tap's place in the filters to the next's
	backwards      bool
	sliceDepth     int
	sumParts       int
	firstSumPart   int
	partialSums    *plan.Buffer // which the members of a launch share
}

// convSource defines Cfg::Conv.
func (p *problem) convSource(c config) string {
	im := p.conv
	if im == nil {
		return "  using Conv = NoConv;\n"
	}
	text := "  struct Conv : NoConv {\n"
	line := func(format string, args ...any) { text += fmt.Sprintf("    static constexpr "+format+";\n", args...) }
	line("int kDown = %d, kAcross = %d", im.positions[0], im.positions[1])
	if im.windowed != "" {
		line("Windowed kWindowed = Windowed::k%s", im.windowed)
		line("int kTop = %d, kLeft = %d, kStrideY = %d, kStrideX = %d", im.corner[0], im.corner[1], im.stride[0], im.stride[1])
		line("u32 kTaps = %d, kTapsAcross = %d, kChannels = %d, kDilationY = %d, kDilationX = %d",
			im.tapCount(), max(1, im.taps[1]), codegen.RoundUp(im.channels, p.depth), im.dilation[0], im.dilation[1])
		line("int kFirstFilterTap = %d, kFilterTapsY = %d, kFilterTapsX = %d", im.firstFilterTap, im.filterTaps[0], im.filterTaps[1])
	}
	line("bool kBackwards = %t, kSumsByThread = %t", im.backwards && p.waves(c) > 1, p.sumsByThread(c))
	line("u32 kSliceDepth = %d", im.sliceDepth)
	if ph := p.epilogue.phase; ph != nil {
		first, rows := ph.rows()
		line("bool kPhased = true")
		line("u32 kFirstRow = %d, kImageRows = %d, kRowsY = %d, kRowsX = %d", first, rows[0], rows[1], rows[2])
	}
	line("u32 kSumParts = %d, kFirstSumPart = %d, kSumCounters = %d", im.sumParts, im.firstSumPart, firstSumCounter)
	return text + "  };\n"
}

func (p *problem) windowsRight() bool { return p.conv != nil && p.conv.windowed == "B" }

// maps gives those of A and B.
func (m member) maps() (a, b tiled) {
	a, b = m.a.tiled, m.right(0)
	switch {
	case m.conv == nil:
	case m.conv.windowed == "A":
		a.TensorMap = m.conv.im2col(a.TensorMap, m.config.tileM/m.config.clusterN)
	case m.conv.windowed == "B":
		b.TensorMap = m.conv.im2col(b.TensorMap, m.depth)
	}
	return a, b
}
