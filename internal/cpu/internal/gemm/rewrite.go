package gemm

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/loop"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// asLoop restates a product of a matrix and a vector as a loop that sums rows,
// if the matrix is contiguous along k. Broadcasting it would use one lane, and
// packing it would cost more than the product.
func asLoop(p *plan.GEMM, set *simd.Set) (*plan.Loop, bool) {
	matrices, count := []plan.Matrix{p.A}, p.M
	if p.N != 1 {
		matrices, count = nil, p.N
		for _, b := range rightsOf(p) {
			matrices = append(matrices, transposed(b))
		}
	}
	// A matrix that a batch of vectors shares repays packing.
	unfit := func(m plan.Matrix) bool {
		return tile.NewAxis(m.Cols, 1).Inner().Stride != 1 || p.Batch >= simd.StripRows && m.Batch.Coalesce().Fixed()
	}
	if min(p.M, p.N) > 1 || p.K < set.Lanes || slices.ContainsFunc(matrices, unfit) {
		return nil, false
	}
	// Row (entry, i, j) of the loop multiplies row i of A by column j of B.
	spread := func(m plan.Matrix, own int) plan.Instr {
		if own != count {
			m.Rows = nil
		}
		return plan.Instr{Kind: plan.Load, View: stacked(m, p.Batch, count, p.K)}
	}
	l := &plan.Loop{Rows: p.Batch * count, Cols: p.K, Compute: set.DType, Instrs: []plan.Instr{spread(p.A, p.M)}}
	var sums []int
	for _, b := range rightsOf(p) {
		n := len(l.Instrs)
		l.Instrs = append(l.Instrs, spread(transposed(b), p.N),
			plan.Instr{Kind: plan.Apply, Op: graph.Mul, Args: []int{0, n}}, plan.Instr{Kind: plan.RowSum, Args: []int{n + 1}})
		sums = append(sums, n+2)
	}
	appendEpilogue(l, &p.Epilogue, sums, plan.PerRow, func(flat layout.Layout) (rows, cols layout.Layout) { return flat, nil })
	return l, true
}

// appendEpilogue adds e to l, in which the values sums stand for the products.
// All of e's elements lie along one axis of l, which place chooses.
func appendEpilogue(l, e *plan.Loop, sums []int, mode plan.StoreKind, place func(flat layout.Layout) (rows, cols layout.Layout)) {
	e = loop.Clone(e)
	for _, v := range loop.Views(e) {
		v.Rows, v.Cols = place(slices.Concat(loop.Spelled(v.Rows, e.Rows), loop.Spelled(v.Cols, e.Cols)).Coalesce())
	}
	renamed := make([]int, len(e.Instrs))
	for i, in := range e.Instrs {
		if in.Kind == plan.Accumulator || in.Kind == plan.Accumulator2 {
			renamed[i] = sums[in.Kind-plan.Accumulator]
		} else {
			renamed[i] = loop.Emit(l, in, func(a int) int { return renamed[a] })
		}
	}
	for _, s := range e.Stores {
		l.Stores = append(l.Stores, plan.Store{Kind: mode, Value: renamed[s.Value], View: s.View})
	}
}

// split is a product whose k is cut into parts of the given depth. Its epilogue
// has the rows of all parts, one part after another.
type split struct {
	*plan.GEMM
	parts, depth int
}

const (
	maxParts    = 32
	minPart     = 512       // depth; adding the parts up then costs a few percent
	maxPartials = 512 << 10 // elements
)

// splitDepth cuts a product with too small a result to occupy the threads, such
// as the gradient of a convolution's filters, into parts and the loop that adds
// them and runs the epilogue. The loop is nil for other products. Only the shape
// decides, since the parts change the order of the sums.
func splitDepth(env *work.Env, p *plan.GEMM) (split, *plan.Loop) {
	rights, rows := len(rightsOf(p)), p.Batch*p.M
	size := rows * p.N
	parts := min(maxParts, p.K/minPart, maxPartials/size/rights)
	if parts < 4 {
		return split{}, nil
	}
	s := split{GEMM: new(*p), depth: work.Piece(p.K, work.Ceil(p.K, parts), 16)}
	s.parts = work.Ceil(p.K, s.depth)
	s.Epilogue = plan.Loop{Rows: s.parts * rows, Cols: p.N, Compute: p.Epilogue.Compute}
	total := &plan.Loop{Rows: 1, Cols: size, Compute: p.Epilogue.Compute}
	var sums []int
	for n := range rights {
		partial := env.Temp(total.Compute, s.parts*size)
		s.Epilogue.Instrs = append(s.Epilogue.Instrs, plan.Instr{Kind: plan.Accumulator + plan.Kind(n)})
		s.Epilogue.Stores = append(s.Epilogue.Stores, plan.Store{Value: n, View: plan.Dense(partial, s.parts*rows, p.N)})
		for part := range s.parts {
			v, i := plan.Dense(partial, 1, size), len(total.Instrs)
			v.Offset = part * size
			if total.Instrs = append(total.Instrs, plan.Instr{Kind: plan.Load, View: v}); part > 0 {
				total.Instrs = append(total.Instrs, plan.Instr{Kind: plan.Apply, Op: graph.Add, Args: []int{i - 1, i}})
			}
		}
		sums = append(sums, len(total.Instrs)-1)
	}
	appendEpilogue(total, &p.Epilogue, sums, plan.Each, func(flat layout.Layout) (rows, cols layout.Layout) { return nil, flat })
	return s, total
}
