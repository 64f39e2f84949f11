package codegen

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
)

const (
	// maxInstances keeps the choice of arguments cheap beside a block's work.
	maxInstances = 16
	pointerBytes = 8
)

// instance is a kernel whose random ordinals are to be XORed with one more.
type instance struct {
	Kernel
	ordinal int
}

// ShareLaunches has add append the launches of each of n parts, which do not depend on each other, and return what
// the part's ordinals are relative to. It makes one launch of the parts' k-th kernels that differ only in their arguments.
func (s *Sequence) ShareLaunches(n int, add func(part int) (ordinal int)) {
	var stages [][]instance
	before := len(s.kernels)
	for part := range n {
		ordinal := add(part)
		for i, k := range s.kernels[before:] {
			if i == len(stages) {
				stages = append(stages, nil)
			}
			stages[i] = append(stages[i], instance{k, ordinal})
		}
		s.kernels = s.kernels[:before]
	}
	for _, stage := range stages {
		for _, group := range alike(stage) {
			s.Add(fused(group))
		}
	}
}

// FuseHorizontally is ShareLaunches for the launches so far, each of which is a part.
func (s *Sequence) FuseHorizontally() {
	kernels := s.kernels
	s.kernels = nil
	s.ShareLaunches(len(kernels), func(i int) int {
		s.Add(kernels[i])
		return 0
	})
}

// alike sorts kernels, whose arguments are pointers, into groups that can be one launch.
func alike(all []instance) (groups [][]instance) {
	type code struct {
		definitions, statements string
		blocks, threads         int
	}
	latest := map[code]int{}
	for _, k := range all {
		key := code{k.Definitions, k.Statements, k.Blocks, k.Threads}
		i, seen := latest[key]
		if !seen || len(groups[i]) == maxInstances || (len(groups[i])+1)*len(k.Signature)*pointerBytes > arch.MaxParamBytes {
			i, groups = len(groups), append(groups, nil)
			latest[key] = i
		}
		groups[i] = append(groups[i], k)
	}
	return groups
}

// fused turns the kernels' statements into a function, called once with the arguments that blockIdx.y picks.
func fused(group []instance) Kernel {
	k := group[0].Kernel
	state := slices.Index(k.Signature.Args(), kernel.Arg(kernel.State{}))
	if len(group) == 1 && state < 0 {
		return k
	}
	k.Definitions += fmt.Sprintf("\nFG_INLINE void run(%v) {\n  %s\n}\n", k.Signature, k.Statements)
	picks, ordinal := make([]string, len(k.Signature)), ""
	k.Signature, k.BlocksY, k.Statements = nil, len(group), ""
	for y, instance := range group {
		choose := func(own, others string) string {
			if y == 0 {
				return own
			}
			return fmt.Sprintf("blockIdx.y == %d ? %s : %s", y, own, others)
		}
		for i, p := range instance.Signature {
			if i != state {
				picks[i] = choose(k.Signature.Add(Param{"void*", p.Name, p.Arg}), picks[i])
			}
		}
		ordinal = choose(fmt.Sprint(instance.ordinal, "u"), ordinal)
	}
	if state >= 0 {
		k.Statements, picks[state] = fmt.Sprintf("RandomState own = %s;\n  own.first ^= %s;\n  ", RandomState(&k.Signature), ordinal), "&own"
	}
	k.Statements += Call("run", Join(picks, ",\n      ", func(_ int, pick string) string { return "Address" + Braces(pick) }))
	return k
}
