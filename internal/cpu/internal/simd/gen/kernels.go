package main

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// cursor walks an Operand.
type cursor struct {
	name          string
	row, at, step gpr
}

// The first general registers count rows and vectors; cursors take three each.
const rowsLeft, vectorsLeft gpr = 0, 1

func (g *generator) cursors(names ...string) []cursor {
	all := make([]cursor, len(names))
	for i, name := range names {
		all[i] = cursor{name, gpr(2 + 3*i), gpr(3 + 3*i), gpr(4 + 3*i)}
		g.param(all[i].row, name+"_At")
		g.param(all[i].step, name+"_Step")
	}
	return all
}

// eachRow runs body with the cursors at the start of each row.
func (g *generator) eachRow(cursors []cursor, body func()) {
	g.param(rowsLeft, "rows")
	top := g.place(g.newLabel("row"))
	g.param(vectorsLeft, "cols")
	for _, c := range cursors {
		g.move(c.at, c.row)
	}
	body()
	for _, c := range cursors {
		g.addParam(c.row, c.name+"_Row")
	}
	g.repeat(rowsLeft, 1, top)
}

// eachVector runs body on as many groups of vectors of each size as are left.
func (g *generator) eachVector(sizes []int, body func(count int)) {
	for _, count := range sizes {
		done := g.newLabel("done")
		g.skipIfBelow(vectorsLeft, count, done)
		top := g.place(g.newLabel("vectors"))
		body(count)
		g.repeat(vectorsLeft, count, top)
		g.place(done)
	}
}

var inPairs = []int{2, 1}

func span(first vec, count int) []vec {
	return lists.Tabulate(count, func(i int) vec { return first + vec(i) })
}

// paired lists the kernels that models spend their time in. They take two vectors
// at a time; the others take one, which keeps the listing short.
var paired = []string{"Copy", "Add", "Sub", "Mul", "Max", "Select", "Exp", "Tanh", "Sigmoid", "Erf"}

// elementwise writes a Map, or the Move that copies.
func (g *generator) elementwise(name string, s signature, f formula) string {
	e := newExpr(g.floatType, f.arity)
	result, sizes := f.build(e, 0, 1, 2), []int{1}
	if slices.Contains(paired, name) {
		sizes = inPairs
	}
	return g.kernel(name, s, func() {
		cursors := g.cursors([]string{"dst", "x", "y", "z"}[:1+f.arity]...)
		g.eachRow(cursors, func() {
			g.eachVector(sizes, func(count int) {
				inputs := make([][]vec, count)
				for i, c := range cursors[1:] {
					registers := span(vec(i*count), count)
					g.read(registers, c, e.draws && i == 0)
					for n, r := range registers {
						inputs[n] = append(inputs[n], r)
					}
				}
				g.storeNext(g.evaluate(e, result, vec(f.arity*count), inputs...), cursors[0].at, cursors[0].step)
			})
		})
	})
}

func (g *generator) read(dst []vec, c cursor, draws bool) {
	if !draws {
		g.loadNext(dst, c.at, c.step)
		return
	}
	for _, r := range dst {
		g.loadDraws(r, c.at)
		g.add(c.at, c.step)
	}
}

func (g *generator) splat() string {
	return g.kernel("Splat", moveSignature, func() {
		cursors := g.cursors("dst", "x")
		g.eachRow(cursors, func() {
			g.broadcast(0, cursors[1].at)
			g.eachVector(inPairs, func(count int) { g.storeNext(make([]vec, count), cursors[0].at, cursors[0].step) })
		})
	})
}

// A reduction keeps two totals in the first registers, and loads up to eight fresh vectors.
const (
	totals, identity, mask vec = 0, 2, 3
	fresh, reducerSpare    vec = 4, 12
)

// fold combines count vectors from src on into as many from dst on.
func (g *generator) fold(r reduction, dst, src vec, count int) {
	for n := range vec(count) {
		e := newExpr(g.floatType, 2)
		if result := g.evaluate(e, r.combine(e, 0, 1), reducerSpare, []vec{src + n, dst + n})[0]; result != dst+n {
			g.copy(dst+n, result)
		}
	}
}

// reduceRows writes a Map that reduces the rows of x. Of the last vector of a
// row, it takes the lanes in which y is not 0.
func (g *generator) reduceRows(r reduction) string {
	return g.kernel("Row"+r.name, mapSignature, func() {
		cursors := g.cursors("dst", "x")
		dst, x := cursors[0], cursors[1]
		g.constant(identity, g.bits(r.identity))
		g.param(rowsLeft, "y_At")
		g.load(mask, rowsLeft, 0)
		g.eachRow(cursors, func() {
			g.copy(totals, identity)
			g.copy(totals+1, identity)
			g.addConst(vectorsLeft, -1)
			// Folding eight vectors as a tree shortens the chain of sums, and so its error.
			g.eachVector([]int{8, 2, 1}, func(count int) {
				for pair := range slices.Chunk(span(fresh, count), 2) {
					g.loadNext(pair, x.at, x.step)
				}
				for ; count > 2; count /= 2 {
					g.fold(r, fresh, fresh+vec(count/2), count/2)
				}
				g.fold(r, totals, fresh, count)
			})
			g.load(fresh, x.at, 0)
			g.constant(fresh+1, 0)
			g.choose(opEqual, fresh, mask, fresh+1, identity, fresh)
			g.fold(r, totals, fresh, 1)
			g.fold(r, totals, totals+1, 1)
			for bytes := g.bytes / 2; bytes >= g.size; bytes /= 2 {
				g.swap(fresh, totals, bytes)
				g.fold(r, totals, fresh, 1)
			}
			g.store(totals, dst.at, 0)
		})
	})
}

