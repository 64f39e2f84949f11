package codegen

import (
	"fmt"
	"slices"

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
	var groups [][]Kernel
	for _, k := range s.kernels {
		i := slices.IndexFunc(groups, func(group []Kernel) bool {
			first, instances := group[0], len(group)+1
			same := first.Definitions == k.Definitions && first.Statements == k.Statements && first.Blocks == k.Blocks && first.Threads == k.Threads
			return same && instances <= maxInstances && instances*len(k.Signature)*pointerBytes <= arch.MaxParamBytes
		})
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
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
