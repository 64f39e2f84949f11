package gemm

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	chunkRows     = 16 // a warp finishes chunks of 16 × 64
	chunkBytes    = chunkRows * boxRows * 2
	chunkElements = chunkRows * boxRows / arch.WarpSize // of one thread
	maxStaged     = 3                                   // matrices loaded by TMA
	maxAmaxes     = 4                                   // AbsMax stores, so that the members of a joined launch fit in one tally
)

// route is how a load or a store of the epilogue reaches memory.
type route uint8

const (
	direct  route = iota
	staged        // by TMA, through shared memory
	vector        // a load that is the same in every row, shared out by shuffles
	column        // a load that is the same along each row
	scalar        // a value that is the same everywhere, loaded or computed once
	mask          // a dropout mask, drawn once for a quad of threads
	swapped       // the accumulator at another column of the tile
)

// access is a load, a mask or a store.
type access struct {
	index int // in Loop.Instrs, or in Loop.Stores
	route route
	view  plan.View
	tiled tiled // if staged
	// unaligned marks a staged store that the warp itself copies out of shared memory.
	unaligned bool
	repeats   bool // tiled is a table that the result repeats
}

// epilogue is the plan for a GEMM's epilogue: see csrc/sm90/gemm_epilogue.cuh.
type epilogue struct {
	loop           *plan.Loop
	body           *codegen.Body
	scalarFormulas *codegen.Body // the loop as it was, before anything posed as a load
	loads, stores  []access
	hoisted        []bool // the instructions that are evaluated once for the kernel, unless it is transposed
	norms          bool   // loop is evaluated in two passes
	slowDraws      int    // random instructions that draw a Philox block for each pair, or more
	width          int    // the columns that body computes at once
	adds           bool   // its store adds to a running sum, which it then need not load
	// placeholder is the buffer that masks, swapped accumulators and computed scalars pose as loads from, so
	// that body takes them as operands. It is never read.
	placeholder *plan.Buffer
	// rowAmaxes are where the last of loop's AbsMax stores really go, which have a value for each row.
	rowAmaxes []plan.View
	// In a convolution, columnStores reduce summedRows rows, and phase may pick the rows of this GEMM.
	columnStores []plan.Store
	columnValues *codegen.Body // see column_values.go
	summedRows   int
	phase        *phase
}

func planEpilogue(p *plan.GEMM) (*epilogue, error) {
	p, rowAmaxes := poseRowAmaxes(p)
	if norms, cols := p.Epilogue.Reduces(); cols || !norms && p.Epilogue.Has(plan.PerRow) {
		return nil, errors.New("the epilogue reduces")
	}
	e, err := routeEpilogue(p, &plan.Buffer{DType: graph.F32})
	if err == nil {
		e.rowAmaxes = rowAmaxes
	}
	return e, err
}

