// Package attention runs plan.Attention and plan.AttentionGrad, a block of
// queries against a block of keys at a time, visiting only the band.
//
// Scores are held transposed: a row for each key and a lane for each query. So
// keys and values are the broadcast operand of every product and are read in
// place, and the softmax reduces down columns, with no shuffles.
package attention

import (
	"math"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/backend/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/backend/cpu/internal/work"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// keyBlock keeps a block's scores in the L1 cache.
const keyBlock = 128

// scorer computes blocks of scores, for both passes.
type scorer struct {
	plan.Attention
	set           *simd.Set
	width, blocks int // queries in a block; blocks in a head
	pairs         float64

	queries, lse, scaleAt *tile.View // a column for each query
	bias                  *tile.View // keys by queries
	keys, values          *keyed
	keep                  *tile.Source
	band                  unsafe.Pointer // element Keys-1+i-j is 1 if query i sees key j

	add, sub, mul, div, exp, log, choose     simd.Map
	zero, minusInf, fixedScale, dropoutScale simd.Operand

	scale, scaled, scores, extra, kept work.Area
}

func newScorer(env *work.Env, a *plan.Attention) scorer {
	set := env.ISA.For(a.Compute)
	s := scorer{
		Attention: *a, set: set,
		add: set.Map(graph.Add), sub: set.Map(graph.Sub), mul: set.Map(graph.Mul), div: set.Map(graph.Div),
		exp: set.Map(graph.Exp), log: set.Map(graph.Log), choose: set.Map(graph.Select),
		zero: set.Constant(0), minusInf: set.Constant(math.Inf(-1)),
		fixedScale: set.Constant(a.Scale), dropoutScale: set.Constant(a.Dropout.Scale),
	}
	// A block sees width-1 more keys than each of its queries, so a narrow band wants narrow blocks.
	seen := min(a.Keys, a.Hi-a.Lo+1)
	s.width = set.Pad(min(a.Queries, max(16, 2*set.Lanes, min(64, seen/128*16))))
	s.blocks = work.Ceil(a.Queries, s.width)
	s.pairs = float64(a.Batch*a.Heads) * float64(a.Queries) * float64(max(0, seen)+s.width)

	s.queries = tile.NewView(env, set, tile.Transposed(s.perQuery(a.Q, a.Dim)))
	s.keys, s.values = newKeyed(env, set, s.perKey(a.K, a.Dim), a.Dim), newKeyed(env, set, s.perKey(a.V, a.ValueDim), a.ValueDim)
	s.scale, s.scaled, s.scores, s.extra = s.reserve(env, 1), s.reserve(env, a.Dim), s.reserve(env, keyBlock), s.reserve(env, keyBlock)
	all := a.Batch * a.Heads * a.Queries
	if a.LSE != nil {
		s.lse = tile.NewView(env, set, plan.Dense(a.LSE, 1, all))
	}
	if a.ScaleAt.Buffer != nil {
		s.scaleAt = tile.NewView(env, set, a.ScaleAt)
	}
	if a.Bias.Buffer != nil {
		s.bias = tile.NewView(env, set, tile.Transposed(s.perQuery(a.Bias, a.Keys)))
	}
	if a.Dropout.Scale != 0 {
		numbers := tile.Transposed(plan.Dense(nil, all, a.Keys))
		s.keep = tile.NewSource(env, set, plan.Instr{Kind: plan.Keep, View: numbers, Ordinal: a.Dropout.Ordinal, Threshold: a.Dropout.Threshold})
		s.kept = s.reserve(env, keyBlock)
	}
	band := graph.NewTensor(graph.Type{DType: set.DType, Shape: graph.Shape{a.Keys + a.Queries + s.width}}, nil)
	for d := max(a.Lo, 1-a.Queries); d <= min(a.Hi, a.Keys-1); d++ {
		band.Set(a.Keys-1-d, 1)
	}
	s.band = unsafe.Pointer(unsafe.SliceData(band.Bytes))
	return s
}

func rowsOf(h plan.Heads, batch, heads, length, cols int) plan.View {
	return plan.View{
		Buffer: h.Buffer, Offset: h.Offset, Cols: plan.Dims{{Size: cols, Stride: h.Stride[3]}},
		Rows: plan.Dims{{Size: batch, Stride: h.Stride[0]}, {Size: heads, Stride: h.Stride[1]}, {Size: length, Stride: h.Stride[2]}},
	}
}

// perQuery views h with a row for each query of each head, and perKey for each key of each KV head.
func (s *scorer) perQuery(h plan.Heads, cols int) plan.View {
	return rowsOf(h, s.Batch, s.Heads, s.Queries, cols)
}

func (s *scorer) perKey(h plan.Heads, cols int) plan.View {
	return rowsOf(h, s.Batch, s.KVHeads, s.Keys, cols)
}

// Views returns the elements that a addresses in its bias, and in four operands
// that are shaped like its Q, K, V and Out.
func Views(a *plan.Attention, q, k, v, out plan.Heads) []plan.View {
	s := scorer{Attention: *a}
	return []plan.View{s.perQuery(a.Bias, a.Keys), s.perQuery(q, a.Dim), s.perKey(k, a.Dim), s.perKey(v, a.ValueDim), s.perQuery(out, a.ValueDim)}
}

// reserve sets aside rows with a lane for each query of a block.
func (s *scorer) reserve(env *work.Env, rows int) work.Area {
	return env.Reserve(rows * s.width * s.set.Size)
}

// block is consecutive queries of one head, on one worker.
type block struct {
	*scorer
	w            *work.Worker
	first, count int // within the head
	number       int // of the first, among the queries of all heads
	keyBase      int // the number of its KV head's first key, likewise
	from, to     int // the keys that any of them sees
	vectors      int
}

// block returns block i of a head, which is numbered across the batch.
func (s *scorer) block(w *work.Worker, head, i int) block {
	b := block{scorer: s, w: w, first: i * s.width, keyBase: head / (s.Heads / s.KVHeads) * s.Keys}
	b.count, b.number = min(s.width, s.Queries-b.first), head*s.Queries+b.first
	b.from, b.to = max(0, b.first+s.Lo), min(s.Keys, b.first+b.count+s.Hi)
	b.vectors = s.set.Vectors(b.count)
	return b
}

// rows addresses an area as a grid, and row as one row that every row of a grid shares.
func (b *block) rows(a work.Area) simd.Operand { return b.set.Dense(b.w.Scratch(a), b.width) }

func (b *block) row(a work.Area) simd.Operand {
	return simd.Operand{At: b.w.Scratch(a), Step: b.set.Bytes()}
}

// apply runs an elementwise kernel of one or two operands on rows of the block's width.
func (b *block) apply(kernel simd.Map, rows int, dst, x, y simd.Operand) {
	kernel(rows, b.vectors, dst, x, y, simd.Operand{})
}

// multiply is Multiply for a row-major right operand.
func (b *block) multiply(c simd.Operand, vectors int, left simd.Left, right simd.Operand, add bool) {
	right.Step = b.set.PanelBytes()
	b.w.Multiply(b.set, c, vectors, left, right, add)
}

// own is the block's part of a view that has a column for each query.
func (b *block) own(row, rows int) tile.Rect {
	return tile.Rect{Row: row, Col: b.number, Rows: rows, Cols: b.count}
}

// load copies rows of the block's columns to an area, with zeros in the padding.
func (b *block) load(a work.Area, v *tile.View, row, rows int) simd.Operand {
	dst := b.rows(a)
	if b.count < b.vectors*b.set.Lanes {
		b.set.Copy(rows, b.vectors, dst, b.zero)
	}
	v.Load(dst, b.own(row, rows))
	return dst
}

// loadQueries fills the area scaled with scale·Qᵀ, and returns the scale.
func (b *block) loadQueries() simd.Operand {
	scale := b.fixedScale
	if b.scaleAt != nil {
		scale = simd.Operand{At: b.w.Scratch(b.scale)}
		b.scaleAt.Splat(scale, tile.Rect{Rows: 1, Cols: 1})
	}
	q := b.load(b.scaled, b.queries, 0, b.Dim)
	b.apply(b.mul, b.Dim, q, q, scale)
	return scale
}

// score returns the scores of n keys from j on, which are -Inf outside the band, and those keys.
func (b *block) score(j, n int) (simd.Operand, simd.Left) {
	scores, keys := b.rows(b.scores), b.keys.block(b.w, b.keyBase+j, n)
	b.multiply(scores, b.vectors, keys, b.rows(b.scaled), false)
	if b.bias != nil {
		b.apply(b.add, n, scores, scores, b.load(b.extra, b.bias, j, n))
	}
	hide := func(from, to int) {
		if from < to {
			size, part := b.set.Size, scores.Down(from-j)
			visible := simd.Operand{At: unsafe.Add(b.band, (b.Keys-1+b.first-from)*size), Row: -size, Step: part.Step}
			b.choose(to-from, b.vectors, part, visible, part, b.minusInf)
		}
	}
	// Every query sees the keys between the last one's lower bound and the first one's upper.
	inside := min(j+n, max(j, b.first+b.count-1+b.Lo))
	hide(j, inside)
	hide(max(inside, b.first+b.Hi+1), j+n)
	return scores, keys
}

// dropout returns what the weights of n keys from j on are multiplied by.
func (b *block) dropout(j, n int) simd.Operand {
	kept := b.rows(b.kept)
	b.keep.Fill(b.w, kept, b.own(j, n))
	b.apply(b.mul, n, kept, kept, b.dropoutScale)
	return kept
}

// keyed supplies blocks of keys or of values.
type keyed struct {
	view          *tile.View
	along, across []int // offsets of a block's keys, and of a key's elements
	converted     work.Area
}

func newKeyed(env *work.Env, set *simd.Set, v plan.View, dim int) *keyed {
	k := &keyed{view: tile.NewView(env, set, v), along: multiples(keyBlock, v.Rows[2].Stride*set.Size), across: multiples(dim, set.Size)}
	if !k.view.Native {
		k.along, k.converted = multiples(keyBlock, dim*set.Size), env.Reserve(keyBlock*dim*set.Size)
	}
	return k
}

func multiples(n, stride int) []int {
	offsets := make([]int, n)
	tile.Axis{{Size: n, Stride: stride}}.Fill(offsets, 0)
	return offsets
}

// block returns n rows from the given one on.
func (k *keyed) block(w *work.Worker, row, n int) simd.Left {
	out := simd.Left{At: w.Scratch(k.converted), Rows: k.along[:n], Depth: k.across}
	if k.view.Native {
		out.At = unsafe.Add(k.view.Origin(), k.view.Rows.Run(row, 1).Offset)
	} else {
		k.view.Load(simd.Operand{At: out.At, Row: k.along[1]}, tile.Rect{Row: row, Rows: n, Cols: len(k.across)})
	}
	return out
}

func transposed(a simd.Left) simd.Left { return simd.Left{At: a.At, Rows: a.Depth, Depth: a.Rows} }
