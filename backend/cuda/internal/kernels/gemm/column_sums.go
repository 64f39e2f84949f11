package gemm

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Sums down an epilogue's columns: see csrc/sm90/gemm_column_sums.cuh.
const (
	maxColumnSums   = 4
	columnSumOps    = 2               // for each element, with its share of the shuffles
	firstSumCounter = maxCounters / 2 // stream-K has those before it
)

// planSummingEpilogue is planEpilogue for a kernel whose blocks can keep to their columns.
func planSummingEpilogue(g *plan.GEMM) (*epilogue, error) {
	summed, placeholder := *g, &plan.Buffer{DType: graph.F32}
	columns, rest := (*plan.Loop)(nil), withMomentsAsSums(&g.Epilogue)
	if sixteenBit(g.A.Buffer.DType) {
		columns, rest = splitColumnValues(rest, placeholder)
	}
	summed.Epilogue = *rest
	e, err := routeEpilogue(&summed, placeholder)
	if err == nil && columns != nil {
		e.columnValues, err = codegen.New(columns)
	}
	if err != nil {
		return nil, err
	}
	e.columnStores = slices.DeleteFunc(slices.Clone(g.Epilogue.Stores), func(s plan.Store) bool { return !s.Kind.ReducesColumns() })
	e.summedRows = g.M
	wide := slices.ContainsFunc(e.stores, func(a access) bool { return a.view.Buffer.DType.Size() > 2 })
	switch n := e.columnSums(); {
	case n > 0 && !sixteenBit(g.A.Buffer.DType):
		return nil, errors.New("only an epilogue in 16 bits sums columns")
	case n > maxColumnSums:
		return nil, fmt.Errorf("the epilogue has %d column sums, and there is room for %d", n, maxColumnSums)
	case g.Epilogue.Has(plan.ColumnMoments) && wide:
		return nil, errors.New("a variance from float32 sums of squares is only as accurate as 16-bit results")
	}
	return e, nil
}

// withMomentsAsSums has the sums of a value and of its square in place of its moments.
func withMomentsAsSums(l *plan.Loop) *plan.Loop {
	out := l.Clone()
	out.Stores = nil
	for _, s := range l.Stores {
		if s.Kind == plan.ColumnMoments {
			s.Kind = plan.ColumnSum
			out.Stores = append(out.Stores, s)
			s.Value = out.Apply(graph.Mul, s.Value, s.Value)
		}
		out.Stores = append(out.Stores, s)
	}
	return out
}

func (e *epilogue) columnSums() (n int) {
	for _, s := range e.columnStores {
		if n++; s.Kind == plan.ColumnMoments {
			n++
		}
	}
	return n
}

// columnSumsSource writes the members of the struct Epilogue that describe them.
func (e *epilogue) columnSumsSource() string {
	var b strings.Builder
	store := func(v plan.View, row int, value string) {
		v.Offset, v.Rows = v.At(row, 0), nil
		fmt.Fprintf(&b, "    *(body.%s) = cast<%s>(f32(%s));\n", e.body.Address(v), codegen.Type(v.Buffer.DType), value)
	}
	k := 0
	for _, s := range e.columnStores {
		if s.Kind == plan.ColumnSum {
			store(s.View, 0, fmt.Sprintf("sums[%d]", k))
			k++
			continue
		}
		fmt.Fprintf(&b, "    const ColumnMoments m%d = moments_of(sums + %[1]d, %d);\n", k, e.summedRows)
		store(s.View, 0, fmt.Sprintf("m%d.mean", k))
		store(s.View, 1, fmt.Sprintf("m%d.variance", k))
		k += 2
	}
	return fmt.Sprintf("  static constexpr int kColumnSums = %d;\n  FG_INLINE void store_column(Index col, const double* sums) const {\n%s  }\n", k, &b)
}

// sumUnit is what the number of clusters must be a multiple of, for each to keep to its columns.
func (p *problem) sumUnit(c config) int {
	if p.epilogue.columnSums() == 0 || c.streams() {
		return 1
	}
	return codegen.CeilDiv(p.N, c.width*c.clusterN)
}

func (p *problem) holdsColumnSums(c config) bool {
	return p.epilogue.columnSums() == 0 || max(p.gpu.SMs, p.summedColumns(c)/c.width) <= firstSumCounter
}

func (p *problem) summedColumns(c config) int { return codegen.RoundUp(p.N, c.width*c.clusterN) }

// numberSumParts gives a place to each of the blocks of a launch that sum the same columns.
func numberSumParts(members []member) {
	if members[0].epilogue.columnSums() == 0 {
		return
	}
	parts := 0
	for i, m := range members {
		c := m.config
		m.conv.firstSumPart, members[i].config.rasterGroup = parts, 1
		parts += (m.blocks(c) - c.stream.helpers*c.cluster()) / (m.summedColumns(c) / c.width)
	}
	partials := &plan.Buffer{DType: graph.F32, Len: parts * members[0].epilogue.columnSums() * members[0].summedColumns(members[0].config)}
	for _, m := range members {
		m.conv.sumParts, m.conv.partialSums = parts, partials
	}
}
