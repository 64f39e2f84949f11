package skinny

import (
	"errors"
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// An epilogue within these limits leaves two blocks the registers to share an SM.
const maxEpilogueInstrs, maxEpilogueLoads = 64, 6

// member is one GEMM of a launch.
type member struct {
	*plan.GEMM
	swap       int
	redirected         // the epilogue, with a swapped accumulator as the second
	sequel     *sequel // or nil
}

func newMember(g *plan.GEMM, c *plan.Chain) (*member, error) {
	m, loop := &member{GEMM: g, swap: g.Swap()}, g.Epilogue.Clone()
	loads, _ := loop.Buffers()
	switch {
	case g.Sum != nil:
		return nil, errors.New("it sums no operand")
	case loop.Compute != graph.F32 || !loop.Pointwise() || len(loop.Draws()) > 0:
		return nil, errors.New("its epilogues are pointwise in f32, and draw no random numbers")
	case len(loop.Instrs) > maxEpilogueInstrs || len(loads) > maxEpilogueLoads:
		return nil, errors.New("the epilogue is too large")
	}
	for i, in := range loop.Instrs {
		if in.Swap == 0 {
			continue
		}
		if in.Swap != m.swap || g.B2 != nil {
			return nil, errors.New("its epilogues read at most two accumulators")
		}
		loop.Instrs[i] = plan.Instr{Kind: plan.Accumulator2}
	}
	err := m.redirect(loop, 1, c)
	if err == nil {
		m.sequel, err = newSequel(g, c)
	}
	return m, err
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
  Sequel%[1]d sequel;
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
	code := m.code(func(k int, row string) string { return fmt.Sprintf("body.store_s%d(out.s%[1]d, %s, col);", k, row) })
	return m.body.Struct(fmt.Sprint("Epilogue", n), codegen.Shape{Width: width}) + m.sequel.source(n) +
		fmt.Sprintf(memberSource, n, firstUnit, m.units(c), m.N, apart, m.swap, code.pointers, code.indices, code.loads, code.stores)
}

// bind adds the parameters of the n-th member, whose weights have the given maps, and returns the expression that builds it.
func (m *member) bind(n int, sig *codegen.Signature, maps []string) string {
	fields := append([]string{codegen.Braces(maps[0], maps[len(maps)-1])}, m.fields(sig)...)
	return fmt.Sprint("Member", n, codegen.Braces(append(fields, m.sequel.bind(n, sig))...))
}
