// Package classifier runs what follows a classifier's logits: the check of its labels,
// its loss with the gradient, and the choice of the largest.
package classifier

import (
	"fmt"
	"math"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	blockThreads = 256
	// minClasses give a block enough of a row. Shorter rows fit a loop's registers, and a loop also takes on its neighbours.
	minClasses = 4096
	// cellBytes is enough shared memory for a row's reductions.
	cellBytes = 1 << 10
)

// CheckLabels adds the launch that runs c.
func CheckLabels(s *codegen.Sequence, c *plan.CheckLabels) {
	least := "least_integer<i64>()"
	if c.Strict {
		least = "0"
	}
	s.Add(codegen.Kernel{
		Name: s.Name, Header: "common/cross_entropy.cuh",
		Signature:  codegen.Signature{codegen.In("labels", c.In), codegen.Out("copy", c.Out), {Type: "i64*", Name: "fault", Arg: kernel.Fault{}}},
		Statements: codegen.Call(fmt.Sprintf("check_labels<%d, %s, %d>", c.In.Len, least, c.Size), "labels", "copy", "fault"),
		Blocks:     codegen.CeilDiv(c.In.Len, blockThreads), Threads: blockThreads,
	})
}

// rowShape says how a block passes over its row.
type rowShape struct {
	threads, resident int // blocks on an SM, so that one loads while another stores
	inFlight          int // packs for each thread
	keeps             bool
}

// CrossEntropyCandidates offers to run c, if its rows are long.
func CrossEntropyCandidates(c *plan.CrossEntropy, gpu arch.Arch) ([]kernel.Candidate, error) {
	if c.Cols < minClasses || c.Cols > math.MaxInt32 {
		return nil, fmt.Errorf("its rows have %d classes, and the kernel takes %d to %d", c.Cols, minClasses, math.MaxInt32)
	}
	y := rowShape{threads: 512, resident: 2, inFlight: 4, keeps: true}
	for y.threads > 128 && y.threads*y.inFlight*codegen.VectorBytes*2 > c.Cols*c.Logits.Buffer.DType.Size() {
		y.threads, y.resident = y.threads/2, y.resident*2
	}
	return codegen.Only(gpu, func(s *codegen.Sequence) { y.add(s, c) }), nil
}

func (y rowShape) add(s *codegen.Sequence, c *plan.CrossEntropy) {
	d, width, kept := c.Logits.Buffer.DType, packWidth(c.Logits, c.Gradient), 0
	if c.Gradient.Buffer != nil && y.keeps {
		kept = min(c.Cols/width, (s.GPU.SharedBytes/y.resident-2*cellBytes)/(width*d.Size()))
	}
	k := codegen.Kernel{
		Name: s.Name, Header: "common/cross_entropy.cuh",
		Blocks: c.Rows, Threads: y.threads, Resident: y.resident, SharedBytes: kept*width*d.Size() + cellBytes,
	}
	if d == graph.F64 { // its exponentials need more registers
		k.Resident = 0
	}
	k.Definitions = fmt.Sprintf(`struct X {
  using Real = %s;
  static constexpr u32 kCols = %d, kKept = %d;
  static constexpr u64 kLogitStride = %d, kLabelStride = %d, kLossStride = %d, kUpstreamStride = %d, kGradientStride = %d;
  static constexpr int kWidth = %d, kThreads = %d, kInFlight = %d;
  static constexpr f64 kSmoothing = %x;
};
`, realOf(d), c.Cols, kept, stride(c.Logits), stride(c.Labels), stride(c.Losses), stride(c.Upstream), stride(c.Gradient),
		width, y.threads, y.inFlight, c.Smoothing)
	upstream := "nullptr"
	if c.Upstream.Buffer != nil {
		upstream = pointer(&k, "upstream", c.Upstream)
	}
	k.Statements = codegen.Call("cross_entropy<X>", pointer(&k, "logits", c.Logits), pointer(&k, "labels", c.Labels),
		pointer(&k, "losses", c.Losses), upstream, pointer(&k, "gradient", c.Gradient))
	s.Add(k)
}

// pointer adds a parameter for v's first element, and returns its name. A view of no buffer is a pointer to void.
func pointer(k *codegen.Kernel, name string, v plan.View) string {
	if v.Buffer == nil {
		return "static_cast<void*>(nullptr)"
	}
	p := codegen.Out(name, v.Buffer)
	p.Arg = kernel.At(v.Buffer, v.Offset)
	return k.Signature.Add(p)
}

func stride(v plan.View) int {
	s, _ := v.Rows.Stride()
	return s
}

// packWidth is the most elements that one instruction can move, from the start of every row of the views.
func packWidth(views ...plan.View) int {
	width := codegen.VectorBytes
	for _, v := range views {
		if v.Buffer != nil {
			width = codegen.Pow2Factor(v.Offset|stride(v), min(width, codegen.VectorBytes/v.Buffer.DType.Size()))
		}
	}
	return width
}

func realOf(d graph.DType) string {
	if d == graph.F64 {
		return "f64"
	}
	return "f32"
}
