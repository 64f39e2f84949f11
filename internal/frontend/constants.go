package frontend

import (
	"strconv"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// constant copies v, which the user may change afterwards.
func (im *importer) constant(v G.Value) *graph.Value {
	t, err := gvalue.Tensor(v)
	if err != nil {
		im.Fail(err)
	}
	t.Bytes = clone(t.Bytes)
	return im.Const(t)
}

// meantDType reports whether a use has been given a constant of another element type
// than it asked for. Gorgonia makes one node of constants that print alike.
func meantDType(u use) (dtype graph.DType, merged bool) {
	in, kind := operands(u.user), kindOf(u.user)
	if !isConstant(in[u.operand]) || kind != "elemBinOp" && kind != "linAlgBinOp" && kind != "minBetween" && kind != "maxBetween" {
		return 0, false
	}
	has, ok := gvalue.NodeType(in[u.operand])
	other, otherOK := gvalue.NodeType(in[1-u.operand])
	return other.DType, ok && otherOK && has.DType != other.DType && (u.operand == 1 || !isConstant(in[1]))
}

// reread returns the constant of another element type that prints as n does.
func (im *importer) reread(n *G.Node, dtype graph.DType) *graph.Value {
	t, err := gvalue.Tensor(n.Value())
	if err != nil || t.DType != graph.F32 {
		return im.Convert(im.constant(n.Value()), dtype)
	}
	values := t.Float64s()
	for i, x := range values {
		values[i], _ = strconv.ParseFloat(strconv.FormatFloat(x, 'g', -1, 32), 64)
	}
	return im.Const(graph.NewTensor(graph.Type{DType: dtype, Shape: t.Shape}, values))
}
