// Package mesh describes a grid of ranks, and how a tensor is shared out over it.
package mesh

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

const (
	// MaxAxes is the most axes that a mesh has.
	MaxAxes = 8
	// maxRanks keeps a mesh's size from overflowing.
	maxRanks = 1 << 20
)

// Axis is one named axis of a mesh.
type Axis struct {
	Name string
	Size int
}

// Mesh is a grid of ranks, numbered in row-major order. With no axes it has one rank.
type Mesh []Axis

// Check returns an error unless the axes have distinct names and positive sizes.
func (m Mesh) Check() error {
	if len(m) > MaxAxes {
		return fmt.Errorf("a mesh has at most %d axes, got %d", MaxAxes, len(m))
	}
	ranks := 1
	for i, a := range m {
		switch {
		case a.Name == "" || a.Name == none || strings.Contains(a.Name, separator):
			return fmt.Errorf("a mesh axis cannot be named %q: want a name that is not empty or %q, and holds no %q", a.Name, none, separator)
		case m.index(a.Name) != i:
			return fmt.Errorf("the mesh has two axes named %q", a.Name)
		case a.Size < 1:
			return fmt.Errorf("mesh axis %q has size %d; want 1 or more", a.Name, a.Size)
		case a.Size > maxRanks/ranks:
			return fmt.Errorf("a mesh has at most %d ranks, got %v", maxRanks, m)
		}
		ranks *= a.Size
	}
	return nil
}

func (m Mesh) index(name string) int {
	return slices.IndexFunc(m, func(a Axis) bool { return a.Name == name })
}

// Size is the number of ranks.
func (m Mesh) Size() int {
	n := 1
	for _, a := range m {
		n *= a.Size
	}
	return n
}

// Coord is a rank's place on one axis.
func (m Mesh) Coord(rank, axis int) int { return rank / m[axis+1:].Size() % m[axis].Size }

// Group lists, in ascending order, the ranks that differ from rank only on the given axes, which ascend.
func (m Mesh) Group(rank int, axes []int) []int {
	group := []int{rank}
	for _, axis := range axes {
		var wider []int
		for _, r := range group {
			for c := range m[axis].Size {
				wider = append(wider, r+(c-m.Coord(rank, axis))*m[axis+1:].Size())
			}
		}
		group = wider
	}
	return group
}

// Names joins the names of some axes.
func (m Mesh) Names(axes []int) string {
	return lists.Join(axes, separator, func(axis int) string { return m[axis].Name })
}

func (m Mesh) String() string {
	return lists.Join(m, " ", func(a Axis) string { return fmt.Sprintf("%s=%d", a.Name, a.Size) })
}
