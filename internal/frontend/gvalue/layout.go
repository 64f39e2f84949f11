package gvalue

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"unsafe"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// Layout says where a value's elements lie.
type Layout struct {
	raw            []byte
	dtype          tensor.Dtype
	elem, bytes    int   // the size of one element, and of all of them packed
	shape, strides []int // strides is nil if raw is exactly the elements in row-major order
}

// LayoutOf fetches a Handle.
func LayoutOf(v G.Value) (Layout, error) {
	switch v := v.(type) {
	case *tensor.Dense:
		return denseLayout(v)
	case Handle:
		dense, err := v.Fetch()
		if err != nil {
			return Layout{}, err
		}
		return denseLayout(dense)
	case *G.F32, *G.F64, *G.I, *G.I64, *G.I32, *G.U8, *G.B:
		p := reflect.ValueOf(v)
		if p.IsNil() {
			return Layout{}, errors.New("the value is a nil pointer")
		}
		n := int(p.Type().Elem().Size())
		return Layout{raw: unsafe.Slice((*byte)(p.UnsafePointer()), n), dtype: v.Dtype(), elem: n, bytes: n}, nil
	}
	return Layout{}, fmt.Errorf("the value is a %T, not a *tensor.Dense or a scalar", v)
}

func denseLayout(t *tensor.Dense) (Layout, error) {
	switch {
	case t == nil || t.Dtype().Type == nil:
		return Layout{}, errors.New("the tensor is nil or empty")
	case !t.IsNativelyAccessible():
		return Layout{}, errors.New("the tensor's memory cannot be read from the host")
	}
	l := Layout{raw: t.Raw, dtype: t.Dtype(), elem: int(t.Dtype().Size()), shape: t.Shape()}
	strides := t.Strides()
	if len(strides) != len(l.shape) { // a row or column vector may have one stride, or none
		step := 1
		if len(strides) > 0 {
			step = strides[0]
		}
		strides = slices.Repeat([]int{step}, len(l.shape))
	}
	count, last := 1, 0
	for i := len(l.shape) - 1; i >= 0; i-- {
		if l.shape[i] > 1 && strides[i] != count {
			l.strides = strides
		}
		count *= l.shape[i]
		last += (l.shape[i] - 1) * strides[i]
	}
	l.bytes = count * l.elem
	if count > 0 && (last+1)*l.elem > len(l.raw) {
		return Layout{}, fmt.Errorf("the tensor has shape %v but only %d elements", t.Shape(), len(l.raw)/l.elem)
	}
	if l.strides == nil {
		l.raw = l.raw[:l.bytes]
	}
	return l, nil
}

// Bytes returns the elements in row-major order. It shares their memory where that is their order.
func (l Layout) Bytes() []byte {
	if l.strides == nil {
		return l.raw
	}
	out := mem.Alloc(l.bytes)
	l.each(func(packed, strided int) { copy(out[packed:packed+l.elem], l.raw[strided:]) })
	return out
}

// Packed returns the elements' own memory if they lie in row-major order, or else nil.
func (l Layout) Packed() []byte {
	if l.strides != nil {
		return nil
	}
	return l.raw
}

// First is the memory of the first element.
func (l Layout) First() []byte { return l.raw[:l.elem] }

// Store overwrites the elements with row-major data, which may be what Bytes returned.
func (l Layout) Store(data []byte) {
	if l.strides != nil {
		l.each(func(packed, strided int) { copy(l.raw[strided:strided+l.elem], data[packed:]) })
	} else if unsafe.SliceData(data) != unsafe.SliceData(l.raw) {
		copy(l.raw, data)
	}
}

// each visits the elements in row-major order, with their byte offsets when packed and in raw.
func (l Layout) each(visit func(packed, strided int)) {
	index := make([]int, len(l.shape))
	for packed, at := 0, 0; packed < l.bytes; packed += l.elem {
		visit(packed, at*l.elem)
		for axis := len(index) - 1; axis >= 0; axis-- {
			index[axis]++
			at += l.strides[axis]
			if index[axis] < l.shape[axis] {
				break
			}
			at -= index[axis] * l.strides[axis]
			index[axis] = 0
		}
	}
}
