package gemm

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The images' gradient is a convolution of the result's gradient with the flipped filters. With a stride,
// a pixel meets only some of the taps. Those that meet the same are a phase, which is a GEMM of its own.

// maxPhases bounds the time to compile.
const maxPhases = 16

// phase is the rows of an epilogue that one such GEMM finishes.
type phase struct {
	firstRow int
	rows     [3]int // between its images, its rows of pixels and its pixels
	size     [3]int // their numbers
}

func (v *convolution) imageGrad() ([]*way, error) {
	const name = "conv_image_grad"
	stride, e := v.Stencil.Stride, &v.GEMM.Epilogue
	phases := stride[0] * stride[1]
	if phases > maxPhases {
		return nil, fmt.Errorf("a stride of %v has more than %d phases", stride, maxPhases)
	}
	dy, filters := v.resultGrad(), v.readable(v.filters())
	b := plan.Matrix{
		View:  filters.view(layout.Of(v.Filters, filters.strides[0]), layout.Dense(filters.channels)),
		Batch: layout.Of(filters.size[0]*filters.size[1], filters.channels),
	}
	whole, err := v.problem(plan.Matrix{View: dy.matrix()}, b, v.GEMM.N, v.GEMM.K)
	if err == nil {
		whole, err = whole.withEpilogue(e)
	}
	switch {
	case err != nil:
		return nil, err
	case phases > 1 && e.Has(plan.AbsMax) || phases > maxMembers && whole.epilogue.columnSums() > 0:
		return nil, errors.New("the epilogue reduces over phases that do not meet")
	}
	var parts []*problem
	for y := range min(stride[0], v.Height) {
		for x := range min(stride[1], v.Width) {
			p, err := whole.overWindows(v.phaseWindows(dy, [2]int{y, x}))
			if err != nil {
				return nil, err
			}
			if phases > 1 {
				p.epilogue = p.epilogue.inPhase(phase{
					firstRow: y*v.Width + x, rows: [3]int{v.Height * v.Width, stride[0] * v.Width, stride[1]},
					size: [3]int{v.Images, p.conv.positions[0], p.conv.positions[1]},
				})
			}
			parts = append(parts, p)
		}
	}
	if len(parts) == 1 {
		return parts[0].ways(name), nil
	}
	return phaseWays(name, parts), nil
}

// phaseWindows gives the windows of the phase that starts at a pixel.
func (v *convolution) phaseWindows(dy images, first [2]int) implicit {
	s, im := v.Stencil, implicit{windows: windows{images: dy, stride: [2]int{1, 1}}}
	for i, size := range [2]int{v.Height, v.Width} {
		common, apart := layout.GCD(s.Stride[i], s.Dilation[i]), [2]int{s.Size[1], 1}[i]
		im.positions[i], im.dilation[i], im.filterTaps[i] = codegen.CeilDiv(size-first[i], s.Stride[i]), s.Dilation[i]/common, -apart*s.Stride[i]/common
		last := 0
		for tap := range s.Size[i] {
			if at := first[i] + s.Before[i] - tap*s.Dilation[i]; at%s.Stride[i] == 0 {
				im.taps[i], im.corner[i], last = im.taps[i]+1, at/s.Stride[i], tap
			}
		}
		im.firstFilterTap += last * apart
	}
	return im
}

// inPhase is e for some of its rows. TMA can follow those only through a plain matrix.
func (e *epilogue) inPhase(ph phase) *epilogue {
	part := *e
	part.phase, part.loop = &ph, e.loop.Clone()
	part.loop.Rows = ph.size[0] * ph.size[1] * ph.size[2]
	reroute := func(a access) access {
		if a.unaligned || a.repeats {
			return access{index: a.index, view: a.view}
		}
		return a
	}
	part.loads, part.stores = lists.Map(e.loads, reroute), lists.Map(e.stores, reroute)
	return &part
}

// rowsOf restricts a matrix of the epilogue to ph, if that is not nil.
func (ph *phase) rowsOf(t tiled) tiled {
	if ph == nil {
		return t
	}
	pitch := t.Strides[0]
	t.Base.Bytes += ph.firstRow * pitch
	t.Sizes, t.Strides = []int{t.Sizes[0], ph.size[2], ph.size[1], ph.size[0]}, []int{ph.rows[2] * pitch, ph.rows[1] * pitch, ph.rows[0] * pitch}
	t.Box, t.Im2Col = t.Box[:2], &kernel.Im2Col{Step: [2]int{1, 1}}
	return t
}

// phaseWays runs phases side by side, so that all but one find the result's gradient in L2.
func phaseWays(name string, parts []*problem) (ways []*way) {
	if inBF16x6(parts[0].GEMM) { // whose kernel has no members
		return inSequence("bf16x6", lists.Map(parts, func(p *problem) *way { return fastest(p.ways(name)) }))
	}
	for _, shape := range parts[0].convShapes() {
		var launches []*way
		variant := ""
		for group := range slices.Chunk(parts, maxMembers) {
			var w *way
			if members := shareCard(group, shape); members != nil {
				w, variant = &way{add: func(s *codegen.Sequence) { addKernel(s, name, members...) }}, members[0].config.String()
				for _, m := range members {
					w.cycles = max(w.cycles, m.cycles(m.config))
				}
			}
			launches = append(launches, w)
		}
		ways = append(ways, inSequence(variant, launches)...)
	}
	return ways
}

func fastest(ways []*way) (best *way) {
	for _, w := range ways {
		if best == nil || w.cycles < best.cycles {
			best = w
		}
	}
	return best
}

// inSequence gives the one way that takes all the steps, or none if a step is nil.
func inSequence(variant string, steps []*way) []*way {
	if slices.Contains(steps, nil) {
		return nil
	}
	whole := &way{variant: variant, add: func(s *codegen.Sequence) {
		for _, w := range steps {
			w.add(s)
		}
	}}
	for _, w := range steps {
		whole.cycles += w.cycles
	}
	return []*way{whole}
}

// shareCard gives the parts of a pass SMs in proportion to their work. It returns nil if the shape does not suit one.
func shareCard(parts []*problem, shape config) []member {
	first, sms := parts[0], parts[0].gpu.SMs
	unit := shape.cluster() * first.sumUnit(shape)
	units, work := slices.Repeat([]int{1}, len(parts)), make([]float64, len(parts))
	if sms/unit < len(parts) || !first.holdsColumnSums(shape) {
		return nil
	}
	for i, p := range parts {
		c, ok := p.fit(shape)
		if !ok {
			return nil
		}
		work[i] = float64(p.workTiles(c)) * (float64(p.steps(c))*p.stepCycles(c) + p.epilogueCycles(c))
	}
	for range sms/unit - len(parts) {
		neediest := 0
		for i := range parts {
			if work[i]*float64(units[neediest]) > work[neediest]*float64(units[i]) {
				neediest = i
			}
		}
		units[neediest]++
	}
	var members []member
	firstBlock := 0
	for i, whole := range parts {
		p := whole.clone()
		p.conv, p.gpu.SMs, p.firstBlock = new(*p.conv), units[i]*unit, firstBlock
		p.jointScale = float64(sms/unit) / float64(units[i])
		c, ok := p.fit(shape)
		if !ok {
			return nil
		}
		members, firstBlock = append(members, member{p, c}), firstBlock+p.blocks(c)
	}
	numberSumParts(members)
	return members
}