// foldColumns writes a Move that reduces the columns of x, and then folds that into dst.
func (g *generator) foldColumns(r reduction) string {
	const down gpr = 8
	return g.kernel("Column"+r.name, moveSignature, func() {
		cursors := g.cursors("dst", "x")
		dst, x := cursors[0], cursors[1]
		g.param(vectorsLeft, "cols")
		g.eachVector(inPairs, func(count int) {
			for _, total := range span(totals, count) {
				g.constant(total, g.bits(r.identity))
			}
			g.param(rowsLeft, "rows")
			g.move(down, x.row)
			top := g.place(g.newLabel("row"))
			g.move(x.at, down)
			g.loadNext(span(fresh, count), x.at, x.step)
			g.fold(r, totals, fresh, count)
			g.addParam(down, "x_Row")
			g.repeat(rowsLeft, 1, top)
			g.move(dst.at, dst.row)
			g.loadNext(span(fresh, count), dst.at, dst.step)
			g.fold(r, totals, fresh, count)
			g.storeNext(span(totals, count), dst.row, dst.step)
			for range count {
				g.add(x.row, x.step)
			}
		})
	})
}

// multiply writes a strip kernel. For each k it loads a row of the panel, and
// adds its product with each row's element of a to accumulators that stay in registers.
func (g *generator) multiply(rows, vectors int) string {
	const (
		panelsLeft gpr = iota
		depthLeft
		depth
		offset
		leg
		b
		bRow
		c
		a // and the next five
	)
	sum := func(i, j int) vec { return vec(i*vectors + j) }
	right, factors := span(sum(rows, 0), vectors), span(sum(rows+1, 0), 2)
	// eachRowOfC borrows the register offset.
	eachRowOfC := func(body func(i int)) {
		g.move(offset, c)
		for i := range rows {
			if body(i); i+1 < rows {
				g.addParam(offset, "c_Row")
			}
		}
	}
	return g.kernel(fmt.Sprintf("Multiply%dx%d", rows, vectors), stripSignature, func() {
		g.param(offset, "rows")
		for i := range gpr(rows) {
			g.loadInt(a+i, offset, 8*int(i))
			g.addParam(a+i, "a")
		}
		g.param(panelsLeft, "panels")
		g.param(b, "b_At")
		g.param(bRow, "b_Row")
		g.param(c, "c_At")

		nextPanel := g.place(g.newLabel("panel"))
		prefetchRow := func(base gpr) {
			for line := 0; line < vectors*g.bytes; line += 64 {
				g.prefetch(base, line)
			}
		}
		eachRowOfC(func(int) { prefetchRow(offset) })
		for _, r := range span(0, rows*vectors) {
			g.constant(r, 0)
		}
		g.param(depth, "depth")
		g.param(leg, "legs")
		g.loadInt(depthLeft, leg, 0)
		nextLeg := g.place(g.newLabel("leg"))
		g.loadInt(offset, leg, 8)
		g.add(offset, c)
		prefetchRow(offset)
		g.emit("PCALIGN", immediate(16))
		nextK := g.place(g.newLabel("k"))
		g.loadInt(offset, depth, 0)
		for j, r := range right {
			g.load(r, b, j*g.bytes)
		}
		for i := range rows {
			g.factor(factors[i%2], a+gpr(i), offset)
			for j, r := range right {
				g.fmaFactor(sum(i, j), r, factors[i%2])
			}
		}
		g.addConst(depth, 8)
		g.add(b, bRow)
		g.repeat(depthLeft, 1, nextK)
		g.addConst(leg, 16)
		g.loadInt(depthLeft, leg, 0)
		g.jumpIfSet(depthLeft, nextLeg)

		store := g.newLabel("store")
		g.param(offset, "add")
		g.skipIfBelow(offset, 1, store)
		eachRowOfC(func(i int) {
			for j, r := range right {
				g.load(r, offset, j*g.bytes)
				g.binary(opAdd, sum(i, j), sum(i, j), r)
			}
		})
		g.place(store)
		eachRowOfC(func(i int) {
			for j := range vectors {
				g.store(sum(i, j), offset, j*g.bytes)
			}
		})
		g.addParam(b, "b_Step")
		g.addConst(c, vectors*g.bytes)
		g.repeat(panelsLeft, 1, nextPanel)
	})
}
