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
	// An SM runs smThreads of the loss, each with inFlight packs at once. A block has
	// few enough that a row takes minRounds of those, but at least minRowThreads.
	smThreads, inFlight, minRounds, minRowThreads = 1024, 2, 4, 128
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

// CrossEntropyCandidates offers to run c, if its rows are long.
func CrossEntropyCandidates(c *plan.CrossEntropy, gpu arch.Arch) ([]kernel.Candidate, error) {
	if c.Cols < minClasses || c.Cols > math.MaxInt32 {
		return nil, fmt.Errorf("its rows have %d classes, and the kernel takes %d to %d", c.Cols, minClasses, math.MaxInt32)
	}
	return codegen.Only(gpu, func(s *codegen.Sequence) { crossEntropy(s, c) }), nil
}

// rowThreads is the size of a block. Several on an SM let one load while another stores, but it gains more to hold a row whole.
func rowThreads(c *plan.CrossEntropy, gpu arch.Arch) int {
	rowBytes, threads := c.Cols*c.Logits.Buffer.DType.Size(), smThreads/2
	if c.Gradient.Buffer != nil && c.Logits.Buffer.DType != graph.F64 && rowBytes > gpu.SharedBytes/2 {
		return smThreads
	}
	for threads > minRowThreads && threads*inFlight*codegen.VectorBytes*minRounds > rowBytes {
		threads /= 2
	}
	return threads
}

func crossEntropy(s *codegen.Sequence, c *plan.CrossEntropy) {
	d, width, threads, kept := c.Logits.Buffer.DType, packWidth(c.Logits, c.Gradient), rowThreads(c, s.GPU), 0
	resident := smThreads / threads
	if c.Gradient.Buffer != nil && width*d.Size() == codegen.VectorBytes {
		kept = min(c.Cols/width, (s.GPU.SharedBytes/resident-2*cellBytes)/codegen.VectorBytes)
	}
	k := codegen.Kernel{
		Name: s.Name, Header: "common/cross_entropy.cuh",
		Blocks: c.Rows, Threads: threads, Resident: resident, SharedBytes: kept*width*d.Size() + cellBytes,
	}
	if d == graph.F64 { // its exponentials need more registers
		k.Resident = 1
	}
	k.Definitions = fmt.Sprintf(`struct X {
  using Real = %s;
  static constexpr u32 kCols = %d, kKept = %d;
  static constexpr u64 kLogitStride = %d, kLabelStride = %d, kLossStride = %d, kUpstreamStride = %d, kGradientStride = %d;
  static constexpr int kWidth = %d, kThreads = %d, kInFlight = %d;
  static constexpr f64 kSmoothing = %x;
};
`, realOf(d), c.Cols, kept, stride(c.Logits), stride(c.Labels), stride(c.Losses), stride(c.Upstream), stride(c.Gradient),
		width, threads, inFlight, c.Smoothing)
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
