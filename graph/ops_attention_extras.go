package graph

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Extra is a set of optional features of Attention and AttentionGrad.
type Extra uint8

const (
	// Padded adds two I64 operands [B]: how many of each batch entry's queries and keys are real.
	Padded Extra = 1 << iota
	// Packed adds two I64 operands [n+1]: the rows that bound n sequences of
	// queries and of keys, which lie end to end in a batch of 1.
	Packed
	// BottomRight lines up the last query and key of each padded or packed
	// sequence, not the first. Without sequences, Window.Offset does that.
	BottomRight
	// Sinks adds an operand [H], whose exponential joins the sum of each row.
	Sinks
	// Scored adds an operand [B, H, Sq, Sk] that replaces the scaled scores, before
	// the mask is added. It is an elementwise function of a Score and of other values.
	Scored
	// Sloped, which a Scored AttentionGrad has, adds that function's derivative by its Score.
	Sloped
	// MaskGrad makes AttentionGrad give the mask's gradient too.
	MaskGrad
)

// Score stands for the scaled scores of whichever attention takes a function of
// it as its Extras.Score. It has no value anywhere else. It reads Attrs.Type.
const Score Op = "score"

// Extras are the optional operands of attention, in their order. Those that are absent are nil.
type Extras struct {
	Queries, Keys *Value // lengths, or with Packed offsets
	Sinks         *Value
	Score, Slope  *Value
}

// Operands lists those that are present.
func (x Extras) Operands() []*Value {
	return slices.DeleteFunc([]*Value{x.Queries, x.Keys, x.Sinks, x.Score, x.Slope}, func(v *Value) bool { return v == nil })
}

// Extras returns the optional operands of an Attention or AttentionGrad node.
func (n *Node) Extras() Extras {
	var x Extras
	rest := n.In[len(n.In)-n.Extra.operands():]
	if n.Extra&(Padded|Packed) != 0 {
		x.Queries, x.Keys, rest = rest[0], rest[1], rest[2:]
	}
	if n.Extra&Sinks != 0 {
		x.Sinks, rest = rest[0], rest[1:]
	}
	if n.Extra&Scored != 0 {
		x.Score = rest[0]
	}
	if n.Extra&Sloped != 0 {
		x.Slope = rest[1]
	}
	return x
}

func (e Extra) operands() int {
	return int(2*truth(e&(Padded|Packed) != 0) + truth(e&Sinks != 0) + truth(e&Scored != 0) + truth(e&Sloped != 0))
}

func (e Extra) check(in []Type, scores Type, backward bool) error {
	var want []Type
	switch sequences := e & (Padded | Packed); {
	case sequences == Padded|Packed, sequences == 0 && e&BottomRight != 0, e&MaskGrad != 0 && !backward,
		e&Sloped != 0 != (backward && e&Scored != 0):
		return errors.New("the extras contradict each other")
	case sequences == Padded:
		want = []Type{{I64, scores.Shape[:1]}, {I64, scores.Shape[:1]}}
	case sequences == Packed && (scores.Dim(0) != 1 || in[0].Len() < 2):
		return fmt.Errorf("packed sequences need a batch of 1 and at least two offsets, got %d and %d", scores.Dim(0), in[0].Len())
	case sequences == Packed:
		want = []Type{{I64, Shape{in[0].Len()}}, {I64, Shape{in[0].Len()}}}
	}
	if e&Sinks != 0 {
		want = append(want, Type{scores.DType, scores.Shape[1:2]})
	}
	want = append(want, slices.Repeat([]Type{scores}, (e&(Scored|Sloped)).operands())...)
	if !slices.EqualFunc(in, want, Type.Equal) {
		return fmt.Errorf("want the extra operands %v, got %v", want, in)
	}
	return nil
}

// spans returns, as [B, 1, Sq, 1], the first key of each query's sequence, the
// key after its last, and the key on the query's diagonal.
func (b *Builder) spans(scores Type, e Extra, x Extras) (first, end, diagonal *Value) {
	rows := Type{scores.DType, Shape{scores.Dim(0), 1, scores.Dim(2), 1}}
	queries, keys := b.Convert(x.Queries, rows.DType), b.Convert(x.Keys, rows.DType)
	row := b.Iota(rows, 2)
	if e&Padded != 0 {
		each := func(v *Value) *Value { return b.Broadcast(b.Reshape(v, v.Len(), 1, 1, 1), rows.Shape) }
		if diagonal = row; e&BottomRight != 0 {
			diagonal = b.Op(Add, row, each(b.Op(Sub, keys, queries)))
		}
		return b.Fill(rows, 0), b.where(b.Op(Lt, row, each(queries)), each(keys)), diagonal
	}
	grid := rows.Shape.With(3, queries.Len()-1)
	bound := func(offsets *Value, side int) *Value { return b.Broadcast(b.Slice(offsets, 0, side, 1, grid[3]), grid) }
	member := b.Op(Mul, b.Op(Ge, b.Broadcast(row, grid), bound(queries, 0)), b.Op(Lt, b.Broadcast(row, grid), bound(queries, 1)))
	own := func(v *Value) *Value { return b.Reduce(ReduceSum, b.where(member, v), 3) }
	side := int(truth(e&BottomRight != 0))
	return own(bound(keys, 0)), own(bound(keys, 1)), b.Op(Add, row, own(b.Op(Sub, bound(keys, side), bound(queries, side))))
}

