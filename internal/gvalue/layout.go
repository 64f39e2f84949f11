package gvalue

import (
	"errors"
	"fmt"
	"reflect"
	"unsafe"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// layout says where a value's elements lie.
type layout struct {
	raw            []byte
	elem, bytes    int   // the size of one element, and of all of them packed
	shape, strides []int // strides is nil if raw is exactly the elements in row-major order
}

func layoutOf(v G.Value) (layout, error) {
	switch v := v.(type) {
	case *tensor.Dense:
		return denseLayout(v)
	case *G.F32, *G.F64, *G.I, *G.I64, *G.I32, *G.U8, *G.B:
		p := reflect.ValueOf(v)
		if p.IsNil() {
			return layout{}, errors.New("the value is a nil pointer")
		}
		n := int(p.Type().Elem().Size())
		return layout{raw: unsafe.Slice((*byte)(p.UnsafePointer()), n), elem: n, bytes: n}, nil
	}
	return layout{}, fmt.Errorf("the value is a %T, not a *tensor.Dense or a scalar", v)
}

func denseLayout(t *tensor.Dense) (layout, error) {
	switch {
	case t == nil || t.Dtype().Type == nil:
		return layout{}, errors.New("the tensor is nil or empty")
	case !t.IsNativelyAccessible():
		return layout{}, errors.New("the tensor's memory cannot be read from the host")
	}
	l := layout{raw: t.Raw, elem: int(t.Dtype().Size()), shape: t.Shape()}
	strides := t.Strides()
	if len(strides) != len(l.shape) { // a row or column vector may have one stride, or none
		step := 1
		if len(strides) > 0 {
			step = strides[0]
		}
		strides = make([]int, len(l.shape))
		for i := range strides {
			strides[i] = step
		}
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
		return layout{}, fmt.Errorf("the tensor has shape %v but only %d elements", t.Shape(), len(l.raw)/l.elem)
	}
	if l.strides == nil {
		l.raw = l.raw[:l.bytes]
	}
	return l, nil
}

// each visits the elements in row-major order, with their byte offsets when packed and in raw.
func (l layout) each(visit func(packed, strided int)) {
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

// Supported reports whether v is a tensor or a scalar whose elements this package can reach.
func Supported(v G.Value) bool {
	_, err := layoutOf(v)
	return err == nil
}
