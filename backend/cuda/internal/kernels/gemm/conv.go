package gemm

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// ConvCandidates lists the ways to run c as an implicit GEMM, starting with the one
// that the cost model ranks first, or else says why there is none.
func ConvCandidates(c *plan.Conv, gpu arch.Arch) ([]kernel.Candidate, error) {
	const mostTimed = 8
	v := &convolution{Conv: c, gpu: gpu, depth: rowBytes / c.GEMM.A.Buffer.DType.Size()}
	ways, err := v.ways()
	if err != nil {
		return nil, err
	}
	ways = kernel.Rank(ways, func(w *way) float64 { return w.cycles })
	return lists.Tabulate(len(ways), func(i int) kernel.Candidate {
		w := ways[i]
		return kernel.Candidate{Variant: w.variant, Cycles: w.cycles + v.repackCycles(), Untimed: i >= mostTimed, Recipe: codegen.Recipe(gpu, func(s *codegen.Sequence) {
			for _, r := range v.repacks {
				r.add(s)
			}
			w.add(s)
		})}
	}), nil
}

// convolution is a pass of one, while it is being turned into GEMMs.
type convolution struct {
	*plan.Conv
	gpu     arch.Arch
	depth   int      // the channels in a box
	repacks []repack // which come before any way's launches
}

// way is the launches of a convolution's GEMMs.
type way struct {
	variant string
	cycles  float64
	add     func(*codegen.Sequence)
}

func (v *convolution) ways() (ways []*way, err error) {
	g := &v.GEMM
	switch rows, _ := g.Epilogue.Reduces(); {
	case rows || g.Epilogue.Has(plan.PerRow) || g.Swap() != 0:
		return nil, errors.New("the epilogue mixes columns")
	case g.A.Buffer.DType.IsFP8():
		return nil, errors.New("the operands are FP8")
	case v.Pass == plan.Forward:
		ways, err = v.forward()
	case v.Pass == plan.ImageGrad:
		ways, err = v.imageGrad()
	default:
		ways, err = v.filterGrad()
	}
	if err == nil && len(ways) == 0 {
		err = errNoTile
	}
	return ways, err
}

func (v *convolution) filters() images {
	return denseImages(v.GEMM.B.View, v.Filters, v.Stencil.Size, v.Channels)
}

// resultGrad is A in both gradients.
func (v *convolution) resultGrad() images {
	return v.readable(denseImages(v.GEMM.A.View, v.Images, v.Positions(), v.Filters))
}

// imageWindows gives the windows of the forward pass over the images at x.
func (v *convolution) imageWindows(x plan.View) windows {
	s, all := v.Stencil, denseImages(x, v.Images, [2]int{v.Height, v.Width}, v.Channels)
	if v.folds() {
		return v.foldedWindows(all)
	}
	return windows{
		images: v.readable(all), positions: v.Positions(),
		corner: [2]int{-s.Before[0], -s.Before[1]}, stride: s.Stride, taps: s.Size, dilation: s.Dilation,
	}
}

func (v *convolution) forward() ([]*way, error) {
	w, filters := v.imageWindows(v.GEMM.A.View), v.filters()
	if v.folds() {
		filters = v.foldedFilters(filters)
	} else {
		filters = v.readable(filters)
	}
	b := plan.Matrix{View: filters.view(layout.Dense(w.channels), layout.Of(v.Filters, filters.strides[0])), Batch: layout.Of(w.tapCount(), w.channels)}
	whole, err := v.problem(plan.Matrix{View: w.matrix()}, b, v.GEMM.N, v.GEMM.K)
	if err == nil {
		whole, err = whole.withEpilogue(&v.GEMM.Epilogue)
	}
	if err != nil {
		return nil, err
	}
	p, err := whole.overWindows(implicit{windows: w, filterTaps: [2]int{w.taps[1], 1}})
	if err != nil {
		return nil, err
	}
	return p.ways("conv"), nil
}

// problem is the GEMM of two of the convolution's tensors, with no epilogue yet.
func (v *convolution) problem(a, b plan.Matrix, n, k int) (*problem, error) {
	g := v.GEMM
	g.A, g.B, g.N, g.K = a, b, n, k
	g.Epilogue = *accumulatorsInto(&plan.Buffer{DType: g.Epilogue.Compute, Len: g.M * n}, g.M, n)
	if inBF16x6(&g) {
		p, err := analyzeEmulated(&g, v.gpu)
		return p.problem, err
	}
	return newProblem(&g, v.gpu)
}

