package attention

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// dense is a row-major operand in a buffer that stands for scratch memory.
func dense(d graph.DType, size [4]int) Operand {
	stride := [4]int{size[1] * size[2] * size[3], size[2] * size[3], size[3], 1}
	return Operand{plan.Heads{Buffer: &plan.Buffer{DType: d, Len: size[0] * stride[0]}, Stride: stride}, size}
}

// prepared starts r with a launch that fills standIn, and gives that buffer scratch memory.
func prepared(r kernel.Recipe, standIn *plan.Buffer, first kernel.Launch) kernel.Recipe {
	start := paddedTo(r.Scratch, plan.Align)
	place := func(p kernel.Pointer) kernel.Pointer {
		if p.Buffer == standIn {
			return kernel.Pointer{Bytes: start + p.Bytes}
		}
		return p
	}
	r = kernel.Recipe{Launches: slices.Insert(r.Launches, 0, first), Scratch: start + standIn.Bytes()}
	for _, l := range r.Launches {
		for i, arg := range l.Args {
			switch arg := arg.(type) {
			case kernel.Pointer:
				l.Args[i] = place(arg)
			case kernel.TensorMap:
				arg.Base = place(arg.Base)
				l.Args[i] = arg
			}
		}
	}
	return r
}

const prepareThreads = 256