// Distance returns, with the type of the scores, how far each key lies after
// its query's diagonal. ALiBi is a function of it. Without sequences the
// diagonal is that of a.Window, and x is not read.
func (b *Builder) Distance(scores Type, a *Attrs, x Extras) *Value {
	diagonal := b.Iota(scores, 2)
	if x.Queries != nil {
		_, _, diagonal = b.spans(scores, a.Extra, x)
	}
	distance := b.Op(Sub, b.Iota(scores, 3), b.Broadcast(diagonal, scores.Shape))
	if a.Window != nil && a.Window.Offset != 0 {
		return b.Scalar(Sub, distance, float64(a.Window.Offset))
	}
	return distance
}

// Seen is 1 where a query sees a key, and 0 elsewhere.
func (b *Builder) Seen(scores Type, a *Attrs, x Extras) *Value {
	if x.Queries == nil {
		return b.visible(scores, a.Window)
	}
	first, end, _ := b.spans(scores, a.Extra, x)
	key := b.Iota(scores, 3)
	seen := b.Op(Mul, b.Op(Ge, key, b.Broadcast(first, scores.Shape)), b.Op(Lt, key, b.Broadcast(end, scores.Shape)))
	if w := a.Window; w != nil && w.Left >= 0 {
		seen = b.Op(Mul, seen, b.Scalar(Ge, b.Distance(scores, a, x), float64(-w.Left)))
	}
	if w := a.Window; w != nil && w.Right >= 0 {
		seen = b.Op(Mul, seen, b.Scalar(Le, b.Distance(scores, a, x), float64(w.Right)))
	}
	return seen
}

// scoreNodes returns the nodes through which f depends on its Score, with that first.
func scoreNodes(f *Value) []*Node {
	nodes := ancestorsUntil([]*Value{f}, func(v *Value) bool { return v.Node.Op != Score && v.Node.Op.Class() != Elementwise })
	i := slices.IndexFunc(nodes, func(n *Node) bool { return n.Op == Score })
	if i < 0 {
		return nil
	}
	varies := dependents(nodes, nodes[i].Out)
	return slices.DeleteFunc(nodes, func(n *Node) bool { return !varies[n.Out[0]] })
}

// replaced returns values with the image of each that has one.
func replaced(values []*Value, image map[*Value]*Value) []*Value {
	return lists.Map(values, func(v *Value) *Value { return cmp.Or(image[v], v) })
}

// replay rebuilds nodes on the values that image maps their operands to, and adds
// the results to image. Nodes that expand is true of are decomposed.
func (b *Builder) replay(nodes []*Node, image map[*Value]*Value, expand func(*Node) bool) {
	for _, n := range nodes {
		in := replaced(n.In, image)
		var out []*Value
		if expand(n) {
			out = b.Decompose(n, in)
		} else if !slices.Equal(in, n.In) {
			out = b.Copy(n, in).Out
		}
		for i, v := range out {
			image[n.Out[i]] = v
		}
	}
}

// withScores evaluates the function f of a Score at the given scores.
func (b *Builder) withScores(f, scores *Value) *Value {
	nodes := scoreNodes(f)
	if nodes == nil {
		return f
	}
	image := map[*Value]*Value{nodes[0].Out[0]: scores}
	b.replay(nodes[1:], image, func(*Node) bool { return false })
	return image[f]
}

// scoreSlope returns the derivative of f by its Score, as another function of that.
func (b *Builder) scoreSlope(f *Value) *Value {
	if nodes := scoreNodes(f); nodes != nil {
		if slope := b.backpropagate(nodes, []*Value{f}, []*Value{b.Fill(f.Type, 1)}, nodes[0].Out)[nodes[0].Out[0]]; slope != nil {
			return slope
		}
	}
	return b.Fill(f.Type, 0)
}

// exposeScores returns values equal to ys in which no score function depends on
// xs. The gradient of what such a function captures needs the scores themselves,
// so those attentions are computed again, decomposed.
func (b *Builder) exposeScores(ys, xs []*Value) []*Value {
	nodes := Ancestors(ys...)
	varies, image := dependents(nodes, xs), map[*Value]*Value{}
	b.replay(nodes, image, func(n *Node) bool { return n.Extra&Scored != 0 && varies[n.Extras().Score] })
	for _, x := range xs {
		if image[x] != nil {
			b.Fail(errors.New("cannot differentiate both by what a score function captures and by a value computed from its attention"))
		}
	}
	return replaced(ys, image)
}

func init() {
	defs[Score] = source("", wantFloat, nil)
	defs[Score].eval = func(*evaluator, *Node, [][]float64) ([][]float64, error) {
		return nil, errors.New("a score has a value only inside the score function of an attention")
	}
}
