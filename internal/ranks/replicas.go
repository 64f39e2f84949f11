package ranks

import (
	"fmt"
	"hash/crc32"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mem"
	"github.com/fusegraph/fusegraph/internal/mesh"
)

// Input is a whole tensor that a rank takes its shard from.
type Input struct {
	Name string
	Spec mesh.Spec
	Data graph.Tensor // without bytes, it is not compared
}

// Compare returns an error if two ranks that hold the same shard of an input have different values in it.
func (w *World) Compare(m mesh.Mesh, inputs []Input) error {
	if w.connect == nil || len(inputs) == 0 {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	sums := make([]int64, len(inputs)) // 0 for none
	for i, in := range inputs {
		if shard := in.Data.Bytes; shard != nil {
			if in.Spec != (mesh.Spec{}) {
				shard = make([]byte, len(shard)/parts(m, in.Spec))
				m.Cut(shard, in.Data.Bytes, in.Spec, w.ranks[0], in.Data.DType.Size())
			}
			sums[i] = 1 + int64(crc32.ChecksumIEEE(shard))
		}
	}
	return w.together(answer{doing: comparing, what: uint64(len(inputs))}, func([]answer) error {
		shared, err := w.runOnce(w.sharing(len(mem.Bytes(sums))), w.flat(), backend.Arg{Host: mem.Bytes(sums)})
		if err != nil {
			return err
		}
		all := mem.As[int64](shared)
		for i, in := range inputs {
			for rank := range w.size {
				first := firstHolder(m, in.Spec, rank)
				if a, b := all[first*len(inputs)+i], all[rank*len(inputs)+i]; a != b && a != 0 && b != 0 {
					return fmt.Errorf("ranks %d and %d have different values in input %q, of which they hold the same part. Give every rank the same values: "+
						"Gorgonia's initializers are seeded by the clock, so fill weights from a file or a seeded generator", first, rank, in.Name)
				}
			}
		}
		return nil
	})
}

// firstHolder is the least rank that holds the same shard as the given one.
func firstHolder(m mesh.Mesh, spec mesh.Spec, rank int) int {
	first := 0
	for _, axis := range spec.Axes() {
		first += m.Coord(rank, axis) * m[axis+1:].Size()
	}
	return first
}
