package loop

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// minChannelLoads is how many vectors, with an element for each column, slow down a loop that loads them again for every row.
	minChannelLoads = 3
	// maxChannels for each thread leave registers for more threads and more rows in flight. On an H200, twice as many are up to 5% slower.
	maxChannels = 4
	maxHeldRows = 8
)

// hasChannels reports whether a loop without row reductions is for common/channels.cuh.
func hasChannels(l *plan.Loop, gpu arch.Arch) bool {
	vectors := 0
	for i, axes := range l.Varies() {
		if axes == plan.ByCol && l.Instrs[i].Kind == plan.Load {
			vectors++
		}
	}
	strided := func(s stream) bool { return s.Cols.Inner().Stride != 1 }
	return l.Has(plan.ColumnMoments) ||
		vectors >= minChannelLoads && l.Rows > gpu.Loop.ShortColumn && !slices.ContainsFunc(trafficOf(l), strided)
}

// byChannels runs such a loop, which has no PerRow stores.
func byChannels(s *codegen.Sequence, l *plan.Loop, name string) {
	width, gpu := min(packWidth(l), maxChannels), s.GPU
	packs := codegen.CeilDiv(l.Cols, width)
	tiles := codegen.CeilDiv(packs, arch.WarpSize)
	kept, streamed := channelBytes(l)
	lanes, held := codegen.CeilDiv(packs, tiles), min(codegen.CeilDiv(gpu.Loop.FlightBytes, max(width*streamed, 1)), maxHeldRows)

	const overhead = 40 // registers
	k := codegen.Kernel{Name: name, Header: "common/channels.cuh", Threads: blockThreads}
	registers := overhead + width*(kept+held*streamed)/4
	k.Resident = min(max(arch.RegistersPerSM/(registers*k.Threads), 1), gpu.Loop.BusyThreads/k.Threads)
	slabs := evenSlabs(codegen.CeilDiv(l.Rows, k.Threads/lanes*held), max(k.Resident*gpu.SMs/tiles, 1), gpu)
	k.Blocks = tiles * slabs

	_, reduces := l.Reduces()
	partial, total, moments := splitColumns(l, slabs, s.Temp)
	skeleton := fmt.Sprintf("by_channels<Channels<%d, %d, %d, %d, %d, %t>>", k.Threads, lanes, held, slabs, moments, reduces)
	add(s, k, skeleton, partial, codegen.Shape{Width: width, Descends: true})
	if reduces {
		finishColumns(s, total, name+"_sums")
	}
}

// channelBytes estimates what a thread holds for each of its columns: throughout, and for each row that it loads.
func channelBytes(l *plan.Loop) (kept, streamed int) {
	varies, used := l.Varies(), map[int]bool{}
	for i, in := range l.Instrs {
		if varies[i]&plan.ByRow == 0 {
			continue
		}
		if in.Kind == plan.Load {
			streamed += in.View.Buffer.DType.Size()
		}
		for _, a := range in.Args {
			if varies[a] == plan.ByCol {
				used[a] = true
			}
		}
	}
	return (len(used) + len(l.StoresOf(plan.ColumnSum)) + 3*len(l.StoresOf(plan.ColumnMoments))) * l.Compute.Size(), streamed
}

// splitColumns returns a copy of l that leaves each slab's sums and moments in temporaries, as common/channels.cuh
// lays them out, and a loop with a row for each column that joins those. Bit k of moments is set if the kth are moments.
func splitColumns(l *plan.Loop, slabs int, temp plan.Temp) (partial, total *plan.Loop, moments uint32) {
	partial, total = l.Clone(), &plan.Loop{Rows: l.Cols, Cols: slabs, Compute: l.Compute}
	sum := func(x int) int { return total.Add(plan.Instr{Kind: plan.RowSum, Args: []int{x}}) }
	bit := uint32(1)
	for k, s := range l.Stores {
		if !s.Kind.ReducesColumns() {
			continue
		}
		parts := 1
		if s.Kind == plan.ColumnMoments {
			parts, moments = 3, moments|bit
		}
		bit <<= 1
		buffer := temp(l.Compute, parts*slabs*l.Cols)
		partial.Stores[k] = plan.Store{Kind: plan.ColumnSum, Value: s.Value, View: plan.Dense(buffer, parts*slabs, l.Cols)}
		load := func(part, slabsRead int) int {
			v := plan.Dense(buffer, slabsRead, l.Cols).Transpose()
			v.Offset = part * slabs * l.Cols
			return total.Add(plan.Instr{Kind: plan.Load, View: v.Explicit(l.Cols, slabs)})
		}
		store := func(row, value int) {
			v := plan.View{Buffer: s.View.Buffer, Offset: s.View.At(row, 0), Rows: s.View.Cols}
			total.Stores = append(total.Stores, plan.Store{Kind: plan.PerRow, Value: value, View: v})
		}
		if s.Kind == plan.ColumnSum {
			store(0, sum(load(0, slabs)))
			continue
		}
		origin, means, spreads, counts := load(0, 1), load(0, slabs), load(1, slabs), load(2, slabs)
		average := func(x int) int {
			return total.Apply(graph.Div, sum(x), total.Add(plan.Instr{Kind: plan.Const, Value: float64(l.Rows)}))
		}
		mean := total.Apply(graph.Add, origin, average(total.Apply(graph.Mul, counts, total.Apply(graph.Sub, means, origin))))
		distance := total.Apply(graph.Sub, means, mean)
		store(0, mean)
		store(1, average(total.Apply(graph.Add, spreads, total.Apply(graph.Mul, counts, total.Apply(graph.Mul, distance, distance)))))
	}
	return partial, total, moments
}

// finishColumns runs the second loop of splitColumns. That is all latency, so a block takes
// only a sector of columns, and each thread has all its loads in flight at once.
func finishColumns(s *codegen.Sequence, l *plan.Loop, name string) {
	const mostLanes, mostHeld = 64, 10
	y := blockShape{groups: arch.SectorBytes / l.Compute.Size(), across: true}
	y.lanes = min(max(codegen.CeilPow2(l.Cols), arch.WarpSize/y.groups), mostLanes)
	y.held = min(codegen.CeilDiv(l.Cols, y.lanes), mostHeld)
	k := y.kernel(name)
	k.Blocks = codegen.CeilDiv(l.Rows, y.groups)
	add(s, k, fmt.Sprintf("reduce_rows<%v, 1>", y), l, codegen.Shape{Width: 1})
}
