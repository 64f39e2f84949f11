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

// Spec says which elements of a tensor each rank holds, with a Stripe for each mesh
// axis. A rank keeps its elements in order. The zero Spec is a replicated tensor.
//
// A spec does not mention the shape, so a reshape leaves it as it is.
type Spec [MaxAxes]Stripe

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
				s[axis].Stride = length(shape[i:]) / parts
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
	for axis, stripe := range s {
		if stripe.Stride != 0 {
			axes = append(axes, axis)
		}
	}
	return axes
}

// inward lists the Axes, outermost first.
func (s Spec) inward() []int {
	axes := s.Axes()
	slices.SortFunc(axes, func(a, b int) int { return s[b].Stride - s[a].Stride })
	return axes
}

// Locate returns the axis of a shape that the stripe of a mesh axis of the given size
// splits, and its stride counted in steps of that axis. The axis is -1 if the
// stripe would cut across the shape's axes.
func (s Stripe) Locate(shape []int, size int) (axis, step int) {
	for axis, inner := len(shape)-1, 1; axis >= 0 && s.Stride%(inner*s.Ratio.Sum()) == 0; axis-- {
		if step := s.Stride / inner; shape[axis]%(step*size) == 0 {
			return axis, step
		}
		inner *= shape[axis]
	}
	return -1, 0
}

// Fits reports whether s gives each rank a block of the shape, of equal size.
func (m Mesh) Fits(s Spec, shape []int) bool {
	for a, stripe := range s[:len(m)] {
		if stripe.Stride == 0 {
			continue
		}
		if axis, _ := stripe.Locate(shape, m[a].Size); axis < 0 {
			return false
		}
		for b, outer := range s[:len(m)] {
			if b != a && outer.Stride >= stripe.Stride && outer.Stride%(stripe.Stride*m[a].Size*outer.Ratio.Sum()) != 0 {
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
		axis, _ := s[a].Locate(shape, m[a].Size)
		local[axis] /= m[a].Size
	}
	return local
}

// Mode is one factor of a row-major position.
type Mode struct {
	Size int
	Axis int // the mesh axis whose coordinate it is, or -1 if each rank has all its values
}

// Modes factors the positions of a tensor of n elements, outermost first. No mode has size 1.
// It ignores ratios: it describes the tensor with each block sorted by rank.
func (m Mesh) Modes(s Spec, n int) []Mode {
	var modes []Mode
	for _, a := range s.inward() {
		modes, n = append(modes, Mode{n / s[a].Stride / m[a].Size, -1}, Mode{m[a].Size, a}), s[a].Stride
	}
	return slices.DeleteFunc(append(modes, Mode{n, -1}), func(mode Mode) bool { return mode.Size == 1 })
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
	var walk func(axes []int, global, extent int)
	walk = func(axes []int, global, extent int) {
		if len(axes) == 0 {
			f(local, global, extent)
			local += extent
			return
		}
		stripe, size, coord := s[axes[0]], m[axes[0]].Size, m.Coord(rank, axes[0])
		unit, terms := stripe.Stride/stripe.Ratio.Sum(), stripe.Ratio.Terms()
		for end := global + extent; global < end; {
			for _, term := range terms {
				walk(axes[1:], global+coord*term*unit, term*unit)
				global += size * term * unit
			}
		}
	}
	walk(s.inward(), 0, total)
}

// Format gives an entry for each axis of the shape, as in (dp,-,tp). A number
// counts blocks that are each split by what follows it, as in (2+tp); (tp[4:1:1]) has a Ratio.
func (m Mesh) Format(s Spec, shape []int) string {
	entries := make([]string, len(shape))
	for i := range shape {
		var own Spec
		for _, a := range s.Axes() {
			if axis, step := s[a].Locate(shape, m[a].Size); axis == i {
				own[a].Stride = step
			}
		}
		var parts []string
		modes := m.Modes(own, shape[i])
		for k, mode := range modes {
			if mode.Axis >= 0 {
				parts = append(parts, m[mode.Axis].Name+s[mode.Axis].Ratio.String())
			} else if k < len(modes)-1 {
				parts = append(parts, fmt.Sprint(mode.Size))
			}
		}
		if entries[i] = strings.Join(parts, separator); len(parts) == 0 {
			entries[i] = none
		}
	}
	return "(" + strings.Join(entries, ",") + ")"
}
