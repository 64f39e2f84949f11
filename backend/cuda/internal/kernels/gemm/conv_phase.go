package gemm

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// phase picks evenly spaced pixels among an epilogue's rows. TMA follows them through
// its matrices in im2col mode. It can so also follow all the pixels of padded images.
type phase struct {
	whole, first, step [3]int // images, y and x
}

func (ph phase) size() (n [3]int) {
	for i := range n {
		n[i] = (ph.whole[i]-ph.first[i]-1)/ph.step[i] + 1
	}
	return n
}

// within gives the place of ph's first pixel among the whole's, which lie so far apart, and the distances between its own.
func (ph phase) within(apart [3]int) (first int, strides [3]int) {
	for i := range apart {
		first, strides[i] = first+ph.first[i]*apart[i], ph.step[i]*apart[i]
	}
	return first, strides
}

// rows is within, for the epilogue's rows.
func (ph phase) rows() (first int, strides [3]int) {
	return ph.within([3]int{ph.whole[1] * ph.whole[2], ph.whole[2], 1})
}

// tile describes ph's rows of v to TMA, in boxes of so many.
func (ph phase) tile(v plan.View, height int) (t tiled, ok bool) {
	axes, ok := v.Rows.Axes(ph.whole[:])
	if !ok {
		return t, false
	}
	var bytes [3]int
	for i, axis := range axes {
		if t, ok = tile(v, v.Cols, axis, nil, boxRows, height); !ok {
			return t, false
		}
		bytes[i] = t.Strides[0]
	}
	first, strides := ph.within(bytes)
	size := ph.size()
	t.Base.Bytes += first
	t.Sizes, t.Strides = []int{t.Sizes[0], size[2], size[1], size[0]}, []int{strides[2], strides[1], strides[0]}
	t.Box, t.Im2Col = t.Box[:2], &kernel.Im2Col{Step: [2]int{1, 1}}
	return t, true
}

// inPhase is p's epilogue for the rows of ph. If those are all, it stays as it is unless more of its matrices can then be staged.
func (p *problem) inPhase(ph phase) *epilogue {
	e, size := p.epilogue, ph.size()
	part := *e
	part.phase, part.loop, part.loads, part.stores = &ph, e.loop.Clone(), slices.Clone(e.loads), slices.Clone(e.stores)
	part.loop.Rows = size[0] * size[1] * size[2]
	reroute := func(a *access, view plan.View, height int, stageable bool) {
		if a.route != direct && a.route != staged {
			return
		}
		*a = access{index: a.index, view: view}
		if t, ok := ph.tile(view, height); ok && stageable && sixteenBit(view.Buffer.DType) && sixteenBit(p.A.Buffer.DType) {
			a.route, a.tiled = staged, t
		}
	}
	for i, a := range e.loads {
		reroute(&part.loads[i], e.loop.Instrs[a.index].View, boxRows, count(part.loads[:i], staged) < maxStaged)
	}
	for i, a := range e.stores {
		reroute(&part.stores[i], a.view, chunkRows, endsAligned(a.view))
	}
	if size == ph.whole && count(part.loads, staged)+count(part.stores, staged) <= count(e.loads, staged)+count(e.stores, staged) {
		return e
	}
	return &part
}
