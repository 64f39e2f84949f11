// Package cell runs one step of a recurrence, a plan.Cell, in one launch.
package cell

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

var elementTypes = []graph.DType{graph.BF16, graph.F16, graph.F32}

// problem is a cell that the kernel can run.
type problem struct {
	*plan.GEMM
	gpu      arch.Arch
	epilogue *epilogue
	early    bool // the weights are complete before the prior kernel ends
}

// Candidates offers the best tiling. It has no name for the tuner, which times a kernel alone, and so would not see the overlap.
func Candidates(c *plan.Cell, gpu arch.Arch) ([]kernel.Candidate, error) {
	p, err := analyze(c, gpu)
	if err != nil {
		return nil, err
	}
	t, ok := p.bestTiling()
	if !ok {
		return nil, errors.New("the weights do not fit the card's shared memory, or the rows are too many")
	}
	most := gpu.Cell.Most16
	if p.A.Buffer.DType == graph.F32 {
		most = gpu.Cell.Most32
	}
	if p.M*p.N*p.K > most {
		return nil, errors.New("so large a product gains more by a GEMM's kernel than a launch costs")
	}
	return codegen.Only(gpu, func(s *codegen.Sequence) { p.add(s, t) }), nil
}

func analyze(c *plan.Cell, gpu arch.Arch) (*problem, error) {
	g := c.GEMM
	_, evenRows := g.A.Rows.Stride()
	_, evenCols := g.A.Cols.Stride()
	_, evenWeights := g.B.Cols.Stride()
	switch along, ok := g.B.Rows.Stride(); {
	case !gpu.WGMMA:
		return nil, errors.New("the GPU has neither clusters nor dependent launch")
	case g.Batch != 1 || g.B2 != nil || g.Sum != nil || g.Swap() != 0 || g.Exact || !slices.Contains(elementTypes, g.A.Buffer.DType):
		return nil, errors.New("it takes one product of 16-bit or float32 matrices, on tensor cores")
	case !evenRows || !evenCols || !evenWeights || !ok || along != 1 && g.K > 1 || codegen.Wide(g.A.View) || codegen.Wide(g.B.View):
		return nil, errors.New("the operands are not plain matrices, with the weights contiguous along K")
	}
	e, err := newEpilogue(c)
	return &problem{GEMM: g, gpu: gpu, epilogue: e, early: c.Follows || g.B.Buffer.Unwritten()}, err
}

const configSource = `struct Cfg {
  using Elem = %s;
  static constexpr bool kTF32 = %t, kEarly = %t;
  static constexpr u32 kM = %d, kK = %d, kParts = %d, kUnits = %d;
  static constexpr u32 kRows = %d, kTileUnits = %d, kSplitK = %d, kRowGroups = %d, kColGroups = %d, kSharedBytes = %d;
  static constexpr u32 kRowStride = %d, kDepthStride = %d, kRun = %d, kWeightStride = %d, kWeightRun = %d;
};
struct Epilogue : Generated {
  FG_INLINE void load_others(Loaded& in, Index row, Index col) const { %s}
  static FG_INLINE void set_sums(Loaded& in, const Pack<f32, kWidth> (&sums)[Cfg::kParts]) { %s}
};
`

func (p *problem) add(s *codegen.Sequence, t tiling) {
	e := p.epilogue
	var loads, sums strings.Builder
	for i, in := range e.Instrs {
		if part := slices.Index(e.sums, i); part >= 0 {
			fmt.Fprintf(&sums, "in.r%d = sums[%d]; ", i, part)
		} else if in.Kind == plan.Load {
			fmt.Fprintf(&loads, "in.r%d = load_r%[1]d(row, col); ", i)
		}
	}
	body, err := codegen.New(e.Loop)
	if err != nil {
		s.Fail(err)
		return
	}
	k := codegen.Kernel{
		Name: s.Name, Header: "sm90/cell.cuh", SkeletonWaits: true, Resident: p.resident(t),
		Blocks: p.blocks(t), Threads: threads, SharedBytes: p.sharedBytes(t),
	}
	if t.splitK > 1 {
		k.Cluster = t.splitK
	}
	rowStride, _ := p.A.Rows.Stride()
	depthStride, _ := p.A.Cols.Stride()
	weightStride, _ := p.B.Cols.Stride()
	k.Definitions = body.Struct("Generated", codegen.Shape{Width: p.width(t)}) + fmt.Sprintf(configSource,
		codegen.Type(p.A.Buffer.DType), p.TF32, p.early, p.M, p.K, p.parts(), e.Cols,
		t.rows, t.units, t.splitK, t.rowGroups, t.colGroups, k.SharedBytes,
		rowStride, depthStride, run(p.A.View), weightStride, run(p.B.Transpose()), &loads, &sums)
	operand := func(name string, v plan.View) string {
		return k.Signature.Add(codegen.Param{Type: "const Cfg::Elem*", Name: name, Arg: kernel.At(v.Buffer, v.Offset)})
	}
	a, b := operand("a", p.A.View), operand("b", p.B.View)
	k.Statements = codegen.Call("cell::Block<Cfg>{"+a+", "+b+"}.run", "[=] { return Epilogue"+body.Bind(&k.Signature, 0)+"; }")
	for i, param := range k.Signature {
		if at, ok := param.Arg.(kernel.Pointer); ok && at.Buffer == e.Instrs[e.sums[0]].View.Buffer {
			k.Signature[i].Arg = kernel.Pointer{} // it is never followed
		}
	}
	s.Add(k)
}

// run is the number of elements of a row that one instruction reads. A row's last run may reach into what follows it, but not beyond the buffer.
func run(v plan.View) int {
	return codegen.Run(v, codegen.Pow2Factor(v.Buffer.Len, codegen.VectorBytes/v.Buffer.DType.Size()))
}
