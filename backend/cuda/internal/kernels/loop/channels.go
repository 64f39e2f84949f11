package loop

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// byChannels runs a loop with neither row reductions nor PerRow stores.
func byChannels(s *codegen.Sequence, l *plan.Loop, name string) {
	width, gpu := packWidth(l), s.GPU
	packs := codegen.CeilDiv(l.Cols, width)
	tiles := codegen.CeilDiv(packs, arch.WarpSize)
	lanes, held := codegen.CeilDiv(packs, tiles), trafficOf(l).packsInFlight(width, 8, gpu)
	_, reduces := l.Reduces()

	k := codegen.Kernel{Name: name, Header: "common/channels.cuh", Threads: blockThreads}
	k.Resident = min(max(arch.RegistersPerSM/(channelRegisters(l, width, held)*k.Threads), 1), gpu.Loop.BusyThreads/k.Threads)
	slabs := evenSlabs(codegen.CeilDiv(l.Rows, k.Threads/lanes*held), max(k.Resident*gpu.SMs/tiles, 1), gpu)
	k.Blocks = tiles * slabs

	partial, total, moments := splitColumns(l, slabs, s.Temp)
	skeleton := fmt.Sprintf("by_channels<Channels<%d, %d, %d, %d, %d, %t>>", k.Threads, lanes, held, slabs, moments, reduces)
	add(s, k, skeleton, partial, codegen.Shape{Width: width, Descends: true})
	if reduces {
		finishColumns(s, total, name+"_sums")
	}
}

// channelRegisters estimates what a thread needs: for its sums, for what it keeps of its columns, and for the rows that it holds.
func channelRegisters(l *plan.Loop, width, held int) int {
	const overhead = 32
	varies, kept, streamed := l.Varies(), map[int]bool{}, 0
	for i, in := range l.Instrs {
		if varies[i]&plan.ByRow == 0 {
			continue
		}
		if in.Kind == plan.Load {
			streamed += in.View.Buffer.DType.Size()
		}
		for _, a := range in.Args {
			if varies[a] == plan.ByCol {
				kept[a] = true
			}
		}
	}
	perColumn := len(kept) + len(l.StoresOf(plan.ColumnSum)) + 3*len(l.StoresOf(plan.ColumnMoments))
	return overhead + width*(perColumn*l.Compute.Size()+held*streamed)/4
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
