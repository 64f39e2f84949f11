package frontend

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// slicing is a Slice inside a run. The user may set its bounds, once it has a node.
// It then gathers by indices that each execution supplies, so that new bounds compile nothing.
type slicing struct {
	op         G.Op // a copy of Gorgonia's
	name       string
	axis, size int
	first      bounds
	count      int
}

func newSlicing(n *G.Node) *slicing {
	s := &slicing{op: copyOp(n.Op()), name: Name(n), first: boundsOf(n.Op().(slicer))}
	s.axis, s.size, _ = spanOf(n)
	_, _, s.count, _ = s.first.selection(s.size) // the import has checked them
	return s
}

func (s *slicing) indexType() graph.Type {
	return graph.Type{DType: graph.I64, Shape: graph.Shape{s.count}}
}

// selection reads the present bounds.
func (s *slicing) selection() (start, step int, err error) {
	start, step, count, err := boundsOf(s.op.(slicer)).selection(s.size)
	if err == nil && count != s.count {
		err = fmt.Errorf("its new bounds take %d elements, and the ops that follow were built for %d", count, s.count)
	}
	if err != nil {
		return 0, 0, fmt.Errorf("node %q: %w", s.name, err)
	}
	return start, step, nil
}

// build takes the given indices, or if they are nil the present bounds.
func (s *slicing) build(b *graph.Builder, x, indices *graph.Value, t graph.Type) *graph.Value {
	defer func(names []string) { b.Names = names }(b.Names)
	if b.Names = []string{s.name}; indices != nil {
		return b.Reshape(b.With(graph.Gather, graph.Attrs{Axes: []int{s.axis}}, x, indices), t.Shape...)
	}
	start, step, err := s.selection()
	if err != nil {
		b.Names = nil
		b.Fail(err)
	}
	return b.Reshape(b.Slice(x, s.axis, start, step, s.count), t.Shape...)
}

// sliceIndices returns the slices that gather, and their indices. All that have a node do so once any has moved.
func (r *run) sliceIndices() (moving []int, indices []graph.Tensor, err error) {
	r.moving = r.moving || slices.ContainsFunc(r.picked, func(i int) bool {
		s := r.steps[i].slice
		return s != nil && boundsOf(s.op.(slicer)) != s.first
	})
	for _, i := range r.picked {
		s := r.steps[i].slice
		if s == nil || !r.moving {
			continue
		}
		start, step, err := s.selection()
		if err != nil {
			return nil, nil, err
		}
		t := graph.NewTensor(s.indexType(), nil)
		for k := range s.count {
			mem.As[int64](t.Bytes)[k] = int64(start + k*step)
		}
		moving, indices = append(moving, i), append(indices, t)
	}
	return moving, indices, nil
}

// hasSettableSlices reports whether n is a run that follows the bounds of other nodes.
func hasSettableSlices(n *G.Node) bool {
	r := runOf(n)
	return r != nil && slices.ContainsFunc(r.steps, func(s *step) bool { return s.slice != nil && s.asked })
}
