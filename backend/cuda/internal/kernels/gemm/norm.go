package gemm

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// maxNormParts is the most tiles that may span a normalized row: see csrc/sm90/gemm_norm.cuh.
const maxNormParts = 32

// splitAtNorm cuts an epilogue that reduces rows in two. The first part stores the norm's operand
// in a view with no buffer yet, and the second takes that operand for its accumulators.
func splitAtNorm(p *plan.GEMM) (before, after *plan.Loop, err error) {
	l := &p.Epilogue
	x, ok := normOperand(l)
	switch {
	case !ok:
		return nil, nil, errors.New("the epilogue reduces rows, and not as a norm does")
	case !sixteenBit(p.A.Buffer.DType) || p.B2 != nil:
		return nil, nil, errors.New("only a single GEMM in 16 bits takes a norm")
	}
	after = l.Clone()
	after.Instrs[x] = plan.Instr{Kind: plan.Accumulator2}
	after = after.Prune(after.Stores)
	for i, axes := range after.Varies() {
		switch in := &after.Instrs[i]; {
		case in.Kind == plan.Accumulator2:
			in.Kind = plan.Accumulator
		case in.Kind != plan.Apply && axes == plan.ByRow|plan.ByCol || in.Draws():
			return nil, nil, errors.New("the epilogue's results need another matrix than the norm's operand")
		}
	}
	if p.Swap() != 0 {
		return nil, nil, errors.New("the norm's operand swaps columns")
	}
	return l.Prune([]plan.Store{{Value: x, View: plan.Dense(nil, l.Rows, l.Cols)}}), after, nil
}

// normOperand finds x, if l's row reductions are the sum of x², or the sum of x and that of (x - mean)².
func normOperand(l *plan.Loop) (x int, ok bool) {
	sums := l.Reductions()
	if len(sums) == 0 || len(sums) > 2 || slices.ContainsFunc(sums, func(i int) bool { return l.Instrs[i].Kind != plan.RowSum }) {
		return 0, false
	}
	square := l.Instrs[l.Instrs[sums[len(sums)-1]].Args[0]]
	if square.Op != graph.Mul || square.Args[0] != square.Args[1] {
		return 0, false
	}
	if len(sums) == 1 {
		return square.Args[0], true
	}
	x, centred := l.Instrs[sums[0]].Args[0], l.Instrs[square.Args[0]]
	if centred.Op != graph.Sub || centred.Args[0] != x {
		return 0, false
	}
	mean := l.Instrs[centred.Args[1]]
	by, scales := map[graph.Op]float64{graph.Mul: 1 / float64(l.Cols), graph.Div: float64(l.Cols)}[mean.Op]
	return x, scales && mean.Args[0] == sums[0] && l.Instrs[mean.Args[1]].Kind == plan.Const && float32(l.Instrs[mean.Args[1]].Value) == float32(by)
}

// inTwoPasses gives the loop that the kernel evaluates twice for a norm. The first pass takes only its
// first store, and replaces the accumulators by that. The second takes the others, and reads those as Accumulator2.
func inTwoPasses(p *plan.GEMM, placeholder *plan.Buffer) (*plan.Loop, error) {
	l, after, err := splitAtNorm(p)
	if err != nil {
		return nil, err
	}
	l.Stores[0].View.Buffer = placeholder
	l.Inline(after, l.Add(plan.Instr{Kind: plan.Accumulator2}))
	return l, nil
}

// normParts is the number of blocks that share a row's statistics.
func (p *problem) normParts(c config) int {
	if !p.epilogue.norms {
		return 1
	}
	return codegen.CeilDiv(p.N, c.width)
}

// holdsNorm reports whether c can have all the tiles of a row in work at once.
func (p *problem) holdsNorm(c config) bool {
	return !p.epilogue.norms || !c.streams() && c.clusterN == 1 && p.normParts(c) <= min(maxNormParts, p.gpu.SMs/c.cluster()) &&
		kernel.TallyBytes+p.mailboxBytes(c) <= kernel.AwaitedTallyBytes
}

// mailboxBytes is the room for two words of 64 bits for each row that a block has in work.
func (p *problem) mailboxBytes(c config) int {
	rows := c.tileM
	if c.schedule == pingPong {
		rows *= 2
	}
	return p.blocks(c) * rows * 2 * 8
}

// bindMailboxes adds a parameter for them to sig. They follow the counters.
func bindMailboxes(sig *codegen.Signature) string {
	return fmt.Sprint(sig.Add(codegen.Param{Type: "float*", Name: "mailboxes", Arg: kernel.Tally{Awaited: true}}), " + ", kernel.TallyBytes/4)
}

// SeparateNormCycles estimates g with the norm of its epilogue in a loop of its own. It is +Inf if g has no norm.
func SeparateNormCycles(g *plan.GEMM, gpu arch.Arch) float64 {
	before, after, err := splitAtNorm(g)
	if err != nil {
		return math.Inf(1)
	}
	if g.M*g.Batch <= boxRows { // so few rows are normalized for less by the GEMM that reads them
		return 0
	}
	operand := &plan.Buffer{DType: g.A.Buffer.DType, Len: before.Rows * before.Cols}
	before.Stores[0].View.Buffer = operand
	rest := *g
	rest.Epilogue = *before
	p, err := analyze(&rest, gpu)
	if err != nil {
		return math.Inf(1)
	}
	cycles := p.libraryCycles()
	for _, c := range p.configs() {
		cycles = min(cycles, p.cycles(c))
	}
	return cycles + gpu.GEMM.LaunchCycles + gpu.GEMM.RowLoopCycles + p.memoryCycles(float64(operand.Bytes()*max(2, len(after.StoresOf(plan.Each)))))
}
