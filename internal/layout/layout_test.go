package layout_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/internal/layout"
)

// dice draws small layouts and views. The tests compare what the algebra makes of them with lists of offsets.
type dice struct{ *rand.Rand }

func eachSeed(t *testing.T, check func(d dice)) {
	t.Helper()
	for seed := range uint64(5000) {
		if check(dice{rand.New(rand.NewPCG(seed, 0))}); t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
}

// layout has modes of size 1, neighbours that coalesce, and strides of either sign or none.
func (d dice) layout() layout.Layout {
	l := make(layout.Layout, d.IntN(5))
	for i := range slices.Backward(l) {
		l[i] = layout.Mode{Size: []int{1, 2, 3, 4, 6}[d.IntN(5)], Stride: d.IntN(30) - 6}
		if i+1 < len(l) && d.IntN(3) == 0 {
			l[i].Stride = l[i+1].Size * l[i+1].Stride
		}
	}
	return l
}

func (d dice) divisor(n int) int {
	for {
		if k := 1 + d.IntN(n); n%k == 0 {
			return k
		}
	}
}

func (d dice) shape(n int) []int {
	var shape []int
	for range d.IntN(3) {
		size := d.divisor(n)
		shape, n = append(shape, size), n/size
	}
	return append(shape, n)
}

// view returns a transpose, broadcast, slice or sliding window of a shape.
func (d dice) view(from []int) layout.Walk {
	to, start, step := slices.Clone(from), make([]int, len(from)), make([]int, len(from))
	switch d.IntN(4) {
	case 0:
		return layout.Transpose(from, d.Perm(len(from)))
	case 1:
		for i, size := range from {
			if size == 1 {
				to[i] += d.IntN(3)
			}
		}
		return layout.Broadcast(from, to)
	case 2:
		for i, size := range from {
			start[i], step[i] = d.IntN(size), []int{1, 1, 1, 2, -1}[d.IntN(5)]
			if step[i] < 0 {
				to[i] = 1 + d.IntN(start[i]+1)
			} else {
				to[i] = 1 + d.IntN((size-1-start[i])/step[i]+1)
			}
		}
		return layout.Slice(from, to, start, step)
	}
	last := len(from) - 1
	window := 1 + d.IntN(from[last])
	to[last] -= window - 1
	w := layout.Slice(from, append(to, window), nil, nil)
	w.Along = append(w.Along, layout.Along{Axis: last, Step: 1})
	return w
}

// offsets lists the offset of each index.
func offsets(first int, l layout.Layout) []int {
	all := []int{first}
	for _, m := range l {
		var next []int
		for _, offset := range all {
			for i := range m.Size {
				next = append(next, offset+i*m.Stride)
			}
		}
		all = next
	}
	return all
}

// picked lists the elements of a row-major tensor that a view has.
func picked(elements []int, w layout.Walk) []int {
	var out []int
	var visit func(axis int, index []int)
	visit = func(axis int, index []int) {
		if axis == len(w.To) {
			position := 0
			for i, size := range w.From {
				position = position*size + index[i]
			}
			out = append(out, elements[position])
			return
		}
		index = slices.Clone(index)
		for range w.To[axis] {
			visit(axis+1, index)
			index[w.Along[axis].Axis] += w.Along[axis].Step
		}
	}
	start := make([]int, len(w.From))
	copy(start, w.Start)
	visit(0, start)
	return out
}

func TestCoalesceKeepsTheMappingAndIsCanonical(t *testing.T) {
	seen := map[[16]int]layout.Layout{}
	eachSeed(t, func(d dice) {
		l := d.layout()
		want, coalesced := offsets(0, l), l.Coalesce()
		if !slices.Equal(offsets(0, coalesced), want) || l.Len() != len(want) {
			t.Errorf("%v became %v", l, coalesced)
		}
		if i := d.IntN(len(want)); l.At(i) != want[i] {
			t.Errorf("%v at %d is %d, want %d", l, i, l.At(i), want[i])
		}
		if inner := coalesced.Inner(); !slices.Equal(offsets(0, layout.Layout{inner}), want[:inner.Size]) {
			t.Errorf("%v begins with no run %v", coalesced, inner)
		}
		if coalesced.Fixed() != (slices.Min(want) == slices.Max(want)) {
			t.Errorf("Fixed is wrong for %v", coalesced)
		}
		if (layout.Affine{Modes: coalesced}).InOrder() != slices.Equal(want, offsets(0, layout.Dense(len(want)))) {
			t.Errorf("InOrder is wrong for %v", coalesced)
		}
		if key := [16]int{len(want)}; copy(key[1:], want) == len(want) {
			if other, ok := seen[key]; ok && !slices.Equal(other, coalesced) {
				t.Errorf("%v and %v are one mapping", other, coalesced)
			}
			seen[key] = coalesced
		}
	})
}

func TestSplitSucceedsJustWhereRowsAreAlike(t *testing.T) {
	eachSeed(t, func(d dice) {
		l := d.layout().Coalesce()
		want, n := offsets(0, l), d.divisor(l.Len())
		alike := true
		for i, offset := range want {
			alike = alike && offset == want[i-i%n]+want[i%n]
		}
		outer, inner, ok := l.Split(n)
		if ok != alike || ok && (inner.Len() != n || !slices.Equal(offsets(0, slices.Concat(outer, inner)), want)) {
			t.Errorf("%v splits by %d into %v and %v, %v", l, n, outer, inner, ok)
		}
	})
}

func TestConcatUndoesAxes(t *testing.T) {
	eachSeed(t, func(d dice) {
		l := d.layout().Coalesce()
		shape := d.shape(l.Len())
		axes, ok := l.Axes(shape)
		fits := slices.EqualFunc(axes, shape, func(axis layout.Layout, size int) bool { return axis.Len() == size })
		if !ok && len(l) <= 1 || ok && (!fits || !slices.Equal(layout.Concat(axes...), l)) {
			t.Errorf("%v has the axes %v in the shape %v", l, axes, shape)
		}
	})
}

func TestComposePicksTheElementsOfTheView(t *testing.T) {
	eachSeed(t, func(d dice) {
		a := layout.Join(d.IntN(5), d.layout())
		for range 3 {
			w := d.view(d.shape(a.Modes.Len()))
			got, ok := a.Compose(w)
			if !ok && len(a.Modes) <= 1 {
				t.Errorf("%v has one stride, and no view %+v", a, w)
			}
			if want := picked(offsets(a.Offset, a.Modes), w); ok && !slices.Equal(offsets(got.Offset, got.Modes), want) {
				t.Errorf("the view %+v of %v is %v, want the offsets %v", w, a, got, want)
			}
			if !slices.Equal(got.Modes, got.Modes.Coalesce()) {
				t.Errorf("%v is not coalesced", got)
			}
			if a = got; a.Modes.Len() > 2000 {
				return
			}
		}
	})
}

func TestComposeSlicesAnAxisOfSeveralModes(t *testing.T) {
	a := layout.Join(0, layout.Of(3, 100), layout.Of(4, 10), layout.Of(2, 1))
	for _, c := range []struct {
		start, size int
		want        layout.Affine // the zero value where there is none
	}{
		{8, 16, layout.Join(100, layout.Of(2, 100), layout.Of(4, 10), layout.Of(2, 1))},
		{10, 6, layout.Join(110, layout.Of(3, 10), layout.Of(2, 1))},
		{6, 2, layout.Join(30, layout.Of(2, 1))},
		{start: 4, size: 10},
		{start: 1, size: 4},
	} {
		got, ok := a.Compose(layout.Slice([]int{24}, []int{c.size}, []int{c.start}, nil))
		if ok != (c.want.Modes != nil) || ok && !got.Equal(c.want) {
			t.Errorf("%d indices from %d: got %v, %v; want %v", c.size, c.start, got, ok, c.want)
		}
	}
}

func TestByStrideAndItsInverse(t *testing.T) {
	eachSeed(t, func(d dice) {
		n := d.layout().Len()
		shape, dense := d.shape(n), layout.Affine{Modes: layout.Dense(n)}
		transposed, _ := dense.Compose(layout.Transpose(shape, d.Perm(len(shape))))
		order := transposed.Modes.ByStride()
		if sorted, ok := transposed.Compose(order); !ok || !sorted.InOrder() {
			t.Errorf("%v sorts into %v", transposed, sorted)
		}
		if back, ok := dense.Compose(order.Inverse()); !ok || !back.Equal(transposed) {
			t.Errorf("got %v, want %v", back, transposed)
		}
		if got := layout.Concat(layout.Of(3, 0), transposed.Modes).Distinct(); got != n {
			t.Errorf("%v, repeated, has %d distinct offsets", transposed, got)
		}
	})
}
