package gvalue

import (
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/base/mem"
)

func TestWritesToAViewTouchOnlyItsElements(t *testing.T) {
	backing := []float32{0, 1, 2, 3, 4, 5}
	view, err := tensor.New(tensor.WithShape(2, 3), tensor.WithBacking(backing)).Slice(nil, G.S(1, 3))
	if err == nil {
		err = Store(view, mem.Bytes([]float32{10, 20, 40, 50}))
	}
	if err == nil {
		err = Add(view, mem.Bytes([]float32{1, 2, 4, 5}))
	}
	if want := []float32{0, 11, 22, 3, 44, 55}; err != nil || !slices.Equal(backing, want) {
		t.Errorf("got %v and the error %v, want %v", backing, err, want)
	}
}

func TestRowMajorValuesAreNotCopied(t *testing.T) {
	for _, shape := range [][]int{nil, {1}, {3, 1}, {1, 3}, {2, 1, 3}} {
		data := mem.Bytes(make([]float64, max(tensor.Shape(shape).TotalSize(), 1)))
		got, err := Bytes(Wrap(tensor.Float64, shape, data))
		if err != nil || len(got) != len(data) || &got[0] != &data[0] {
			t.Errorf("shape %v: got %d other bytes, and the error %v", shape, len(got), err)
		}
	}
}

func TestUnusableValuesAreErrors(t *testing.T) {
	for i, v := range []G.Value{nil, (*tensor.Dense)(nil), (*G.F32)(nil), new(tensor.Dense), tensor.New(tensor.WithBacking([]uint8{1, 2}))} {
		if _, err := Tensor(v); err == nil {
			t.Errorf("value %d, a %T, was accepted", i, v)
		}
	}
	if Store(G.NewF64(0), make([]byte, 4)) == nil || Add(G.NewI(0), make([]byte, 8)) == nil {
		t.Error("a value of another size or dtype was written to")
	}
}
