package attention

import (
	"unsafe"

	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// stretch is consecutive queries of one sequence. Query i sees key j if
// lo <= j-i <= hi and from <= j < to, all in row numbers.
type stretch struct {
	first, count int
	from, to     int
	lo, hi       int
}

// geometry cuts the queries of each batch entry into stretches. With sequences it
// does so on each run, and an entry may leave some of its stretches empty.
type geometry struct {
	step               *plan.Step
	width, blocks      int // the most queries in a stretch; stretches for an entry
	stretches          []stretch
	queryList, keyList *work.Binding
}

// sequence is the rows of its queries and of its keys.
type sequence struct{ firstQuery, endQuery, firstKey, endKey int }

func newGeometry(env *work.Env, step *plan.Step, a *plan.Attention, width int) geometry {
	g := geometry{step: step, width: width, blocks: work.Ceil(a.Queries, width)}
	s := a.Sequences
	if s == nil {
		g.stretches = g.cut(nil, a, sequence{0, a.Queries, 0, a.Keys})
		return g
	}
	// Each edge of a sequence may cut a stretch in two.
	if g.blocks++; s.Packed {
		g.blocks += s.Count
	}
	g.stretches, g.queryList, g.keyList = make([]stretch, a.Batch*g.blocks), env.Bind(s.Queries), env.Bind(s.Keys)
	return g
}

func (g *geometry) at(entry, i int) stretch {
	if g.queryList == nil {
		return g.stretches[i]
	}
	return g.stretches[entry*g.blocks+i]
}

// cut appends the stretches of a sequence.
func (g *geometry) cut(out []stretch, a *plan.Attention, s sequence) []stretch {
	diagonal := s.firstKey - s.firstQuery
	if a.Sequences != nil && a.Sequences.BottomRight {
		diagonal = s.endKey - s.endQuery
	}
	lo, hi := a.Lo+diagonal, a.Hi+diagonal
	for first := s.firstQuery; first < s.endQuery; first += g.width {
		count := min(g.width, s.endQuery-first)
		out = append(out, stretch{first, count, max(s.firstKey, first+lo), min(s.endKey, first+count+hi), lo, hi})
	}
	return out
}

// update reads this run's sequences. Queries outside them form sequences with no keys.
func (g *geometry) update(a *plan.Attention) error {
	s := a.Sequences
	if s == nil {
		return nil
	}
	queries, err := g.read(g.queryList, s, a.Queries)
	if err != nil {
		return err
	}
	keys, err := g.read(g.keyList, s, a.Keys)
	if err != nil {
		return err
	}
	clear(g.stretches)
	if s.Packed {
		out := g.cut(g.stretches[:0], a, sequence{endQuery: int(queries[0])})
		for n := range s.Count {
			out = g.cut(out, a, sequence{int(queries[n]), int(queries[n+1]), int(keys[n]), int(keys[n+1])})
		}
		g.cut(out, a, sequence{firstQuery: int(queries[s.Count]), endQuery: a.Queries})
		return nil
	}
	for n := range s.Count {
		out := g.cut(g.stretches[n*g.blocks:][:0], a, sequence{endQuery: int(queries[n]), endKey: int(keys[n])})
		g.cut(out, a, sequence{firstQuery: int(queries[n]), endQuery: a.Queries})
	}
	return nil
}

// read returns lengths or offsets, if they fit the given number of rows.
func (g *geometry) read(b *work.Binding, s *plan.Sequences, rows int) ([]int64, error) {
	list, least := unsafe.Slice((*int64)(b.At), listLength(s)), int64(0)
	for _, n := range list {
		if n < least || n > int64(rows) {
			return nil, &plan.IndexError{Step: g.step, Index: n, Size: rows}
		}
		if s.Packed {
			least = n
		}
	}
	return list, nil
}

func listLength(s *plan.Sequences) int {
	if s.Packed {
		return s.Count + 1
	}
	return s.Count
}
