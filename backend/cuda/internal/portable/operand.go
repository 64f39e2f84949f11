package portable

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/emit"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// operand is a matrix whose rows are its outer axis and whose columns are K.
type operand struct{ plan.Matrix }

func leftOperand(m plan.Matrix) operand { return operand{m} }

func rightOperand(m plan.Matrix) operand {
	m.Rows, m.Cols = m.Cols, m.Rows
	return operand{m}
}

// spread estimates the sectors that a warp touches if it reads along d.
func spread(d plan.Dims, size int) int {
	const warpSize, sectorBytes = 32, 32
	if d.Len() == 1 {
		return warpSize + 1 // one thread would do all the reading
	}
	sectors := map[int]bool{}
	n := min(d.Len(), warpSize)
	for i := range n {
		sectors[d.At(i)*size/sectorBytes] = true
	}
	return len(sectors) * warpSize / n
}

// define writes the operand's struct for portable_tiles.cuh.
func (o operand) define(name string, extent, k int, wide bool) string {
	size := o.Buffer.DType.Size()
	deep := spread(o.Cols, size) <= spread(o.Rows, size)
	along, length := o.View, k
	if !deep {
		along.Rows, along.Cols, length = o.Cols, o.Rows, extent
	}
	run := emit.Pow2Factor(length, emit.Run(along, emit.VectorBytes/size, o.Batch...))
	return fmt.Sprintf(`struct %s {
  using Element = %s;
  using Index = %s;
  static constexpr Index kExtent = %d;
  static constexpr bool kDeep = %t;
  static constexpr int kRun = %d;
  const Element* base;
  static FG_INLINE Index batch(Index i) { return Index(%d) + %s; }
  static FG_INLINE Index outer(Index i) { return %s; }
  static FG_INLINE Index depth(Index i) { return %s; }
};
`, name, emit.Type(o.Buffer.DType), emit.IndexType(wide), extent, deep, run,
		o.Offset, emit.Offset(o.Batch, "i"), emit.Offset(o.Rows, "i"), emit.Offset(o.Cols, "i"))
}