func routeEpilogue(p *plan.GEMM, placeholder *plan.Buffer) (*epilogue, error) {
	norms, _ := p.Epilogue.Reduces()
	if n := len(p.Epilogue.StoresOf(plan.AbsMax)); n > maxAmaxes {
		return nil, fmt.Errorf("the epilogue has %d amax stores, and there is room for %d", n, maxAmaxes)
	}
	e := &epilogue{loop: &p.Epilogue, norms: norms, adds: addsInPlace(p), width: 2, placeholder: placeholder}
	var err error
	if norms {
		if e.loop, err = inTwoPasses(p, e.placeholder); err != nil {
			return nil, err
		}
	}
	e.hoisted = e.loop.Scalars()
	posed, transposed := e.loop.Clone(), p.A.Buffer.DType == graph.F32
	if transposed {
		e.width = packWidth(e.loop)
	}
	for i, in := range e.loop.Instrs {
		switch {
		case in.Swap&(in.Swap-1) != 0:
			return nil, fmt.Errorf("the epilogue pairs columns %d apart, which is no power of two", in.Swap)
		case in.Swap != 0:
			e.loads = append(e.loads, access{index: i, route: swapped})
			posed.Instrs[i] = plan.Instr{Kind: plan.Load, View: plan.Dense(e.placeholder, posed.Rows, posed.Cols)}
		case in.Kind == plan.Accumulator2 && p.B2 == nil && !norms:
			return nil, errors.New("the epilogue uses A·B2, and there is no B2")
		case transposed: // its threads finish neighbouring columns, so they need no other route
			if in.Kind == plan.Load {
				e.loads = append(e.loads, access{index: i, view: in.View})
			}
		case e.hoisted[i] && in.Kind == plan.Apply:
			e.loads = append(e.loads, access{index: i, route: scalar})
			posed.Instrs[i] = plan.Instr{Kind: plan.Load, View: plan.View{Buffer: e.placeholder}}
		case in.Kind == plan.Load && e.adds:
			posed.Instrs[i] = plan.Instr{Kind: plan.Const, Value: math.Copysign(0, -1)}
		case in.Kind == plan.Load:
			e.loads = append(e.loads, e.routeLoad(i, in.View, p.M))
		case in.Kind == plan.Keep && !in.View.Cols.Fixed() && (wholeBlocks(in.View) || slices.Equal(in.View.Cols, layout.Dense(p.N))):
			e.loads = append(e.loads, access{index: i, route: mask, view: in.View})
			posed.Instrs[i].Kind, posed.Instrs[i].View.Buffer = plan.Load, e.placeholder
		}
	}
	for i, s := range e.loop.Stores {
		if s.Kind != plan.Each || s.View.Buffer == e.placeholder {
			continue
		}
		store := access{index: i, view: s.View}
		if !transposed && s.View.Buffer.DType.Size() <= 2 && endsAligned(s.View) {
			store = routeMatrix(i, s.View, p.M, chunkRows)
		}
		if !transposed && store.route == direct && isUnalignedMatrix(s.View) {
			store.route, store.unaligned = staged, true
		}
		e.stores = append(e.stores, store)
	}
	e.slowDraws = len(e.loop.Draws()) - count(e.loads, mask)
	if e.scalarFormulas, err = codegen.New(e.loop); err == nil {
		e.body, err = codegen.New(posed)
	}
	return e, err
}

// wholeBlocks reports whether every eight columns of a dropout mask are one Philox block.
func wholeBlocks(v plan.View) bool {
	return codegen.Run(v, codegen.KeepsPerBlock) == codegen.KeepsPerBlock
}

// addsInPlace reports whether L2 can do p's epilogue. Each element gets one addition, so results repeat
// exactly. The epilogue of wider operands loads whole packs instead.
func addsInPlace(p *plan.GEMM) bool {
	addend, out, ok := p.WithoutSum().Added()
	return ok && addend.Buffer == out.Buffer && addend.Offset == out.Offset && p.A.Buffer.DType.Size() <= 2 && len(addend.Cols) == 1 && contiguous(addend)
}

func (e *epilogue) routeLoad(i int, v plan.View, m int) access {
	a := access{index: i, view: v}
	switch size := v.Buffer.DType.Size(); {
	case v.Rows.Fixed() && v.Cols.Fixed():
		a.route = scalar
	case v.Rows.Fixed() && (size == 2 || size == 4) && codegen.Run(v, 2) == 2:
		a.route = vector
	case v.Cols.Fixed():
		a.route = column
	case size == 2 && count(e.loads, staged) < maxStaged:
		if a = routeMatrix(i, v, m, boxRows); a.route == direct {
			return routeTable(i, v, m)
		}
	}
	return a
}

func routeMatrix(i int, v plan.View, m, height int) access {
	a := access{index: i, view: v}
	if batch, rows, ok := v.Rows.Split(m); ok {
		if a.tiled, ok = tile(v, v.Cols, rows, batch, boxRows, height); ok {
			a.route = staged
		}
	}
	return a
}

// routeTable stages a matrix that repeats down or across the result, as a rotary
// embedding's tables do, if it does so in whole boxes.
func routeTable(i int, v plan.View, m int) access {
	once := v
	once.Rows, once.Cols = period(v.Rows), period(v.Cols)
	if t, ok := tile(once, once.Cols, once.Rows, nil, boxRows, boxRows); ok && m%once.Rows.Len() == 0 {
		return access{index: i, route: staged, view: once, tiled: t, repeats: true}
	}
	return access{index: i, view: v}
}

func period(d layout.Layout) layout.Layout {
	if len(d) == 2 && d[0].Stride == 0 && d[1].Size%boxRows == 0 {
		return d[1:]
	}
	return d
}

func on(all []access, routes ...route) []access {
	return slices.DeleteFunc(slices.Clone(all), func(a access) bool { return !slices.Contains(routes, a.route) })
}

func count(all []access, routes ...route) (n int) {
	for i := range all {
		if slices.Contains(routes, all[i].route) {
			n++
		}
	}
	return n
}
