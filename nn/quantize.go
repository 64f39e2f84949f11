package nn

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
	"github.com/fusegraph/fusegraph/internal/numerics/fp8"
)

// Direction says which forms of a tensor Quantize makes.
type Direction uint8

const (
	// Rowwise suits a matmul that sums over the axes from the flatten axis on.
	Rowwise Direction = iota
	// Colwise suits a matmul that sums over the axes before it.
	Colwise
	// Both makes the two forms together.
	Both
)

// QuantizeOptions say how to quantize. The zero value is rowwise E4M3 with current scaling.
type QuantizeOptions struct {
	Format    Format
	Scaling   Scaling
	Direction Direction
}

// Quantized is a tensor in FP8. Gorgonia has no 8-bit floats, so its nodes have
// the dtype of the original; a fusegraph machine keeps them in one byte an element.
// To use codes that were made elsewhere, fill one in yourself.
type Quantized struct {
	// Data holds the codes: values of the Format, which stand for Data·ScaleInv.
	Data *G.Node
	// ScaleInv has one element, or with Blocks one for every 32 of Data. Nil stands for 1.
	ScaleInv *G.Node
	Format   Format
	// Blocks marks MXFP8. They run along the last axis, or if Colwise along axis FlattenAxis-1.
	Blocks bool
	// Colwise data without Blocks is transposed: the original's axes from its flatten axis on come first.
	Colwise bool
	// FlattenAxis is where Data's own shape splits into rows and columns. Only
	// Colwise data and PaddedScaleInv need it.
	FlattenAxis int
}

// Quantize rounds x·scale to FP8, to nearest even and saturating. It returns the forms
// that opts.Direction asks for, and nil for the other. The axes of x before flattenAxis
// count as rows, and the rest as columns. A negative one counts from the end; -1 is usual.
//
// Gradients pass straight through Quantize and Dequantize, and scales get none.
func Quantize(x *G.Node, flattenAxis int, opts QuantizeOptions) (rowwise, colwise *Quantized, err error) {
	q, err := newQuantizer(x, flattenAxis, opts)
	if err == nil && opts.Direction != Colwise {
		rowwise, err = q.form(false)
	}
	if err == nil && opts.Direction != Rowwise {
		colwise, err = q.form(true)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("nn.Quantize: %w", err)
	}
	return rowwise, colwise, nil
}

type quantizer struct {
	x      *G.Node
	axis   int
	format Format
	recipe fp8.Recipe
	scale  *G.Node // nil for blocks
}

// newQuantizer checks all that can be wrong before it adds a node to the graph.
func newQuantizer(x *G.Node, flattenAxis int, o QuantizeOptions) (*quantizer, error) {
	switch {
	case x == nil || x.Graph() == nil:
		return nil, errors.New("x is nil, or in no graph")
	case !holdsFloats(x):
		return nil, fmt.Errorf("node %q has type %v; use float32 or float64", x.Name(), x.Type())
	case o.Direction > Both:
		return nil, fmt.Errorf("the direction is %d; use Rowwise, Colwise or Both", o.Direction)
	case o.Scaling == nil:
		o.Scaling = CurrentScaling{}
	}
	if v := reflect.ValueOf(o.Scaling); v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, fmt.Errorf("the scaling is a nil %T", o.Scaling)
	}
	q := &quantizer{x: x, format: o.Format}
	var err error
	if q.recipe.Format, err = o.Format.ofCodes(); err != nil {
		return nil, err
	}
	if q.axis, err = splitAt(graph.Shape(x.Shape()), flattenAxis); err != nil {
		return nil, err
	}
	return q, o.Scaling.prepare(q, o.Direction)
}

func holdsFloats(x *G.Node) bool {
	t, ok := gvalue.NodeType(x)
	return ok && t.DType.IsFloat()
}

// splitAt checks a flatten axis, and makes it positive.
func splitAt(s graph.Shape, flattenAxis int) (int, error) {
	f := flattenAxis
	if f < 0 {
		f += len(s)
	}
	if f <= 0 || f >= len(s) {
		return 0, fmt.Errorf("the flatten axis %d does not split the shape %v into rows and columns; want 0 < axis < %d, or the same counted from the end",
			flattenAxis, s, len(s))
	}
	return f, nil
}

func blockAxis(rank, flattenAxis int, colwise bool) int {
	if colwise {
		return flattenAxis - 1
	}
	return rank - 1
}

// rotated moves the axes of x from the given one on to the front.
func rotated(b *graph.Builder, x *graph.Value, from int) *graph.Value {
	axes := lists.Tabulate(x.Rank(), func(i int) int { return (from + i) % x.Rank() })
	return b.Transpose(x, axes...)
}

// scaleOp applies a function that passes no gradient on.
func scaleOp(name string, body func(b *graph.Builder, in []*graph.Value) *graph.Value, in ...*G.Node) (*G.Node, error) {
	return irop.Apply(nil, irop.Func{
		Name: name, Frozen: []int{0, 1}[:len(in)],
		Body: func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value { return body(b, in) },
	}, in...)
}

