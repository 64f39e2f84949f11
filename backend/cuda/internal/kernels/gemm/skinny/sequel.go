package skinny

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// maxHeads is the tickets that the tally holds for each member.
const maxHeads = (kernel.TallyBytes - kernel.AmaxTallyBytes) / 4 / maxMembers

// sequel is a loop over the heads of a member's result.
type sequel struct {
	of    *plan.Loop
	heads int
	redirected
}

// newSequel returns nil if no sequel of c reads g's results.
func newSequel(g *plan.GEMM, c *plan.Chain) (*sequel, error) {
	_, results := g.Epilogue.Buffers()
	i := slices.IndexFunc(c.Sequels, func(l *plan.Loop) bool { return len(loadsOf(l, results)) > 0 })
	if i < 0 {
		return nil, nil
	}
	l := c.Sequels[i]
	reads, _ := l.Buffers()
	_, written := c.Buffers()
	in := loadsOf(l, results)[0]
	stored := func(s plan.Store) bool { return s.View.Buffer == in.Buffer && isDense(s.View, g.M, g.N) }
	switch {
	case len(loadsOf(l, written)) > 1 || !slices.ContainsFunc(g.Epilogue.Stores, stored) || !isDense(in, l.Rows, l.Cols) || l.Rows*l.Cols != g.M*g.N || g.N%l.Cols != 0:
		return nil, errors.New("a sequel's rows are not the heads of one result")
	case l.Cols%packWidth != 0 || l.Cols > packWidth*arch.WarpSize || g.N/l.Cols > maxHeads:
		return nil, errors.New("a sequel's heads are too many, or do not fit a warp in whole packs")
	case l.Compute != graph.F32 || len(l.Draws()) > 0 || len(l.Reductions()) == 0 || len(l.Instrs) > maxEpilogueInstrs || len(reads) > maxEpilogueLoads ||
		len(l.StoresOf(plan.PerRow)) > 1 || len(l.StoresOf(plan.Each))+len(l.StoresOf(plan.PerRow)) < len(l.Stores):
		return nil, errors.New("its sequels are small, compute in f32, draw no random numbers, and reduce only rows")
	}
	s := &sequel{of: l, heads: g.N / l.Cols}
	err := s.redirect(l, s.heads, c)
	if err == nil && len(s.loop.StoresOf(plan.PerRow)) > 1 {
		err = errors.New("a sequel stores a head's value in one place")
	}
	return s, err
}

func loadsOf(l *plan.Loop, buffers []*plan.Buffer) (views []plan.View) {
	for _, in := range l.Instrs {
		if in.Kind == plan.Load && slices.Contains(buffers, in.View.Buffer) {
			views = append(views, in.View)
		}
	}
	return views
}

const sequelSource = `struct Sequel%[1]d : skinny::Heads<%[2]d> {
  static constexpr u32 kLanes = %[3]d;
  SequelBody%[1]d body;
  %[4]s
  struct Indices { %[5]s};
  FG_INLINE Indices indices_of(u32 row) const { return {%[6]s}; }
  FG_INLINE void finish(const SequelBody%[1]d::Results& out, Indices ahead, u32 row, u32 head, u32 col) const {
%[7]s  }
};
`

// source defines the struct of the n-th member's sequel.
func (s *sequel) source(n int) string {
	if s == nil {
		return fmt.Sprintf("using Sequel%d = skinny::NoSequel;\n", n)
	}
	code := s.code(func(k int, row string) string {
		if s.loop.Stores[k].Kind == plan.PerRow {
			return fmt.Sprintf("if (col == 0) body.store_row(out, %s * kHeads + head);", row)
		}
		return fmt.Sprintf("body.store_s%d(out.s%[1]d, %s * kHeads + head, col);", k, row)
	})
	return s.body.Struct(fmt.Sprint("SequelBody", n), codegen.Shape{Width: packWidth}) +
		fmt.Sprintf(sequelSource, n, s.heads, codegen.CeilPow2(s.of.Cols/packWidth), code.pointers, code.indices, strings.TrimPrefix(code.loads, ", "), code.stores)
}

// bind adds the parameters of the n-th member's sequel, and returns the braced list that builds it.
func (s *sequel) bind(n int, sig *codegen.Signature) string {
	if s == nil {
		return codegen.Braces()
	}
	tally := sig.Add(codegen.Param{Type: "u32*", Name: "tickets", Arg: kernel.Tally{}})
	return codegen.Braces(append([]string{codegen.Braces(fmt.Sprint(tally, " + ", kernel.AmaxTallyBytes/4+n*maxHeads))}, s.fields(sig)...)...)
}
