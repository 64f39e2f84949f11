package skinny

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// An epilogue within these limits leaves two blocks the registers to share an SM.
const maxEpilogueInstrs, maxEpilogueLoads = 64, 6

// member is one GEMM of a launch.
type member struct {
	*plan.GEMM
	swap int
	// loop is the epilogue with a swapped accumulator as the second, and a store for each of writes.
	loop   *plan.Loop
	body   *codegen.Body
	writes []rowWrite
}

// rowWrite is an overwrite, as a store whose row is the index.
type rowWrite struct {
	*plan.Overwrite
	store int
}

func newMember(g *plan.GEMM, c *plan.Chain) (*member, error) {
	m := &member{GEMM: g, swap: g.Swap(), loop: g.Epilogue.Clone()}
	loads, _ := m.loop.Buffers()
	switch {
	case g.Sum != nil:
		return nil, errors.New("it sums no operand")
	case m.loop.Compute != graph.F32 || !m.loop.Pointwise() || len(m.loop.Draws()) > 0:
		return nil, errors.New("its epilogues are pointwise in f32, and draw no random numbers")
	case len(m.loop.Instrs) > maxEpilogueInstrs || len(loads) > maxEpilogueLoads:
		return nil, errors.New("the epilogue is too large")
	}
	for i, in := range m.loop.Instrs {
		if in.Swap == 0 {
			continue
		}
		if in.Swap != m.swap || g.B2 != nil {
			return nil, errors.New("its epilogues read at most two accumulators")
		}
		m.loop.Instrs[i] = plan.Instr{Kind: plan.Accumulator2}
	}
	m.loop.Stores = nil
	for _, s := range g.Epilogue.Stores {
		for _, o := range c.Overwrites {
			if o.Selection == s.View.Buffer && o.Outer == 1 && o.Count == g.M && o.Inner == g.N && isDense(s.View, g.M, g.N) {
				m.writes = append(m.writes, rowWrite{o, len(m.loop.Stores)})
				m.loop.Stores = append(m.loop.Stores, plan.Store{Value: s.Value, View: plan.Dense(o.Table, o.Size, o.Inner)})
			}
		}
		if !slices.Contains(c.Private, s.View.Buffer) {
			m.loop.Stores = append(m.loop.Stores, s)
		}
	}
	var err error
	m.body, err = codegen.New(m.loop)
	return m, err
}

func isDense(v plan.View, rows, cols int) bool {
	return v.Offset == 0 && slices.Equal(v.Flatten(rows, cols).Cols, layout.Dense(rows*cols))
}

// units is the number of m's units under c.
func (m *member) units(c config) int {
	if m.B2 != nil {
		return codegen.CeilDiv(m.N, c.boxCols)
	}
	return codegen.CeilDiv(m.N, c.halves*c.boxCols)
}

const memberSource = `struct Member%[1]d : skinny::Columns<Cfg, %[2]d, %[3]d, %[4]d, %[5]d, %[6]d> {
  Epilogue%[1]d body;
  %[7]s
  struct Ahead { Epilogue%[1]d::Loaded in; %[8]s} ahead;
  FG_INLINE void load_ahead(u32 row, u32 col) { ahead = {body.load(row, col)%[9]s}; }
  FG_INLINE void finish(u32 row, u32 col, const f32* first, const f32* second) const {
    const auto out = body.compute(ahead.in, row, col, first, second);
%[10]s  }
};
`

// source defines the struct of the n-th member, whose units start at firstUnit.
func (m *member) source(n, firstUnit int, c config, width int) string {
	apart := max(m.swap, c.boxCols)
	if m.B2 != nil {
		apart = 0
	}
	var pointers, indices, loads, stores strings.Builder
	for k := range m.loop.Stores {
		i := slices.IndexFunc(m.writes, func(w rowWrite) bool { return w.store == k })
		if i < 0 {
			fmt.Fprintf(&stores, "    body.store_s%d(out.s%[1]d, row, col);\n", k)
			continue
		}
		fmt.Fprintf(&pointers, "const i64* indices%d; i64* fault%[1]d; ", k)
		fmt.Fprintf(&indices, "i64 index%d; ", k)
		fmt.Fprintf(&loads, ", indices%d[row]", k)
		fmt.Fprintf(&stores, "    if (skinny::written_row<%d>(ahead.index%d, fault%[2]d)) body.store_s%[2]d(out.s%[2]d, ahead.index%[2]d, col);\n", m.writes[i].Size, k)
	}
	return m.body.Struct(fmt.Sprint("Epilogue", n), codegen.Shape{Width: width}) +
		fmt.Sprintf(memberSource, n, firstUnit, m.units(c), m.N, apart, m.swap, &pointers, &indices, &loads, &stores)
}

// bind adds the parameters of the n-th member, whose weights have the given maps, and returns the expression that builds it.
func (m *member) bind(n int, sig *codegen.Signature, maps []string) string {
	fields := []string{codegen.Braces(maps[0], maps[len(maps)-1]), m.body.Bind(sig, 0)}
	for _, w := range m.writes {
		fields = append(fields, sig.Add(codegen.In("indices", w.Indices)), sig.Add(codegen.Param{Type: "i64*", Name: "fault", Arg: kernel.Fault{}}))
	}
	return fmt.Sprint("Member", n, codegen.Braces(fields...))
}
