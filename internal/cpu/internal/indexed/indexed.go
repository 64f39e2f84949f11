// Package indexed runs the steps that take or give indices.
package indexed

import (
	"unsafe"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// pair is a table and a selection, each viewed as rows of Inner elements.
type pair struct {
	plan.Indexed
	step             *plan.Step
	set              *simd.Set
	table, selection *tile.View
	indices          *work.Binding
	width            int // elements of a row that move at once
	row              work.Area
}

func newPair(env *work.Env, step *plan.Step, x plan.Indexed) pair {
	set := env.ISA.F32
	if x.Table.DType.Size() == 8 || x.Selection.DType.Size() == 8 || !x.Table.DType.IsFloat() {
		set = env.ISA.F64
	}
	p := pair{Indexed: x, step: step, set: set, indices: env.Bind(x.Indices), width: min(x.Inner, 1024)}
	p.table = tile.NewView(env, set, plan.Dense(x.Table, x.Outer*x.Size, x.Inner))
	p.selection = tile.NewView(env, set, plan.Dense(x.Selection, x.Outer*x.Count, x.Inner))
	p.row = env.Reserve(set.Pad(p.width) * set.Size)
	return p
}

func (p *pair) list() []int64 { return unsafe.Slice((*int64)(p.indices.At), p.Count) }

// check finds the first index that is below least or past the table.
func (p *pair) check(least int64) error {
	for row, index := range p.list() {
		if index < least || index >= int64(p.Size) {
			return &plan.IndexError{Step: p.step, Index: index, Size: p.Size, Row: row}
		}
	}
	return nil
}

// read returns part of a row, in place if possible.
func (p *pair) read(w *work.Worker, v *tile.View, r tile.Rect) simd.Operand {
	row, ok := v.Alias(r)
	if !ok {
		row = p.set.Dense(w.Scratch(p.row), r.Cols)
		v.Load(row, r)
	}
	return row
}

func (p *pair) copyRow(w *work.Worker, dst *tile.View, to int, src *tile.View, from int) {
	if p.Table.DType == p.Selection.DType {
		n := p.Inner * dst.Size
		copy(unsafe.Slice((*byte)(unsafe.Add(dst.At, to*n)), n), unsafe.Slice((*byte)(unsafe.Add(src.At, from*n)), n))
		return
	}
	for col := 0; col < p.Inner; col += p.width {
		cols := min(p.width, p.Inner-col)
		dst.Store(p.read(w, src, tile.Rect{Row: from, Col: col, Rows: 1, Cols: cols}), tile.Rect{Row: to, Col: col, Rows: 1, Cols: cols})
	}
}

// cycles is the rough cost of moving the selection.
func (p *pair) cycles() float64 { return float64(p.Outer*p.Count) * (30 + float64(p.Inner)/2) }

// gather is a job whose tasks are ranges of the selection's rows.
type gather struct {
	pair
	rows int // in a task
}

// CompileGather prepares a step whose work is g.
func CompileGather(env *work.Env, step *plan.Step, g *plan.Gather) work.Step {
	return &gather{newPair(env, step, g.Indexed), work.Ceil(8192, g.Inner+16)}
}

// Run implements work.Step.
func (g *gather) Run(t *work.Team) error {
	if err := g.check(0); err != nil {
		return err
	}
	t.Do(g, work.Ceil(g.Outer*g.Count, g.rows), work.Cycles(g.cycles()))
	return nil
}

// Task implements work.Job.
func (g *gather) Task(w *work.Worker, task int) {
	indices := g.list()
	for to := task * g.rows; to < min(g.Outer*g.Count, (task+1)*g.rows); to++ {
		g.copyRow(w, g.selection, to, g.table, to/g.Count*g.Size+int(indices[to%g.Count]))
	}
}

// overwrite is a job with a task for each of the Outer tables. Should an index
// repeat, its last row wins.
type overwrite struct{ pair }

// CompileOverwrite prepares a step whose work is o.
func CompileOverwrite(env *work.Env, step *plan.Step, o *plan.Overwrite) work.Step {
	return &overwrite{newPair(env, step, o.Indexed)}
}

// Run implements work.Step.
func (o *overwrite) Run(t *work.Team) error {
	if err := o.check(-1); err != nil {
		return err
	}
	t.Do(o, o.Outer, work.Cycles(o.cycles()))
	return nil
}

// Task implements work.Job.
func (o *overwrite) Task(w *work.Worker, outer int) {
	for i, index := range o.list() {
		if index >= 0 {
			o.copyRow(w, o.table, outer*o.Size+int(index), o.selection, outer*o.Count+i)
		}
	}
}
