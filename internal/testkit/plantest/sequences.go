package plantest

import (
	"math/rand/v2"
	"slices"
	"sort"

	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (m Memory) ints(b *plan.Buffer) []int64 { return mem.As[int64](m[b]) }

// visible returns the first key that a query sees, and the one after the last.
func (e evaluator) visible(a *plan.Attention, q position) (from, to int) {
	firstQuery, endQuery, firstKey, endKey, d := 0, a.Queries, 0, a.Keys, 0
	if s := a.Sequences; s != nil {
		queries, keys := e.ints(s.Queries), e.ints(s.Keys)
		if !s.Packed {
			endQuery, endKey = int(queries[q.batch]), int(keys[q.batch])
		} else {
			n := sort.Search(s.Count-1, func(n int) bool { return int(queries[n+1]) > q.row })
			firstQuery, endQuery, firstKey, endKey = int(queries[n]), int(queries[n+1]), int(keys[n]), int(keys[n+1])
		}
		if s.BottomRight {
			d = endKey - firstKey - (endQuery - firstQuery)
		}
	}
	if q.row < firstQuery || q.row >= endQuery {
		return 0, 0
	}
	diagonal := firstKey + q.row - firstQuery + d
	from = max(firstKey, diagonal+a.Lo)
	return from, max(from, min(endKey, diagonal+a.Hi+1))
}

// limits gives the number of rows that each of a's lists of lengths or offsets must fit.
func limits(a *plan.Attention) map[*plan.Buffer]int {
	s := a.Sequences
	switch {
	case s == nil:
		return nil
	case s.Queries == s.Keys:
		return map[*plan.Buffer]int{s.Keys: min(a.Queries, a.Keys)}
	}
	return map[*plan.Buffer]int{s.Queries: a.Queries, s.Keys: a.Keys}
}

func (e evaluator) checkSequences(w plan.Work, a *plan.Attention) error {
	for b, rows := range limits(a) {
		least := int64(0)
		for _, n := range e.ints(b) {
			if n < least || n > int64(rows) {
				return &plan.IndexError{Step: &plan.Step{Work: w}, Index: n, Size: rows}
			}
			if a.Sequences.Packed {
				least = n
			}
		}
	}
	return nil
}

// fillSequences draws lengths or offsets that fit.
func (m Memory) fillSequences(a *plan.Attention, seed uint64) {
	for b, rows := range limits(a) {
		stream := uint64(0)
		if b == a.Sequences.Keys {
			stream = 1
		}
		source, list := rand.New(rand.NewPCG(seed, stream)), m.ints(b)
		for i := range list {
			list[i] = source.Int64N(int64(rows) + 1)
		}
		if a.Sequences.Packed {
			slices.Sort(list)
		}
	}
}
