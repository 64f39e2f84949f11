package gemm

import (
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
)

// streamK divides K among more clusters than there are work tiles: see csrc/sm90/gemm_stream.cuh. Its zero value does not.
type streamK struct {
	parts, steps int // each work tile has that many clusters of its own, which take that many steps each
	helpers      int // clusters that take the steps which are left, of several work tiles each
}

const maxStreamParts = 8

func (s streamK) String() string {
	if s.parts == 0 {
		return ""
	}
	return fmt.Sprintf("-streamk%d+%d", s.parts, s.helpers)
}

func (c config) streams() bool { return c.stream.parts > 0 }

// parts is the number of blocks that work on one tile.
func (c config) parts() int { return max(c.splitK, c.stream.parts+min(c.stream.helpers, 1)) }

// streamed gives those of the shapes that would leave SMs idle, with K divided among all.
func (p *problem) streamed(shapes []config) []config {
	if len(p.b) > 1 || !sixteenBit(p.A.Buffer.DType) || p.M <= boxRows { // half of a cooperative tile would be idle
		return nil
	}
	var all []config
	for _, c := range shapes {
		if c.schedule != cooperative || c.splitK > 1 {
			continue
		}
		if c.stream = p.divideK(p.workTiles(c), p.gpu.SMs/c.cluster()); c.parts() > 1 && p.counters(c) <= maxCounters {
			all = append(all, c)
		}
	}
	return all
}

// wantsStreamK reports whether p has fewer of the largest tiles than SMs, and a K long enough to hide their exchange.
func (p *problem) wantsStreamK() bool {
	const longSteps = 128
	largest := tiles[0]
	largest.clusterM, largest.clusterN = 1, 1
	return p.workTiles(largest) < p.gpu.SMs && min(p.M, p.N) >= largest.width && p.K >= longSteps*p.depth
}

// divideK gives helpers so many steps that they have sent their last tile when its own clusters end theirs.
func (p *problem) divideK(tiles, clusters int) streamK {
	steps, sending := codegen.CeilDiv(p.K, p.depth), int(math.Ceil(p.gpu.GEMM.StreamKSteps))
	parts := min(clusters/tiles, maxStreamParts, steps/(2*sending))
	if parts == 0 {
		return streamK{}
	}
	even := streamK{parts: parts, steps: codegen.CeilDiv(steps, parts)}
	spare := clusters - parts*tiles
	if spare == 0 {
		return even
	}
	turns := codegen.CeilDiv(tiles, spare)
	helped := streamK{parts, codegen.CeilDiv((steps+sending)*turns, parts*turns+1), codegen.CeilDiv(tiles, turns)}
	if helped.steps+sending >= even.steps {
		return even
	}
	return helped
}

// exchangeCycles is what stream-K adds after a tile's last step. Its own blocks send and read all but their share.
func (p *problem) exchangeCycles(c config) float64 {
	cost, own := &p.gpu.GEMM, float64(c.stream.parts)
	tiles := (own-1)/own + float64(c.parts()-1)/own
	return cost.StreamKCycles + tiles*cost.StreamKSteps*p.mmaCycles(c.tileM*c.width)
}

const maxCounters = (kernel.TallyBytes - kernel.AmaxTallyBytes) / 4

// counters is the number that the blocks of a tile meet by.
func (p *problem) counters(c config) int {
	switch {
	case p.normParts(c) > 1:
		return p.blocks(c) / p.normParts(c) * warpgroupWarps * c.consumers()
	case c.parts() > 1 && c.sums:
		return p.blocks(c) + codegen.CeilDiv(p.SumLen(), stripCols)
	case c.streams():
		return p.blocks(c)
	}
	return 0
}

// bindWorkspace adds the parameters of a Workspace to sig, and returns its braced list.
func (m member) bindWorkspace(s *codegen.Sequence, sig *codegen.Signature) string {
	c, counters, partials, partialSums, sum := m.config, "nullptr", "nullptr", "nullptr", "nullptr"
	if m.epilogue.columnSums() > 0 {
		if m.conv.firstSumPart == 0 {
			s.Scratch(m.conv.partialSums)
		}
		partialSums = sig.Add(codegen.Out("partial_sums", m.conv.partialSums))
	}
	if awaited := m.counters(c) > 0; awaited || m.epilogue.columnSums() > 0 {
		counters = fmt.Sprint(sig.Add(codegen.Param{Type: "u32*", Name: "counters", Arg: kernel.Tally{Awaited: awaited}}), " + ", kernel.AmaxTallyBytes/4)
	}
	if c.streams() {
		partials = sig.Add(codegen.Out("partials", s.Temp(graph.F32, m.workTiles(c)*c.cluster()*(c.parts()-1)*c.tileM*c.width)))
	}
	if m.normParts(c) > 1 {
		partials = bindMailboxes(sig)
	}
	if c.sums && c.parts() > 1 {
		partialSums = sig.Add(codegen.Out("partial_sums", s.Temp(graph.F32, c.parts()*codegen.RoundUp(m.SumLen(), stripCols))))
	}
	if c.sums {
		sum = sig.Add(codegen.Param{Type: "void*", Name: "sum", Arg: kernel.At(m.Sum.Buffer, m.Sum.Offset)})
	}
	return codegen.Braces(counters, partials, partialSums, sum)
}
