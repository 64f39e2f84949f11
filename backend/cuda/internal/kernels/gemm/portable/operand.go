package portable

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// operand is a matrix whose rows are its outer axis and whose columns are K.
type operand struct {
	plan.Matrix
	scales *operand // of MXFP8
}

func leftOperand(m plan.Matrix) operand {
	o := operand{Matrix: m}
	if m.Scales != nil {
		o.scales = &operand{Matrix: *m.Scales}
	}
	return o
}

func rightOperand(m plan.Matrix) operand {
	o := leftOperand(m)
	for x := &o; x != nil; x = x.scales {
		x.View = x.Transpose()
	}
	return o
}

// tileType is the type in which elements are multiplied.
func tileType(d graph.DType) graph.DType {
	if d.IsFP8() {
		return graph.BF16
	}
	return d
}

func (o operand) wide() bool {
	return codegen.Wide(o.View, o.Batch...) || o.scales != nil && o.scales.wide()
}

// bind adds the parameters that the operand's struct needs to sig, and returns the braced list that builds it.
func (o operand) bind(sig *codegen.Signature, name string) string {
	values := []string{sig.Add(codegen.In(name, o.Buffer))}
	if o.scales != nil {
		values = append(values, o.scales.bind(sig, name+"_scales"))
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

// define writes the operand's struct for sm80/gemm_tiles.cuh.
func (o operand) define(name string, extent, k int, wide bool) string {
	size := o.Buffer.DType.Size()
	kMajor := spread(o.Cols, size) <= spread(o.Rows, size)
	along, length := o.View, k
	if !kMajor {
		along, length = o.Transpose(), extent
	}
	run := codegen.Pow2Factor(length, codegen.Run(along, codegen.VectorBytes/tileType(o.Buffer.DType).Size(), o.Batch...))
	scales := ""
	if o.scales != nil {
		scales = o.scales.define("Scales", extent, codegen.CeilDiv(k, plan.Block), wide) + "  Scales scales;\n"
	}
	return fmt.Sprintf(`struct %s {
  using Element = %s;
  using Index = %s;
  static constexpr Index kExtent = %d;
  static constexpr bool kKMajor = %t, kScaled = %t;
  static constexpr int kRun = %d;
  const Element* base;
  static FG_INLINE Index batch(Index i) { return Index(%d) + %s; }
  static FG_INLINE Index outer(Index i) { return %s; }
  static FG_INLINE Index depth(Index i) { return %s; }
%s};
`, name, codegen.Type(o.Buffer.DType), codegen.IndexType(wide), extent, kMajor, o.scales != nil, run,
		o.Offset, codegen.Offset(o.Batch, "i"), codegen.Offset(o.Rows, "i"), codegen.Offset(o.Cols, "i"), scales)
}
