package mesh

import (
	"math"
	"slices"
	"strconv"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout"
)

// Stripe says how one mesh axis splits a tensor. Row-major positions fall in
// blocks of Stride × the axis's size, and each rank holds Stride elements of every
// block. With a Stride of 0 the mesh axis does not split the tensor.
type Stripe struct {
	Stride int
	// Ratio, if set, cuts a block into parts that are each dealt out among the ranks, as joined
	// queries, keys and values must be. Otherwise a rank holds one run of each block.
	Ratio Ratio
}

// Ratio holds the relative sizes of the parts of a block, one in each byte. They are not all equal.
type Ratio string

// RatioOf returns the ratio of some sizes, or "" if they are all equal or a term is too large.
func RatioOf(sizes []int) Ratio {
	unit := layout.GCD(sizes...)
	if largest := slices.Max(sizes); largest == unit || largest/unit > math.MaxUint8 {
		return ""
	}
	return Ratio(lists.Map(sizes, func(size int) byte { return byte(size / unit) }))
}

// Terms lists the relative sizes. With no ratio there is one part.
func (r Ratio) Terms() []int {
	if r == "" {
		return []int{1}
	}
	return lists.Map([]byte(r), func(term byte) int { return int(term) })
}

// Sum is the sum of the Terms.
func (r Ratio) Sum() int {
	sum := 0
	for _, term := range []byte(r) {
		sum += int(term)
	}
	return max(sum, 1)
}

func (r Ratio) String() string {
	if r == "" {
		return ""
	}
	return "[" + lists.Join(r.Terms(), ":", strconv.Itoa) + "]"
}
