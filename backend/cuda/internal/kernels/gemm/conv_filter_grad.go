package gemm

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/loop"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The filters' gradient has few tiles, and sums over every pixel. So K is cut into slices, which are
// the entries of a batch. They leave their sums in scratch memory, where a loop adds them in order and runs the epilogue.

const filterGradName = "conv_filter_grad"

func (v *convolution) filterGrad() ([]*way, error) {
	g := &v.GEMM
	if !g.Epilogue.Pointwise() {
		return nil, errors.New("the epilogue reduces")
	}
	dy, im := v.resultGrad(), implicit{windows: v.imageWindows(g.B.View)}
	if err := im.check(); err != nil {
		return nil, err
	}
	n := im.channels
	if !im.areImages() {
		im.windowed, n = "B", im.tapCount()*codegen.RoundUp(im.channels, v.depth)
	}
	a := dy.matrix().Transpose()
	a.Rows = layout.Dense(v.Filters)
	whole, err := v.problem(plan.Matrix{View: a}, plan.Matrix{View: im.matrix()}, n, g.K)
	if err != nil {
		return nil, err
	}
	whole.conv = &im
	var ways []*way
	columns := v.filterColumns(im.windows)
	if n == g.N && slices.Equal(columns, layout.Dense(n)) && !scatters(&g.Epilogue) {
		p, err := whole.withEpilogue(&g.Epilogue)
		if err != nil {
			return nil, err
		}
		ways = p.ways(filterGradName)
	}
	for _, count := range whole.sliceCounts() {
		sliced, err := v.inSlices(whole, count, columns)
		if err != nil {
			return nil, err
		}
		ways = append(ways, sliced...)
	}
	return ways, nil
}

// filterColumns is where each element of a filter lies among the columns of w.
func (v *convolution) filterColumns(w windows) layout.Layout {
	size, tap := v.Stencil.Size, codegen.RoundUp(w.channels, v.depth)
	down, across := size[1]*tap, tap
	if v.folds() {
		down = v.Channels
		if w.taps[1] < size[1] {
			across = w.channels / size[1]
		}
	}
	return layout.Strided([]int{size[0], size[1], v.Channels}, []int{down, across, 1})
}

// sliceCounts lists those that fill the card once or twice with some tile.
func (p *problem) sliceCounts() []int {
	const fewestSteps = 4
	steps, shapes := codegen.CeilDiv(p.K, p.depth), p.convShapes()
	if inBF16x6(p.GEMM) {
		shapes = nil
		for _, e := range (emulated{p}).emulations() {
			shapes = append(shapes, e.config)
		}
	}
	counts := []int{1}
	for _, c := range shapes {
		for waves := 1; waves <= 2; waves++ {
			count := max(1, min(waves*p.mostClusters(c)/p.workTiles(c), steps/fewestSteps))
			counts = append(counts, codegen.CeilDiv(steps, codegen.CeilDiv(steps, count)))
		}
	}
	slices.Sort(counts)
	return slices.Compact(counts)
}

// inSlices gives the ways to run p in so many slices, and then the epilogue on some of its columns.
func (v *convolution) inSlices(p *problem, count int, columns layout.Layout) ([]*way, error) {
	partials := &plan.Buffer{DType: graph.F32, Len: count * p.M * p.N}
	p = p.clone()
	p.Batch, p.K, p.conv = count, codegen.RoundUp(codegen.CeilDiv(p.K, count), p.depth), new(*p.conv)
	p.conv.sliceDepth = p.K
	p, err := p.withEpilogue(accumulatorsInto(partials, count*p.M, p.N))
	if err != nil {
		return nil, err
	}
	ways := p.ways(filterGradName)
	for _, w := range ways {
		multiply := w.add
		w.variant += fmt.Sprint("-slices", count)
		w.cycles += p.gpu.GEMM.LaunchCycles + p.memoryCycles(float64(partials.Bytes()))
		w.add = func(s *codegen.Sequence) {
			s.Scratch(partials)
			multiply(s)
			first := plan.View{Buffer: partials, Rows: layout.Of(p.M, p.N), Cols: columns}
			loop.Append(s, sumOfSlices(first, count, v.Channels, &v.GEMM.Epilogue), "conv_filter_sums")
		}
	}
	return ways, nil
}

// sumOfSlices runs an epilogue on the sum of the matrices that fill the buffer of the first.
func sumOfSlices(first plan.View, count, channels int, epilogue *plan.Loop) *plan.Loop {
	const mostUnrolled = 8
	apart := first.Buffer.Len / count
	if count > mostUnrolled { // each element of the result becomes a row, with a column for each slice
		l := &plan.Loop{Rows: epilogue.Rows * epilogue.Cols, Cols: count, Compute: graph.F32}
		terms := plan.View{Buffer: first.Buffer, Rows: layout.Concat(first.Rows, first.Cols), Cols: layout.Of(count, apart)}
		l.Inline(epilogue.Flatten().Transpose(), l.Add(plan.Instr{Kind: plan.RowSum, Args: []int{l.Add(plan.Instr{Kind: plan.Load, View: terms})}}))
		return l
	}
	l := &plan.Loop{Rows: epilogue.Rows, Cols: epilogue.Cols, Compute: graph.F32}
	sum := l.Add(plan.Instr{Kind: plan.Load, View: first})
	for range count - 1 {
		first.Offset += apart
		sum = l.Apply(graph.Add, sum, l.Add(plan.Instr{Kind: plan.Load, View: first}))
	}
	l.Inline(epilogue, sum)
	if scatters(epilogue) {
		return withTapsInnermost(l, channels)
	}
	return l
}

// scatters reports whether l has a matrix whose channels are not contiguous.
func scatters(l *plan.Loop) bool {
	return slices.ContainsFunc(l.Views(), func(v *plan.View) bool { return !v.Cols.Fixed() && !contiguous(*v) })
}

// withTapsInnermost visits l's columns in the order of channels-first filters, if it can. The cache merges scattered loads, but not stores.
func withTapsInnermost(l *plan.Loop, channels int) *plan.Loop {
	out := l.Explicit()
	for _, v := range out.Views() {
		taps, inner, ok := v.Cols.Split(channels)
		if !ok {
			return l
		}
		v.Cols = layout.Concat(inner, taps)
	}
	return out
}
