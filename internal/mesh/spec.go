package mesh

import (
	"fmt"
	"slices"
	"strings"
)

const (
	none      = "-" // stands for no mesh axis
	separator = "+" // joins the mesh axes of one tensor axis
)

// Spec says which elements of a tensor each rank holds. For each mesh axis it
// has a stride: the element at row-major position e belongs to the ranks whose
// place on that axis is e/stride % size. With a stride of 0 they all hold it,
// so the zero Spec is a replicated tensor. A rank keeps its elements in order.
//
// A spec does not mention the shape, so a reshape leaves it as it is.
type Spec [MaxAxes]int

// Spec reads a user's spec of a tensor. Each entry is empty, or names the mesh
// axes, joined by "+" and outermost first, that split that axis of the tensor.
// Entries left off the end are empty.
func (m Mesh) Spec(shape []int, entries []string) (Spec, error) {
	if len(entries) > len(shape) {
		return Spec{}, fmt.Errorf("the sharding %q has %d entries, and the shape %v has %d axes", entries, len(entries), shape, len(shape))
	}
	var s Spec
	var used [MaxAxes]bool
	for i, entry := range entries {
		if entry == "" || entry == none {
			continue
		}
		parts := 1
		for name := range strings.SplitSeq(entry, separator) {
			axis := m.index(name)
			switch {
			case axis < 0:
				return Spec{}, fmt.Errorf("there is no mesh axis %q; the mesh is (%v)", name, m)
			case used[axis]:
				return Spec{}, fmt.Errorf("the sharding %q uses mesh axis %q twice", entries, name)
			}
			used[axis], parts = true, parts*m[axis].Size
			if m[axis].Size > 1 {
				s[axis] = length(shape[i:]) / parts
			}
		}
		if shape[i]%parts != 0 {
			return Spec{}, fmt.Errorf("axis %d of the shape %v has size %d, which the %d ranks of mesh axis %q do not divide", i, shape, shape[i], parts, entry)
		}
	}
	return s, nil
}

func length(shape []int) int {
	n := 1
	for _, size := range shape {
		n *= size
	}
	return n
}

// Axes lists the mesh axes that split the tensor.
func (s Spec) Axes() []int {
	var axes []int
	for axis, stride := range s {
		if stride != 0 {
			axes = append(axes, axis)
		}
	}
	return axes
}

// Locate returns the axis of a shape that a mesh axis of the given size and
// stride splits, and the stride counted in steps of that axis. The axis is -1
// if the split would cut across the shape's axes.
func Locate(shape []int, size, stride int) (axis, step int) {
	for axis, inner := len(shape)-1, 1; axis >= 0 && stride%inner == 0; axis-- {
		if step := stride / inner; shape[axis]%(step*size) == 0 {
			return axis, step
		}
		inner *= shape[axis]
	}
	return -1, 0
}

// Fits reports whether s gives each rank a block of the shape, of equal size.
func (m Mesh) Fits(s Spec, shape []int) bool {
	for a, stride := range s {
		if stride == 0 {
			continue
		}
		if axis, _ := Locate(shape, m[a].Size, stride); axis < 0 {
			return false
		}
		for b, other := range s {
			if b != a && other >= stride && other%(stride*m[a].Size) != 0 {
				return false
			}
		}
	}
	return true
}

// Local is the shape of one rank's shard.
func (m Mesh) Local(s Spec, shape []int) []int {
	local := slices.Clone(shape)
	for _, a := range s.Axes() {
		axis, _ := Locate(shape, m[a].Size, s[a])
		local[axis] /= m[a].Size
	}
	return local
}

// Digit is one factor of a row-major position.
type Digit struct {
	Size int
	Axis int // the mesh axis whose coordinate it is, or -1 if each rank has all its values
}

// Digits factors the positions of a tensor of n elements, outermost first. No digit has size 1.
func (m Mesh) Digits(s Spec, n int) []Digit {
	axes := s.Axes()
	slices.SortFunc(axes, func(a, b int) int { return s[b] - s[a] })
	var digits []Digit
	for _, a := range axes {
		digits, n = append(digits, Digit{n / s[a] / m[a].Size, -1}, Digit{m[a].Size, a}), s[a]
	}
	return slices.DeleteFunc(append(digits, Digit{n, -1}), func(d Digit) bool { return d.Size == 1 })
}

// Cut copies a rank's shard out of a whole tensor, whose elements take size bytes each.
func (m Mesh) Cut(shard, whole []byte, s Spec, rank, size int) {
	m.eachRun(s, rank, len(whole)/size, func(local, global, n int) { copy(shard[local*size:], whole[global*size:][:n*size]) })
}

// Paste undoes Cut.
func (m Mesh) Paste(whole, shard []byte, s Spec, rank, size int) {
	m.eachRun(s, rank, len(whole)/size, func(local, global, n int) { copy(whole[global*size:], shard[local*size:][:n*size]) })
}

// eachRun calls f with each run of neighbouring elements that a rank holds of a tensor of total elements.
func (m Mesh) eachRun(s Spec, rank, total int, f func(local, global, n int)) {
	local := 0
	var walk func(digits []Digit, global, extent int)
	walk = func(digits []Digit, global, extent int) {
		if len(digits) == 0 || len(digits) == 1 && digits[0].Axis < 0 {
			f(local, global, extent)
			local += extent
			return
		}
		d := digits[0]
		if extent /= d.Size; d.Axis >= 0 {
			walk(digits[1:], global+m.Coord(rank, d.Axis)*extent, extent)
			return
		}
		for i := range d.Size {
			walk(digits[1:], global+i*extent, extent)
		}
	}
	walk(m.Digits(s, total), 0, total)
}

// Format gives an entry for each axis of the shape, as in (dp,-,tp). A number
// counts blocks that are each split by what follows it, as in (dp+2+tp).
func (m Mesh) Format(s Spec, shape []int) string {
	entries := make([]string, len(shape))
	for i := range shape {
		var own Spec
		for _, a := range s.Axes() {
			if axis, step := Locate(shape, m[a].Size, s[a]); axis == i {
				own[a] = step
			}
		}
		var parts []string
		digits := m.Digits(own, shape[i])
		for k, d := range digits {
			if d.Axis >= 0 {
				parts = append(parts, m[d.Axis].Name)
			} else if k < len(digits)-1 {
				parts = append(parts, fmt.Sprint(d.Size))
			}
		}
		if entries[i] = strings.Join(parts, separator); len(parts) == 0 {
			entries[i] = none
		}
	}
	return "(" + strings.Join(entries, ",") + ")"
}
