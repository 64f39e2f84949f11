package plantest

import (
	"math/rand/v2"

	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// pairs calls visit with each element of the selection and its element of the table.
func (e evaluator) pairs(w plan.Work, x *plan.Indexed, visit func(selected, table int)) error {
	for i, index := range mem.As[int64](e.Memory[x.Indices]) {
		if _, skips := w.(*plan.Overwrite); skips && index == -1 {
			continue
		}
		if index < 0 || index >= int64(x.Size) {
			return &plan.IndexError{Step: &plan.Step{Work: w}, Index: index, Size: x.Size, Row: i}
		}
		for outer := range x.Outer {
			for inner := range x.Inner {
				visit((outer*x.Count+i)*x.Inner+inner, (outer*x.Size+int(index))*x.Inner+inner)
			}
		}
	}
	return nil
}

func (e evaluator) gather(g *plan.Gather) (Result, error) {
	out := Result{}
	err := e.pairs(g, &g.Indexed, func(selected, table int) { out.add(g.Selection, selected, e.at(g.Table, table)) })
	if err != nil {
		return nil, err
	}
	return out, nil
}

func (e evaluator) scatter(s *plan.Scatter) (Result, error) {
	sums := make([]Element, s.Table.Len)
	for i := range sums {
		if sums[i].Index = i; s.Adds {
			sums[i].Value = e.at(s.Table, i)
		}
	}
	err := e.pairs(s, &s.Indexed, func(selected, table int) { sums[table].Value += e.at(s.Selection, selected) })
	if err != nil {
		return nil, err
	}
	return Result{s.Table: sums}, nil
}

// overwrite lists the whole table, so that rows which must stay are checked too.
func (e evaluator) overwrite(o *plan.Overwrite) (Result, error) {
	old, all := e.Tensor(o.Table), make([]Element, o.Table.Len)
	for i := range all {
		all[i] = Element{i, old.At(i)}
	}
	err := e.pairs(o, &o.Indexed, func(selected, table int) { all[table].Value = e.at(o.Selection, selected) })
	if err != nil {
		return nil, err
	}
	return Result{o.Table: all}, nil
}

// fillDistinct picks distinct rows of the table, with -1 at every fourth index and once the rows run out.
func (m Memory) fillDistinct(x *plan.Indexed, seed uint64) {
	rows, indices := rand.New(rand.NewPCG(seed, 0)).Perm(x.Size), m.Tensor(x.Indices)
	for i := range x.Count {
		if indices.Set(i, -1); i < len(rows) && i%4 != 3 {
			indices.Set(i, float64(rows[i]))
		}
	}
}
