package codegen

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
)

const (
	// maxInstances keeps the choice of arguments cheap beside a block's work.
	maxInstances = 16
	pointerBytes = 8
)

// FuseHorizontally makes one launch of kernels that differ only in their arguments, which
// are pointers. The launches so far must not depend on each other.
func (s *Sequence) FuseHorizontally() {
	type code struct {
		definitions, statements string
		blocks, threads         int
	}
	var groups [][]Kernel
	latest := map[code]int{}
	for _, k := range s.kernels {
		key := code{k.Definitions, k.Statements, k.Blocks, k.Threads}
		i, seen := latest[key]
		if !seen || len(groups[i]) == maxInstances || (len(groups[i])+1)*len(k.Signature)*pointerBytes > arch.MaxParamBytes {
			i, groups = len(groups), append(groups, nil)
			latest[key] = i
		}
		groups[i] = append(groups[i], k)
	}
	s.kernels = nil
	for _, group := range groups {
		s.Add(fused(group))
	}
}

// fused turns the kernels' statements into a function, called once with the arguments that blockIdx.y picks.
func fused(group []Kernel) Kernel {
	k := group[0]
	if len(group) == 1 {
		return k
	}
	k.Definitions += fmt.Sprintf("\nFG_INLINE void run(%v) {\n  %s\n}\n", k.Signature, k.Statements)
	picks := make([]string, len(k.Signature))
	k.Signature, k.BlocksY = nil, len(group)
	for y, instance := range group {
		for i, p := range instance.Signature {
			pick := k.Signature.Add(Param{"void*", p.Name, p.Arg})
			if y > 0 {
				pick = fmt.Sprintf("blockIdx.y == %d ? %s : %s", y, pick, picks[i])
			}
			picks[i] = pick
		}
	}
	k.Statements = Call("run", Join(picks, ",\n      ", func(_ int, pick string) string { return "Address" + Braces(pick) }))
	return k
}
