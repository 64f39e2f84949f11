package mesh

import (
	"math"
	"slices"
	"strconv"
	"strings"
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
	unit := GCD(sizes...)
	if largest := slices.Max(sizes); largest == unit || largest/unit > math.MaxUint8 {
		return ""
	}
	terms := make([]byte, len(sizes))
	for i, size := range sizes {
		terms[i] = byte(size / unit)
	}
	return Ratio(terms)
}

// GCD is the greatest common divisor.
func GCD(numbers ...int) int {
	divisor := 0
	for _, n := range numbers {
		for n != 0 {
			divisor, n = n, divisor%n
		}
	}
	return divisor
}

// Terms lists the relative sizes. With no ratio there is one part.
func (r Ratio) Terms() []int {
	if r == "" {
		return []int{1}
	}
	terms := make([]int, len(r))
	for i, term := range []byte(r) {
		terms[i] = int(term)
	}
	return terms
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
	var terms []string
	for _, term := range r.Terms() {
		terms = append(terms, strconv.Itoa(term))
	}
	return "[" + strings.Join(terms, ":") + "]"
}