func (q *quantizer) form(colwise bool) (*Quantized, error) {
	rank := q.x.Dims()
	out := &Quantized{Format: q.format, Blocks: q.scale == nil, Colwise: colwise, FlattenAxis: q.axis}
	codes := irop.Func{Name: fmt.Sprintf("nn.Quantize(%v)", q.format), Frozen: []int{1, 2}}
	var err error
	if out.Blocks {
		axis := blockAxis(rank, q.axis, colwise)
		out.ScaleInv, err = scaleOp(fmt.Sprintf("nn.BlockScaling(%v, %d, %v)", q.format, axis, q.recipe.RoundDown),
			func(b *graph.Builder, in []*graph.Value) *graph.Value { return q.recipe.Blocks(b, in[0], axis).Descale }, q.x)
		if err != nil {
			return nil, err
		}
		codes.Key, codes.Body = fmt.Sprint("blocks ", axis), func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
			return b.With(graph.Quantize, graph.Attrs{Format: q.recipe.Format, Axes: []int{axis}, Strict: true}, in[0], fp8.Inverse(b, in[1]))
		}
		out.Data, err = irop.Apply(nil, codes, q.x, out.ScaleInv)
		return out, err
	}
	first := 0
	if colwise {
		first, out.FlattenAxis = q.axis, rank-q.axis
	}
	codes.Key, codes.Body = fmt.Sprint("from ", first), func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
		return rotated(b, q.recipe.Scaled(b, in[0], in[1]).Codes, first)
	}
	out.ScaleInv, err = scaleOp("nn.ScaleInv", func(b *graph.Builder, in []*graph.Value) *graph.Value { return fp8.Inverse(b, in[0]) }, q.scale)
	if err != nil {
		return nil, err
	}
	// ScaleInv is an operand only so that it is no root, which every run would have to compute and download.
	out.Data, err = irop.Apply(nil, codes, q.x, q.scale, out.ScaleInv)
	return out, err
}

// Dequantize returns the values that q stands for, in the shape of the original. It first
// rounds Data to the format, and block scales up to E8M0, which changes no true code.
//
// A matmul of two dequantized values runs on their codes, in FP8.
func Dequantize(q *Quantized) (*G.Node, error) {
	t, first, err := q.describe()
	if err != nil {
		return nil, fmt.Errorf("nn.Dequantize: %w", err)
	}
	in := G.Nodes{q.Data}
	scaleInv := optional(&in, q.ScaleInv)
	return irop.Apply(nil, irop.Func{
		Name: fmt.Sprintf("nn.Dequantize(%v)", q.Format), Key: fmt.Sprint(t.Axes, first), Frozen: []int{1},
		Body: func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
			t := t
			switch t.Codes, t.Descale = in[0], scaleInv.of(in); {
			case t.Descale == nil:
				t.Descale = b.Fill(graph.Type{DType: t.Codes.DType, Shape: graph.Shape{1}}, 1)
			case t.Axes == nil && t.Descale.Len() == 1:
				t.Descale = b.Reshape(t.Descale, 1)
			}
			return rotated(b, t.Dequantize(b), first)
		},
	}, in...)
}

// describe returns q's format and block axis, and which of its axes is the original's first.
func (q *Quantized) describe() (t fp8.Tensor, first int, err error) {
	switch {
	case q == nil || q.Data == nil:
		return t, 0, errors.New("the tensor or its Data is nil; Quantize returns only the forms that its Direction asks for")
	case q.Blocks && q.ScaleInv == nil:
		return t, 0, errors.New("a tensor with Blocks needs a ScaleInv")
	case q.Colwise:
		if first, err = splitAt(graph.Shape(q.Data.Shape()), q.FlattenAxis); err != nil {
			return t, 0, err
		}
	}
	if q.Blocks {
		t.Axes, first = []int{blockAxis(q.Data.Dims(), first, q.Colwise)}, 0
	}
	t.Format, err = q.Format.ofCodes()
	return t, first, err
}

// PaddedScaleInv returns MXFP8 scales padded with 2^-127, which is byte 0, as Blackwell's
// matmuls want them. The two groups of axes that FlattenAxis parts grow to multiples of 128
// and 4 elements, or if Colwise of 4 and 128. Only the first axis of each group grows.
func (q *Quantized) PaddedScaleInv() (*G.Node, error) {
	const name = "nn.Quantized.PaddedScaleInv"
	if _, _, err := q.describe(); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if !q.Blocks {
		return nil, errors.New(name + ": only MXFP8 scales are padded; quantize with BlockScaling")
	}
	shape, err := paddedShape(graph.Shape(q.ScaleInv.Shape()), q.FlattenAxis, q.Colwise)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return scaleOp(fmt.Sprint(name, shape), func(b *graph.Builder, in []*graph.Value) *graph.Value {
		return b.With(graph.Pad, graph.Attrs{
			Type: graph.Type{DType: in[0].DType, Shape: shape}, Value: float64(E8M0.Decode(0)),
			Start: make([]int, len(shape)), Step: slices.Repeat([]int{1}, len(shape)),
		}, in[0])
	}, q.ScaleInv)
}

func paddedShape(s graph.Shape, flattenAxis int, colwise bool) (graph.Shape, error) {
	f, err := splitAt(s, flattenAxis)
	if err != nil {
		return nil, err
	}
	padded, units := slices.Clone(s), []int{128, 4}
	if colwise {
		slices.Reverse(units)
	}
	for i, group := range []graph.Shape{padded[:f], padded[f:]} {
		size, rest := (group.Len()+units[i]-1)/units[i]*units[i], group[1:].Len()
		if size%rest != 0 {
			return nil, fmt.Errorf("the axes %v of the scales %v must grow to %d elements, which is not a multiple of %d", group, s, size, rest)
		}
		group[0] = size / rest
	}
	return padded, nil
}
