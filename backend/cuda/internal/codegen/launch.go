package codegen

import (
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Kernel is a call of a skeleton on a one-dimensional grid.
type Kernel struct {
	Name        string
	Header      string // the file of csrc that holds the skeleton; unless SkeletonWaits, it includes common/grid.cuh
	Definitions string
	Signature   Signature
	Statements  string

	Blocks, Threads int
	Resident        int  // blocks that must fit one SM, which caps registers; 0 for no cap
	Unbounded       bool // leaves the launch bounds out
	SharedBytes     int
	Cluster         int // blocks; 0 for none
	// SkeletonWaits is set if the skeleton waits for the prior grid itself, after a prologue.
	SkeletonWaits bool

	instances int // runs of the same code along the grid's y axis; 0 counts as 1
}

// Launch writes the kernel's source.
func (k Kernel) Launch(gpu arch.Arch) kernel.Launch {
	const form = `%s#include %q

%s
extern "C" __global__ void %s%s(%v) {
  %s
}
`
	var bounds string
	if k.Resident > 0 {
		bounds = fmt.Sprintf("__launch_bounds__(%d, %d) ", k.Threads, k.Resident)
	} else if !k.Unbounded {
		bounds = fmt.Sprintf("__launch_bounds__(%d) ", k.Threads)
	}
	if !k.SkeletonWaits {
		k.Statements = "follow_prior_grid();\n  " + k.Statements
	}
	return kernel.Launch{
		Name: k.Name, Source: fmt.Sprintf(form, Includes, k.Header, k.Definitions, bounds, k.Name, k.Signature, k.Statements),
		Grid: [3]int{k.Blocks, max(k.instances, 1)}, Block: [3]int{k.Threads}, Cluster: k.Cluster,
		SharedBytes: k.SharedBytes, Dependent: gpu.PDL, Args: k.Signature.Args(),
	}
}

// Sequence collects the launches of one step. Loops address its scratch memory
// through placeholder buffers, as they would any other.
type Sequence struct {
	GPU arch.Arch

	kernels []Kernel
	scratch []*plan.Buffer
	bytes   int
	err     error
}

// Scratch reserves n elements of scratch memory.
func (s *Sequence) Scratch(d graph.DType, n int) *plan.Buffer {
	b := &plan.Buffer{DType: d, Len: n, Offset: s.bytes}
	s.scratch = append(s.scratch, b)
	s.bytes += RoundUp(b.Bytes(), plan.Align)
	return b
}

// Add appends a launch of k.
func (s *Sequence) Add(k Kernel) { s.kernels = append(s.kernels, k) }

// Fail makes Recipe return err, unless that is nil or an error came before it.
func (s *Sequence) Fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

// Recipe returns the launches, with the placeholder buffers turned into scratch addresses.
func (s *Sequence) Recipe() (kernel.Recipe, error) {
	if s.err != nil {
		return kernel.Recipe{}, s.err
	}
	r := kernel.Recipe{Scratch: s.bytes}
	for _, k := range s.kernels {
		if k.Blocks > math.MaxInt32 {
			return kernel.Recipe{}, fmt.Errorf("kernel %s needs %d blocks, more than a grid holds: use smaller tensors", k.Name, k.Blocks)
		}
		l := k.Launch(s.GPU)
		r.Launches = append(r.Launches, l)
		for i, arg := range l.Args {
			if p, ok := arg.(kernel.Pointer); ok && slices.Contains(s.scratch, p.Buffer) {
				l.Args[i] = kernel.Pointer{Bytes: p.Buffer.Offset + p.Bytes}
			}
		}
	}
	return r, nil
}

// CeilDiv is a/b, rounded up.
func CeilDiv(a, b int) int { return (a + b - 1) / b }

// RoundUp is the least multiple of unit that is at least n.
func RoundUp(n, unit int) int { return CeilDiv(n, unit) * unit }

// CeilPow2 is the least power of two that is at least n, which is positive.
func CeilPow2(n int) int { return 1 << bits.Len(uint(n-1)) }

// Pow2Factor is the largest power of two that divides n and limit, itself a power of two.
func Pow2Factor(n, limit int) int { return (n | limit) & -(n | limit) }
