package graph

import (
	"bytes"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// Tensor is row-major data on the host, in the machine's byte order.
type Tensor struct {
	Type
	Bytes []byte
}

// NewTensor returns a tensor of the given type that holds values, rounded to
// the element type. With no values it holds zeros.
func NewTensor(t Type, values []float64) Tensor {
	out := Tensor{t, mem.Alloc(t.Len() * t.DType.Size())}
	for i, v := range values {
		out.Set(i, v)
	}
	return out
}

// At returns element i in row-major order.
func (t Tensor) At(i int) float64 {
	switch t.DType {
	case F32:
		return float64(mem.As[float32](t.Bytes)[i])
	case F64:
		return mem.As[float64](t.Bytes)[i]
	case BF16:
		return float64(mem.FromBF16(mem.As[uint16](t.Bytes)[i]))
	case F16:
		return float64(mem.FromF16(mem.As[uint16](t.Bytes)[i]))
	case I64:
		return float64(mem.As[int64](t.Bytes)[i])
	case I32:
		return float64(mem.As[int32](t.Bytes)[i])
	case Bool:
		return float64(t.Bytes[i])
	default:
		return float64(t.DType.Decode(t.Bytes[i]))
	}
}

// Set stores v, rounded to the element type, as element i.
func (t Tensor) Set(i int, v float64) {
	switch t.DType {
	case F32:
		mem.As[float32](t.Bytes)[i] = float32(v)
	case F64:
		mem.As[float64](t.Bytes)[i] = v
	case BF16:
		mem.As[uint16](t.Bytes)[i] = mem.ToBF16(float32(v))
	case F16:
		mem.As[uint16](t.Bytes)[i] = mem.ToF16(float32(v))
	case I64:
		mem.As[int64](t.Bytes)[i] = Truncate[int64](v)
	case I32:
		mem.As[int32](t.Bytes)[i] = Truncate[int32](v)
	case Bool:
		t.Bytes[i] = byte(truth(v != 0))
	default:
		t.Bytes[i] = t.DType.Encode(float32(v))
	}
}

// Int returns element i of a tensor of integers, which At may round.
func (t Tensor) Int(i int) int64 {
	if t.DType == I32 {
		return int64(mem.As[int32](t.Bytes)[i])
	}
	return mem.As[int64](t.Bytes)[i]
}

// SetInt stores v as element i, converted as Go does: rounded once, or wrapped.
func (t Tensor) SetInt(i int, v int64) {
	switch t.DType {
	case I64:
		mem.As[int64](t.Bytes)[i] = v
	case I32:
		mem.As[int32](t.Bytes)[i] = int32(v)
	case F32:
		mem.As[float32](t.Bytes)[i] = float32(v)
	default:
		t.Set(i, float64(v))
	}
}

// Convert returns t with another element type, as the op Convert gives it.
func (t Tensor) Convert(to DType) Tensor {
	if t.DType == to {
		return t
	}
	out := NewTensor(Type{to, t.Shape}, nil)
	for i := range t.Len() {
		if t.DType.IsInt() {
			out.SetInt(i, t.Int(i))
		} else {
			out.Set(i, t.At(i))
		}
	}
	return out
}

// IsUniform reports whether all elements have the same bits.
func (t Tensor) IsUniform() bool {
	size := t.DType.Size()
	return bytes.Equal(t.Bytes[size:], t.Bytes[:len(t.Bytes)-size])
}

// Float64s returns a copy of the elements.
func (t Tensor) Float64s() []float64 { return lists.Tabulate(t.Len(), t.At) }

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