func accumulatorsInto(b *plan.Buffer, rows, cols int) *plan.Loop {
	return plan.Fill(rows, cols, b.DType, plan.Instr{Kind: plan.Accumulator}, plan.Dense(b, rows, cols))
}

// clone is a copy of p whose GEMM can be changed too.
func (p *problem) clone() *problem {
	q := *p
	q.GEMM = new(*p.GEMM)
	return &q
}

func (p *problem) withEpilogue(l *plan.Loop) (q *problem, err error) {
	q = p.clone()
	q.Epilogue = *l
	q.epilogue, err = planSummingEpilogue(q.GEMM)
	return q, err
}

// overWindows is p with windows for its A, and filters for its B.
func (p *problem) overWindows(im implicit) (*problem, error) {
	q := p.clone()
	if !im.areImages() || p.B.Batch.Len() > 1 {
		im.windowed = "A"
	}
	q.conv, q.M, q.K = &im, im.windowCount(), max(1, im.tapCount())*codegen.RoundUp(im.channels, p.depth)
	return q, im.check()
}

// convTiles are for results with few channels, beside the usual ones.
var convTiles = []config{
	{schedule: cooperative, tileM: 256, width: 64},
	{schedule: pingPong, tileM: 256, width: 64},
	{schedule: pingPong, tileM: 128, width: 64},
}

var transposedConvTiles = []config{
	{schedule: oneConsumer, tileM: 256, width: 64, transposed: true},
	{schedule: oneConsumer, tileM: 128, width: 64, transposed: true},
}

// convShapes lists the tiles that p would not leave half empty, in the clusters that leave K whole.
func (p *problem) convShapes() []config {
	more := convTiles
	if inTF32(p.GEMM) {
		more = transposedConvTiles
	}
	var all []config
	for _, c := range slices.Concat(p.tiles(), more) {
		if c.tileM >= 2*codegen.RoundUp(p.M, boxRows) || c.width >= 2*codegen.RoundUp(p.N, boxRows) {
			continue
		}
		c.vectorBytes = p.epilogue.vectorBytes(c.width)
		c.roomy = c.accumulators()+p.epilogueRegisters(c) > c.consumerRegisters()
		for _, cluster := range clusters {
			if c.clusterM, c.clusterN, c.splitK = cluster.clusterM, cluster.clusterN, 1; cluster.splitK == 1 {
				all = append(all, c)
			}
		}
	}
	return all
}

// ways lists those of a pass that is one GEMM.
func (p *problem) ways(name string) []*way {
	if inBF16x6(p.GEMM) {
		e := emulated{p}
		return lists.Map(e.emulations(), func(how emulation) *way {
			return &way{how.String(), e.cycles(how), func(s *codegen.Sequence) { e.add(s, how, name+"_bf16x6") }}
		})
	}
	var ways []*way
	shapes := p.convShapes()
	if p.Batch == 1 {
		shapes = append(shapes, p.streamed(shapes)...)
	}
	for _, shape := range shapes {
		if members := shareCard([]*problem{p}, shape); members != nil {
			m := members[0]
			ways = append(ways, &way{m.config.String(), m.cycles(m.config), func(s *codegen.Sequence) { m.launch(s, name, m.config) }})
		}
	}
	return ways
}

// implicit is what makes a GEMM a pass of a convolution: see NoConv in csrc/sm90/gemm_conv.cuh.
type implicit struct {
	windows
	windowed       string // "A", "B", or empty if the windows are a plain matrix
	firstFilterTap int
	filterTaps     [2]int // from one tap's place in the filters to the next's
	sliceDepth     int
	sumParts       int
	firstSumPart   int
	partialSums    *plan.Buffer // which the members of a launch share
}

// convSource defines Cfg::Conv.
func (p *problem) convSource() string {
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
	line("u32 kSliceDepth = %d", im.sliceDepth)
	if ph := p.epilogue.phase; ph != nil {
		line("bool kPhased = true")
		line("u32 kFirstRow = %d, kImageRows = %d, kRowsY = %d, kRowsX = %d", ph.firstRow, ph.rows[0], ph.rows[1], ph.rows[2])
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
