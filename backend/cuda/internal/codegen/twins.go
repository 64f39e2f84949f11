package codegen

import (
	"fmt"
	"slices"
	"strings"
)

const (
	// maxCopies keeps the choice of arguments cheap beside a block's work.
	maxCopies = 16
	// maxArgs is the number of pointers in the 4 KiB that a kernel's parameters may take.
	maxArgs = 512
)

// JoinTwins makes one launch of kernels that differ only in their arguments.
// The launches so far must not depend on each other.
func (s *Sequence) JoinTwins() {
	var joined []Kernel
	for _, k := range s.kernels {
		i := slices.IndexFunc(joined, func(j Kernel) bool {
			same := j.Definitions == k.Definitions && j.Statements == k.Statements && j.Blocks == k.Blocks && j.Threads == k.Threads
			return same && j.twins+1 < maxCopies && len(j.Args)+len(k.Args) <= maxArgs
		})
		if i < 0 {
			joined = append(joined, k)
			continue
		}
		joined[i].twins++
		joined[i].Args = append(joined[i].Args, k.Args...)
	}
	s.kernels = joined
}

// dispatching turns k's statements into a function, called once with the arguments that blockIdx.y picks.
func (k Kernel) dispatching() Kernel {
	each := len(k.Args) / (k.twins + 1)
	var params, picks []string
	for i := range k.Args {
		params = append(params, fmt.Sprint("void* a", i))
	}
	for i := range each {
		pick := fmt.Sprint("a", i)
		for twin := 1; twin <= k.twins; twin++ {
			pick = fmt.Sprintf("blockIdx.y == %d ? a%d : %s", twin, twin*each+i, pick)
		}
		picks = append(picks, "Address{"+pick+"}")
	}
	k.Definitions += fmt.Sprintf("\nFG_INLINE void run(%s) {\n  %s\n}\n", k.Params, k.Statements)
	k.Params, k.Statements = strings.Join(params, ", "), "run("+strings.Join(picks, ",\n      ")+");"
	return k
}
