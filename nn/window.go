package nn

import (
	"errors"
	"fmt"
	"math"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// Unbounded is a side of a Window that has no limit.
const Unbounded = -1

// Window lets query i see the keys from i-Left to i+Right, both included. So
// {Left: 1023} sees 1024 keys, and {Left: Unbounded} is causal attention.
type Window struct {
	Left, Right int
	// BottomRight lines up the last query with the last key, as decoding against
	// a cache needs. Otherwise the first query lines up with the first key.
	BottomRight bool
}

// SlidingWindow converts Hugging Face's sliding_window, which counts the keys that
// a causal query sees, its own included. It returns nil, no window, for 0 or less.
func SlidingWindow(keys int) *Window {
	if keys <= 0 {
		return nil
	}
	return &Window{Left: keys - 1}
}

func (w Window) sized(queries, keys int) *graph.Window {
	out := &graph.Window{Left: w.Left, Right: w.Right}
	if w.BottomRight {
		out.Offset = keys - queries
	}
	return out
}

// WindowMask returns a mask to add to attention scores: 0 inside the window, and
// -Inf outside. The last two sizes in shape count queries and keys, and the mask
// repeats along any others. Under a fusegraph machine it takes no memory.
func WindowMask(g *G.ExprGraph, dt tensor.Dtype, w Window, shape ...int) (*G.Node, error) {
	switch {
	case g == nil:
		return nil, errors.New("nn.WindowMask: the graph is nil")
	case dt != tensor.Float32 && dt != tensor.Float64:
		return nil, fmt.Errorf("nn.WindowMask: the dtype is %v; use float32 or float64", dt.Type)
	case len(shape) < 2:
		return nil, fmt.Errorf("nn.WindowMask: the shape is %v; it must end in the numbers of queries and keys", shape)
	}
	d, _ := gvalue.DType(dt)
	t := graph.Type{DType: d, Shape: slices.Clone(shape)}
	band := graph.Attrs{
		Type:  graph.Type{DType: d, Shape: t.Shape[len(shape)-2:]},
		Value: math.Inf(-1), Window: w.sized(t.Dim(-2), t.Dim(-1)),
	}
	return irop.Apply(g, irop.Func{
		Name: fmt.Sprintf("nn.WindowMask(%v, %v)", w, t),
		Body: func(b *graph.Builder, _ []*graph.Value, _ irop.Env) *graph.Value {
			return b.Broadcast(b.With(graph.Band, band), t.Shape)
		},
	})
}

// MaskType names the masks of TransformerEngine. Each combines with a Window.
type MaskType int

const (
	// NoMask hides only what lies outside the window.
	NoMask MaskType = iota
	// Padding also hides what lies outside a query's own sequence, which lengths or offsets give.
	Padding
	// Causal hides later keys, with the first query lined up with the first key.
	Causal
	// PaddingCausal is Causal within each sequence.
	PaddingCausal
	// CausalBottomRight hides later keys, with the last query lined up with the last key.
	CausalBottomRight
	// PaddingCausalBottomRight is CausalBottomRight within each sequence, by its true lengths.
	PaddingCausalBottomRight
)

func (m MaskType) String() string {
	if m < NoMask || m > PaddingCausalBottomRight {
		return fmt.Sprintf("MaskType(%d)", int(m))
	}
	return [...]string{"NoMask", "Padding", "Causal", "PaddingCausal", "CausalBottomRight", "PaddingCausalBottomRight"}[m]
}

func (m MaskType) padded() bool {
	return m == Padding || m == PaddingCausal || m == PaddingCausalBottomRight
}

// window returns what m and w, which may be nil, let a query see together.
func (m MaskType) window(w *Window) (Window, error) {
	causal, bottomRight := m >= Causal, m >= CausalBottomRight
	switch {
	case m < NoMask || m > PaddingCausalBottomRight:
		return Window{}, fmt.Errorf("there is no %v", m)
	case w == nil && causal:
		return Window{Unbounded, 0, bottomRight}, nil
	case w == nil:
		return Window{Unbounded, Unbounded, false}, nil
	case w.Left < Unbounded || w.Right < Unbounded:
		return Window{}, fmt.Errorf("the window is (%d, %d); each side must be 0 or more, or Unbounded", w.Left, w.Right)
	case causal && w.Right != 0:
		return Window{}, fmt.Errorf("the window (%d, %d) contradicts the mask type %v, whose legal windows are nil, (Unbounded, 0) "+
			"and (L, 0) with L >= 0; NoMask and Padding take any window", w.Left, w.Right, m)
	case causal && w.BottomRight && !bottomRight:
		return Window{}, fmt.Errorf("a BottomRight window contradicts the mask type %v, whose legal windows are aligned top left; "+
			"use %vBottomRight", m, m)
	}
	return Window{w.Left, w.Right, w.BottomRight || bottomRight}, nil
}
