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
	Header      string // the file of csrc that holds the skeleton; it includes common/grid.cuh
	Definitions string
	Params      string
	Args        []kernel.Arg
	Statements  string

	Blocks, Threads int
	Resident        int // blocks that must fit one multiprocessor, which caps registers; 0 for no cap
	SharedBytes     int

	twins int // further runs of the same code along the grid's y axis, whose arguments follow in Args
}

// launch writes the kernel's source.
func (k Kernel) launch(gpu arch.Arch) (kernel.Launch, error) {
	if k.Blocks > math.MaxInt32 {
		return kernel.Launch{}, fmt.Errorf("kernel %s needs %d blocks, more than a grid holds: use smaller tensors", k.Name, k.Blocks)
	}
	bounds := fmt.Sprint(k.Threads)
	if k.Resident > 0 {
		bounds += fmt.Sprint(", ", k.Resident)
	}
	if k.twins > 0 {
		k = k.dispatching()
	}
	source := fmt.Sprintf("%s#include %q\n\n%s\nextern \"C\" __global__ void __launch_bounds__(%s) %s(%s) {\n  follow_prior_grid();\n  %s\n}\n",
		Includes, k.Header, k.Definitions, bounds, k.Name, k.Params, k.Statements)
	return kernel.Launch{
		Name: k.Name, Source: source, Args: k.Args, SharedBytes: k.SharedBytes,
		Grid: [3]int{k.Blocks, k.twins + 1}, Block: [3]int{k.Threads}, Dependent: gpu.PDL,
	}, nil
}

// Sequence collects the launches of one step. Loops address its scratch memory
// through stand-in buffers, as they would any other.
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

// Recipe returns the launches, with the stand-in buffers turned into scratch addresses.
func (s *Sequence) Recipe() (kernel.Recipe, error) {
	if s.err != nil {
		return kernel.Recipe{}, s.err
	}
	r := kernel.Recipe{Scratch: s.bytes}
	for _, k := range s.kernels {
		l, err := k.launch(s.GPU)
		if err != nil {
			return kernel.Recipe{}, err
		}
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
