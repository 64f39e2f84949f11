package portable

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The kernel's operands are matrices whose rows are their outer axis and whose columns are K, and so are their scales.

func transposed(m plan.Matrix) plan.Matrix {
	if m.View = m.Transpose(); m.Scales != nil {
		m.Scales = new(transposed(*m.Scales))
	}
	return m
}

// tileType is the type in which elements are multiplied.
func tileType(d graph.DType) graph.DType {
	if d.IsFP8() {
		return graph.BF16
	}
	return d
}

func isWide(o plan.Matrix) bool {
	return codegen.Wide(o.View, o.Batch...) || o.Scales != nil && isWide(*o.Scales)
}

// bindOperand adds the parameters that the operand's struct needs to sig, and returns the braced list that builds it.
func bindOperand(sig *codegen.Signature, name string, o plan.Matrix) string {
	values := []string{sig.Add(codegen.In(name, o.Buffer))}
	if o.Scales != nil {
		values = append(values, bindOperand(sig, name+"_scales", *o.Scales))
	}
	return codegen.Braces(values...)
}

// spread estimates the sectors that a warp touches if it reads along d.
func spread(d layout.Layout, size int) int {
	if d.Len() == 1 {
		return arch.WarpSize + 1 // one thread would do all the reading
	}
	sectors := map[int]bool{}
	n := min(d.Len(), arch.WarpSize)
	for i := range n {
		sectors[d.At(i)*size/arch.SectorBytes] = true
	}
	return len(sectors) * arch.WarpSize / n
}

// reading says along which axis o is read, and how many elements at a time. A line's last run may reach into its padding.
func reading(o plan.Matrix) (kMajor bool, run int) {
	size, along := o.Buffer.DType.Size(), o.View
	if kMajor = spread(o.Cols, size) <= spread(o.Rows, size); !kMajor {
		along = o.Transpose()
	}
	length, run := along.Cols.Len(), codegen.Run(along, codegen.VectorBytes/tileType(o.Buffer.DType).Size(), o.Batch...)
	if along.Rows = layout.Concat(o.Batch, along.Rows); codegen.RoundUp(length, run)-length > along.Slack() {
		run = codegen.Pow2Factor(length, run)
	}
	return kMajor, run
}

// ReadsVectors reports whether the kernel reads all of p's operands 16 bytes at a time.
func ReadsVectors(p *plan.GEMM) bool {
	narrow := func(o plan.Matrix) bool {
		_, run := reading(o)
		return run*o.Buffer.DType.Size() < codegen.VectorBytes
	}
	return !narrow(p.A) && !slices.ContainsFunc(p.Rights(), func(b plan.Matrix) bool { return narrow(transposed(b)) })
}

// operandSource writes the operand's struct for sm80/gemm_tiles.cuh.
func operandSource(name string, o plan.Matrix, extent, k int, wide bool) string {
	kMajor, run := reading(o)
	rest, scales := 0, ""
	if kMajor {
		rest = k % run
	}
	if o.Scales != nil {
		scales = operandSource("Scales", *o.Scales, extent, codegen.CeilDiv(k, plan.Block), wide) + "  Scales scales;\n"
	}
	return fmt.Sprintf(`struct %s {
  using Element = %s;
  using Index = %s;
  static constexpr Index kExtent = %d;
  static constexpr bool kKMajor = %t, kScaled = %t;
  static constexpr int kRun = %d, kRest = %d;
  const Element* base;
  static FG_INLINE Index batch(Index i) { return Index(%d) + %s; }
  static FG_INLINE Index outer(Index i) { return %s; }
  static FG_INLINE Index depth(Index i) { return %s; }
%s};
`, name, codegen.Type(o.Buffer.DType), codegen.IndexType(wide), extent, kMajor, o.Scales != nil, run, rest,
		o.Offset, codegen.Offset(o.Batch, "i"), codegen.Offset(o.Rows, "i"), codegen.Offset(o.Cols, "i"), scales)
}
