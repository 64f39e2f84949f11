package frontend

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

var binaryOps = map[string]graph.Op{
	"+": graph.Add, "-": graph.Sub, "⊙": graph.Mul, "÷": graph.Div, "^": graph.Pow,
	"<": graph.Lt, ">": graph.Gt, "<=": graph.Le, ">=": graph.Ge, "==": graph.Eq, "!=": graph.Ne,
}

var unaryOps = map[string]graph.Op{
	"abs": graph.Abs, "sign": graph.Sign, "ceil": graph.Ceil, "floor": graph.Floor, "sin": graph.Sin, "cos": graph.Cos,
	"exp": graph.Exp, "ln": graph.Log, "log2": graph.Log2, "neg": graph.Neg, "sqrt": graph.Sqrt, "invSqrt": graph.Rsqrt,
	"tanh": graph.Tanh, "sigmoid": graph.Sigmoid, "log1p": graph.Log1p, "expm1": graph.Expm1, "softplus": graph.Softplus,
}

func binary(c call) *graph.Value { return c.elementwise(binaryOps[binarySymbol(c.node.Op())]) }

// numbers returns the two operands, as integers if both are.
func (c call) numbers() (x, y *graph.Value) {
	if c.in[0].DType.IsInt() && c.in[1].DType.IsInt() {
		return c.in[0], c.in[1]
	}
	return c.float(0), c.float(1)
}

// elementwise applies a binary op. Either operand may be a scalar, and a vector goes with a row or a column.
func (c call) elementwise(op graph.Op) *graph.Value {
	x, y := c.numbers()
	whole := x.Type
	if y.Len() > x.Len() || y.Len() == x.Len() && slices.Equal(y.Shape, c.declared.Shape) {
		whole = y.Type
	}
	match := func(v *graph.Value) *graph.Value {
		switch v.Len() {
		case whole.Len():
			return c.Reshape(v, whole.Shape...)
		case 1:
			return c.Broadcast(c.Reshape(v), whole.Shape)
		}
		c.Fail(fmt.Errorf("the operands have types %v and %v; their shapes must agree", x.Type, y.Type))
		return nil
	}
	return c.Op(op, match(x), match(y))
}

func unary(c call) *graph.Value {
	switch x, name := c.float(0), c.node.Op().String(); name {
	case "square":
		return c.Op(graph.Mul, x, x)
	case "cube":
		return c.Op(graph.Mul, c.Op(graph.Mul, x, x), x)
	case "inv":
		return c.Op(graph.Div, c.Fill(x.Type, 1), x)
	default:
		return c.Op(unaryOps[name], x)
	}
}

func (c call) reduce(op graph.Op) *graph.Value {
	x := c.number(0)
	along := c.op.ints("along")
	for i, axis := range along {
		along[i] = c.axis(x, axis)
	}
	along = slices.Compact(slices.Sorted(slices.Values(along)))
	return c.Reshape(c.Reduce(op, x, along...), pick(x.Shape, otherAxes(x, along))...)
}

// otherAxes lists the axes of x that are not among the given ones.
func otherAxes(x *graph.Value, axes []int) (others []int) {
	for axis := range x.Rank() {
		if !slices.Contains(axes, axis) {
			others = append(others, axis)
		}
	}
	return others
}

func pick(s graph.Shape, axes []int) (sizes graph.Shape) {
	for _, axis := range axes {
		sizes = append(sizes, s[axis])
	}
	return sizes
}

// linAlgKind is the field of a linAlgBinOp that holds one of the constants below.
const linAlgKind = "āBinaryOperator"

const (
	matMul = iota
	matVecMul
	innerProduct
	outerProduct
)

// matMul is the op MatMul, which it spells out for integers.
func (c call) matMul(x, y *graph.Value) *graph.Value {
	r := x.Rank()
	if !x.DType.IsInt() || r < 2 || y.Rank() != r || x.Dim(-1) != y.Dim(-2) {
		return c.Op(graph.MatMul, x, y)
	}
	grid := slices.Insert(slices.Clone(x.Shape), r-1, y.Dim(-1))
	rows := c.Broadcast(c.Reshape(x, grid.With(r-1, 1)...), grid)
	cols := c.Broadcast(c.Reshape(c.Transpose(y), grid.With(r-2, 1)...), grid)
	return c.Reshape(c.Reduce(graph.ReduceSum, c.Op(graph.Mul, rows, cols), r), grid[:r]...)
}

func linAlg(c call) *graph.Value {
	x, y := c.numbers()
	if c.op.bool("transA") && x.Rank() >= 2 {
		x = c.Transpose(x)
	}
	if c.op.bool("transB") && y.Rank() >= 2 {
		y = c.Transpose(y)
	}
	switch c.op.int(linAlgKind) {
	case matVecMul:
		return c.Reshape(c.matMul(x, c.Reshape(y, y.Len(), 1)), x.Dim(0))
	case innerProduct:
		return c.Reduce(graph.ReduceSum, c.Op(graph.Mul, c.Reshape(x, x.Len()), c.Reshape(y, y.Len())), 0)
	case outerProduct:
		shape := graph.Shape{x.Len(), y.Len()}
		return c.Op(graph.Mul, c.Broadcast(c.Reshape(x, x.Len(), 1), shape), c.Broadcast(c.Reshape(y, 1, y.Len()), shape))
	}
	return c.matMul(x, y)
}

func tensordot(c call) *graph.Value {
	x, y := c.numbers()
	xSummed, ySummed := c.op.ints("aAxes"), c.op.ints("bAxes")
	xKept, yKept := otherAxes(x, xSummed), otherAxes(y, ySummed)
	rows, cols := pick(x.Shape, xKept), pick(y.Shape, yKept)
	left := c.Reshape(c.Transpose(x, slices.Concat(xKept, xSummed)...), rows.Len(), x.Len()/rows.Len())
	right := c.Reshape(c.Transpose(y, slices.Concat(ySummed, yKept)...), y.Len()/cols.Len(), cols.Len())
	return c.Reshape(c.matMul(left, right), slices.Concat(rows, cols)...)
}
