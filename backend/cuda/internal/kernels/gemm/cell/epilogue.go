package cell

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// An epilogue within these limits leaves two blocks the registers to share an SM.
const maxParts, maxInstrs, maxLoads, maxAmaxes = 8, 192, 24, 4

// epilogue is all of a cell's loops as one, with a column for each unit.
type epilogue struct {
	*plan.Loop
	// sums are the instructions that give each part's accumulator. They are loads, of a buffer that does not exist.
	sums []int
}

func newEpilogue(c *plan.Cell) (*epilogue, error) {
	g := c.GEMM
	loops, units := append([]*plan.Loop{&g.Epilogue}, c.Loops...), g.N
	for _, l := range loops {
		rows, cols := l.Reduces()
		if l.Compute != graph.F32 || rows || cols || l.Has(plan.PerRow) || l.Rows*l.Cols%g.M != 0 {
			return nil, errors.New("its loops are pointwise in f32, over whole rows")
		}
		units = layout.GCD(units, l.Rows*l.Cols/g.M)
	}
	if slices.ContainsFunc(loops, func(l *plan.Loop) bool { return l.Rows*l.Cols > maxParts*g.M*units }) {
		return nil, fmt.Errorf("a loop's columns are more than %d equal parts", maxParts)
	}
	e, sums := &epilogue{Loop: &plan.Loop{Rows: g.M, Cols: units, Compute: graph.F32}}, &plan.Buffer{DType: graph.F32, Len: g.M * g.N}
	for start := 0; start < g.N; start += units {
		e.sums = append(e.sums, e.Add(plan.Instr{Kind: plan.Load, View: plan.View{Buffer: sums, Offset: start, Rows: layout.Of(g.M, g.N), Cols: layout.Dense(units)}}))
	}
	for i, l := range loops {
		// With the weights on the left, the program's tensors have a row for each unit.
		if !e.take(l, false, i > 0) && (i == 0 || !e.take(l, true, true)) {
			return nil, errors.New("a loop reads a result at another unit than the one that computes it")
		}
	}
	loads := 0
	for _, in := range e.Instrs {
		if in.Kind == plan.Load {
			loads++
		}
	}
	switch {
	case slices.ContainsFunc(e.Stores, func(s plan.Store) bool { return s.View.Overlaps(g.A.View) || s.View.Overlaps(g.B.View) }):
		return nil, errors.New("a loop overwrites an operand")
	case len(e.Instrs) > maxInstrs || len(e.StoresOf(plan.AbsMax)) > maxAmaxes || loads > maxLoads:
		return nil, errors.New("the loops are too large")
	}
	e.Stores = slices.DeleteFunc(e.Stores, func(s plan.Store) bool { return slices.Contains(c.Private, s.View.Buffer) })
	return e, nil
}

// take adds each part of l's columns, or of its rows if it is transposed, or else changes nothing.
// If l continues the loops so far, it must read one of their results.
func (e *epilogue) take(l *plan.Loop, transposed, continues bool) bool {
	cols := l.Rows * l.Cols / e.Rows
	if transposed {
		cols = e.Rows
	}
	l, ok := l.Flatten().Unflatten(cols, 1)
	if transposed {
		l = l.Transpose()
	}
	m := merger{Loop: e.Clone(), earlier: e.Loop}
	for part := 0; ok && part*e.Cols < l.Cols; part++ {
		ok = m.addPart(l, part, e.sums)
	}
	if ok = ok && (m.continues || !continues); ok {
		e.Loop = m.Loop
	}
	return ok
}

// merger appends one loop to earlier ones, and hands it their results in registers.
type merger struct {
	*plan.Loop
	earlier   *plan.Loop
	continues bool // it has read one of those
}

func (m *merger) addPart(l *plan.Loop, part int, sums []int) bool {
	l = l.Clone()
	for _, v := range l.Views() {
		parts, cols, ok := v.Cols.Split(m.Cols)
		if !ok {
			return false
		}
		v.Offset, v.Cols = v.Offset+parts.At(part), cols
	}
	numbers := make([]int, len(l.Instrs))
	for i, in := range l.Instrs {
		in.Args = slices.Clone(in.Args)
		for k, a := range in.Args {
			in.Args[k] = numbers[a]
		}
		ok := true
		switch in.Kind {
		case plan.Accumulator:
			numbers[i] = sums[part]
		case plan.Load:
			numbers[i], ok = m.load(in)
		default:
			numbers[i] = m.Add(in)
		}
		if !ok {
			return false
		}
	}
	for _, s := range l.Stores {
		if slices.ContainsFunc(m.earlier.Views(), func(v *plan.View) bool { return v.Overlaps(s.View) }) {
			return false
		}
		s.Value = numbers[s.Value]
		m.store(s)
	}
	return true
}

// store adds s, or has it share the amax of another part.
func (m *merger) store(s plan.Store) {
	i := slices.IndexFunc(m.Stores, func(old plan.Store) bool { return s.Kind == plan.AbsMax && old.View.Equal(s.View) })
	if i < 0 {
		m.Stores = append(m.Stores, s)
		return
	}
	m.Stores[i].Value = m.Apply(graph.Max, m.Apply(graph.Abs, m.Stores[i].Value), m.Apply(graph.Abs, s.Value))
}

// load returns the instruction that gives in's value, unless another thread may store that.
func (m *merger) load(in plan.Instr) (int, bool) {
	if i := slices.IndexFunc(m.earlier.Stores, func(s plan.Store) bool { return s.Kind == plan.Each && s.View.Equal(in.View) }); i >= 0 {
		m.continues = true
		return m.earlier.Stores[i].Value, slices.Contains(elementTypes, in.View.Buffer.DType) // other stores convert
	}
	if i := slices.IndexFunc(m.Instrs, func(old plan.Instr) bool { return old.Kind == plan.Load && old.View.Equal(in.View) }); i >= 0 {
		return i, true
	}
	return m.Add(in), !slices.ContainsFunc(m.earlier.Stores, func(s plan.Store) bool { return s.View.Overlaps(in.View) })
}
