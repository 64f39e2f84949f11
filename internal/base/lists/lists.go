// Package lists has the operations on slices that the standard library lacks.
package lists

import (
	"slices"
	"strings"
)

// Tabulate returns at(0), at(1), ..., at(n-1).
func Tabulate[T any](n int, at func(i int) T) []T {
	out := make([]T, n)
	for i := range out {
		out[i] = at(i)
	}
	return out
}

// Iota returns 0, 1, ..., n-1.
func Iota(n int) []int { return Tabulate(n, func(i int) int { return i }) }

// Map returns f of each element, which it calls in order.
func Map[T, U any](all []T, f func(T) U) []U {
	return Tabulate(len(all), func(i int) U { return f(all[i]) })
}

// Join formats each element, and puts the separator between them.
func Join[T any](all []T, separator string, format func(T) string) string {
	return strings.Join(Map(all, format), separator)
}

// Unique keeps the first of each set of equal elements, in place.
func Unique[T comparable](all []T) []T {
	seen := map[T]bool{}
	return slices.DeleteFunc(all, func(x T) bool {
		repeated := seen[x]
		seen[x] = true
		return repeated
	})
}

// GroupBy gathers the elements that have equal keys. The groups, and the elements in each, keep their order.
func GroupBy[T any, K comparable](all []T, key func(T) K) [][]T {
	var groups [][]T
	index := map[K]int{}
	for _, x := range all {
		k := key(x)
		if _, ok := index[k]; !ok {
			index[k], groups = len(groups), append(groups, nil)
		}
		groups[index[k]] = append(groups[index[k]], x)
	}
	return groups
}
