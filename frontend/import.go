package frontend

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
	"github.com/fusegraph/fusegraph/internal/irop"
	"github.com/fusegraph/fusegraph/internal/mem"
)

// importer translates nodes on demand, so what no output needs costs nothing.
type importer struct {
	*graph.Builder
	src  *Source
	back *backward
	// program is nil when translating a piece of a graph, which has no inputs or outputs of its own.
	program *Program
	outputs []*graph.Value
	after   *graph.Value // if set, host ops run after it is computed
	env     func(*G.Node) irop.Env

	values    map[*G.Node]*graph.Value // nil while a node is being translated
	operands  map[*G.Node][]*graph.Value
	watched   map[*G.Node]bool
	gradients map[*G.Node]*graph.Value
}

func newImporter(b *graph.Builder, s *Source) *importer {
	return &importer{
		Builder: b, src: s, back: &backward{}, env: s.env,
		values: map[*G.Node]*graph.Value{}, operands: map[*G.Node][]*graph.Value{},
		watched: map[*G.Node]bool{}, gradients: map[*G.Node]*graph.Value{},
	}
}

// Import translates the graph, in the state that State last returned.
func (s *Source) Import() (p *Program, err error) {
	defer contain(&err, "importing the graph")
	p = &Program{Warnings: slices.Clone(s.warnings)}
	p.Graph, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		im := newImporter(b, s)
		im.back, im.program = s.back, p
		im.differentiate()
		im.addOutputs()
		return im.outputs
	})
	if err != nil {
		return nil, err
	}
	return p, nil
}

// at makes new IR nodes, and errors, carry n's name.
func (im *importer) at(n *G.Node) { im.Names = []string{Name(n)} }

func (im *importer) fail(n *G.Node, format string, args ...any) {
	im.at(n)
	im.Fail(fmt.Errorf(format, args...))
}

func (im *importer) value(n *G.Node) *graph.Value {
	if v, seen := im.values[n]; seen {
		if v == nil {
			im.fail(n, "it depends on itself; a graph must have no cycles")
		}
		return v
	}
	im.values[n] = nil
	v := im.translate(n)
	if im.watched[n] && n.Op() != nil {
		v = im.Op(graph.Watch, v)
	}
	im.values[n] = v
	return v
}

func (im *importer) translate(n *G.Node) *graph.Value {
	if owner := im.back.totals[n]; owner != nil {
		return im.conform(n, im.gradient(owner))
	}
	if u, ok := im.back.shares[n]; ok {
		return im.conform(n, im.share(u))
	}
	switch {
	case isLeaf(n):
		return im.leaf(n)
	case isStatement(n):
		im.fail(n, "a Read or Set has no value; use its operand")
	case isGradientOp(n):
		im.fail(n, "this gradient op is not where Grad put it; leave the backward nodes as Grad builds them")
	}
	if v := im.convolution(n); v != nil {
		return v
	}
	in := im.operandsOf(n)
	im.at(n)
	if !native(n) {
		return im.host(n, in)
	}
	if im.program != nil && kindOf(n) == "BatchNormOp" {
		im.updateStatistics(n, in)
	}
	if op := updater(n); op != nil && im.program != nil {
		im.updateOperands(n, op, in)
	}
	return im.apply(im.Builder, n, in)
}

// operandsOf returns the values of n's operands, and then those of its op's state.
func (im *importer) operandsOf(n *G.Node) []*graph.Value {
	if in, ok := im.operands[n]; ok {
		return in
	}
	var in []*graph.Value
	for _, x := range operands(n) {
		in = append(in, im.value(x))
	}
	if op, ok := n.Op().(*G.BatchNormOp); ok {
		in = append(in, im.statistics(n, op)...)
	}
	im.operands[n] = in
	return in
}

// native reports whether the IR can express n.
func native(n *G.Node) bool {
	for _, x := range append(G.Nodes{n}, operands(n)...) {
		if _, ok := gvalue.NodeType(x); !ok {
			return false
		}
	}
	return ruleFor(n) != nil
}

// apply builds a native node from the given operands.
func (im *importer) apply(b *graph.Builder, n *G.Node, in []*graph.Value) *graph.Value {
	for _, v := range in {
		expose(v)
	}
	declared, _ := gvalue.NodeType(n)
	c := call{Builder: b, node: n, in: in, declared: declared, env: im.env(n)}
	if kindOf(n) != "" {
		c.op = attrsOf(n.Op())
	}
	return conform(b, ruleFor(n)(c), declared)
}

// conform gives v the type that its node declares. The number of elements can
// differ, and then the value is right: Gorgonia does not infer shapes again when
// a slice's bounds change, and miscounts some strided slices.
func conform(b *graph.Builder, v *graph.Value, declared graph.Type) *graph.Value {
	if v.Len() == declared.Len() {
		v = b.Reshape(v, declared.Shape...)
	}
	return b.Convert(v, declared.DType)
}

func (im *importer) conform(n *G.Node, v *graph.Value) *graph.Value {
	declared, _ := gvalue.NodeType(n)
	im.at(n)
	return conform(im.Builder, v, declared)
}

func (im *importer) leaf(n *G.Node) *graph.Value {
	im.at(n)
	t, ok := gvalue.NodeType(n)
	switch {
	case !ok:
		return im.host(n, nil)
	case isConstant(n) || im.program == nil:
		return im.constant(n.Value())
	case t.Rank() == 0 && !n.IsScalar():
		im.Fail(errors.New("the input has no shape; give it one with WithShape or WithValue"))
	}
	return im.input(&Input{Node: n, Name: Name(n), Type: t})
}

func (im *importer) input(in *Input) *graph.Value {
	im.program.Inputs = append(im.program.Inputs, in)
	return im.Input(in.Type)
}

// constant copies v, which the user may change afterwards.
func (im *importer) constant(v G.Value) *graph.Value {
	t, err := gvalue.Tensor(v)
	if err != nil {
		im.Fail(err)
	}
	t.Bytes = clone(t.Bytes)
	return im.Const(t)
}

func clone(data []byte) []byte {
	out := mem.Alloc(len(data))
	copy(out, data)
	return out
}
