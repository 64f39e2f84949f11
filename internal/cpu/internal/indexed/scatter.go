package indexed

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A row is summed in levels, so that a long sum does not drift: once a level
// has taken fanIn terms, it becomes one term of the next.
const levels, fanIn = 4, 128

// scatter is a job whose tasks are blocks of the table. Each adds up the rows
// that belong to it in the order of the selection, so no two write one element.
type scatter struct {
	pair
	adds                 bool
	height, down, across int
	add                  simd.Map
	zero                 simd.Operand
	sums                 [levels]work.Area
	hits                 work.Area // counts the terms of each row
	// The selection's rows for block i of the table are order[starts[i]:starts[i+1]].
	order, starts []int
}

// CompileScatter prepares a step whose work is s.
func CompileScatter(env *work.Env, step *plan.Step, s *plan.Scatter) work.Step {
	p := &scatter{pair: newPair(env, step, s.Indexed), adds: s.Adds, order: make([]int, s.Count)}
	rowBytes := p.set.Pad(p.width) * p.set.Size
	p.height = min(s.Size, work.Ceil(32<<10, rowBytes))
	p.down, p.across = work.Ceil(s.Size, p.height), work.Ceil(s.Inner, p.width)
	p.add, p.zero, p.hits = p.set.Map(graph.Add), p.set.Constant(0), env.ReserveInts(p.height)
	for level := range p.sums {
		p.sums[level] = env.Reserve(p.height * rowBytes)
	}
	p.starts = make([]int, p.down+2)
	return p
}

// Run implements work.Step.
func (s *scatter) Run(t *work.Team) error {
	if err := s.check(0); err != nil {
		return err
	}
	// A counting sort, whose cursors end up as the starts of the next blocks.
	clear(s.starts)
	for _, index := range s.list() {
		s.starts[int(index)/s.height+2]++
	}
	for i := 2; i < len(s.starts); i++ {
		s.starts[i] += s.starts[i-1]
	}
	for i, index := range s.list() {
		cursor := &s.starts[int(index)/s.height+1]
		s.order[*cursor] = i
		*cursor++
	}
	t.Do(s, s.Outer*s.down*s.across, work.Cycles(s.cycles()+float64(s.Table.Len)/4))
	return nil
}

// Task implements work.Job.
func (s *scatter) Task(w *work.Worker, task int) {
	outer, block, col := task/s.across/s.down, task/s.across%s.down, task%s.across*s.width
	first, cols := block*s.height, min(s.width, s.Inner-col)
	rows, vectors := min(s.height, s.Size-first), s.set.Vectors(cols)
	var sums [levels]simd.Operand
	terms, used := s.order[s.starts[block]:s.starts[block+1]], 0
	if s.adds && len(terms) == 0 {
		return
	}
	for reach := 1; used == 0 || used < levels && reach <= len(terms); used, reach = used+1, reach*fanIn {
		sums[used] = s.set.Dense(w.Scratch(s.sums[used]), cols)
		s.set.Copy(rows, vectors, sums[used], s.zero)
	}
	hits, indices := w.Ints(s.hits, rows), s.list()
	clear(hits)
	for _, i := range terms {
		row := int(indices[i]) - first
		sum := sums[0].Down(row)
		s.add(1, vectors, sum, sum, s.read(w, s.selection, tile.Rect{Row: outer*s.Count + i, Col: col, Rows: 1, Cols: cols}), simd.Operand{})
		hits[row]++
		for level, n := 1, hits[row]; level < used && n%fanIn == 0; level, n = level+1, n/fanIn {
			next := sums[level].Down(row)
			s.add(1, vectors, next, next, sum, simd.Operand{})
			s.set.Copy(1, vectors, sum, s.zero)
			sum = next
		}
	}
	for _, level := range sums[1:used] {
		s.add(rows, vectors, sums[0], sums[0], level, simd.Operand{})
	}
	if !s.adds {
		s.table.Store(sums[0], tile.Rect{Row: outer*s.Size + first, Col: col, Rows: rows, Cols: cols})
		return
	}
	for row, n := range hits {
		if at, sum := (tile.Rect{Row: outer*s.Size + first + row, Col: col, Rows: 1, Cols: cols}), sums[0].Down(row); n > 0 {
			old := s.set.Dense(w.Scratch(s.row), cols) // not in place, which would read into another task's rows
			s.table.Load(old, at)
			s.add(1, vectors, sum, sum, old, simd.Operand{})
			s.table.Store(sum, at)
		}
	}
}
