package graph

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// Builder adds nodes to a graph under construction. It returns the existing
// node when asked for an equal one, so no graph has common subexpressions.
//
// A method that is given ill-typed operands does not return: it unwinds to
// Build, or to the nearest Try, which report the error.
type Builder struct {
	// Names is given to each new node.
	Names  []string
	origin Op
	inputs []*Value
	nodes  []*Node // by id
	values int     // how many there are
	known  consTable
	recent [64]*Node // see alike
	attrs  Attrs     // of the node being added, which may turn out to exist
}

type buildError struct{ error }

// Build returns the graph whose outputs f returns, without the nodes that they do not need.
func Build(f func(b *Builder) []*Value) (*Graph, error) {
	b := &Builder{known: consTable{byIdentity: map[string]*Node{}}}
	var outputs []*Value
	if err := b.Try(func() { outputs = f(b) }); err != nil {
		return nil, err
	}
	if i := slices.Index(outputs, nil); i >= 0 {
		return nil, fmt.Errorf("output %d is nil", i)
	}
	return &Graph{b.inputs, b.needed(outputs), outputs}, nil
}

// needed is Ancestors for a whole graph, in one pass over the builder's nodes.
func (b *Builder) needed(outputs []*Value) []*Node {
	live, count, foreign := make([]bool, len(b.nodes)), 0, false
	mark := func(values []*Value) {
		for _, v := range values {
			if n := v.Node; int(n.id) >= len(b.nodes) || b.nodes[n.id] != n {
				foreign = true
			} else if n.Op != Input && !live[n.id] {
				live[n.id] = true
				count++
			}
		}
	}
	mark(outputs)
	for i, n := range slices.Backward(b.nodes) {
		if live[i] {
			mark(n.In)
		}
	}
	if foreign { // a value from another builder
		return Ancestors(outputs...)
	}
	nodes := slices.Grow([]*Node(nil), count)
	for i, n := range b.nodes {
		if live[i] {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// Try calls f, and returns the error that stopped it, if any. The builder stays usable.
func (b *Builder) Try(f func()) (err error) {
	defer func() {
		if r := recover(); r != nil {
			failure, ok := r.(buildError)
			if !ok {
				panic(r)
			}
			err = failure.error
		}
	}()
	f()
	return nil
}

// Fail abandons the construction with err, which it prefixes with Names.
func (b *Builder) Fail(err error) {
	if len(b.Names) > 0 {
		err = fmt.Errorf("node %q: %w", b.Names[len(b.Names)-1], err)
	}
	panic(buildError{err})
}

// Node applies an op.
func (b *Builder) Node(op Op, a Attrs, in ...*Value) *Node {
	b.attrs = a
	return b.node(op, &b.attrs, in)
}

func (b *Builder) node(op Op, a *Attrs, in []*Value) *Node {
	last := b.alike(op, a, in)
	if n := *last; n != nil && n.Op == op && takes(n, in) && n.Attrs.same(a) {
		return b.copy(n, in)
	}
	types, err := op.infer(in, a)
	if err != nil {
		b.Fail(err)
	}
	*last = b.known.find(op, a, in, func() *Node {
		if a != &noAttrs {
			a = a.kept()
		}
		return b.add(op, a, in, len(types), func(i int) Type { return types[i] })
	})
	return *last
}

// alike returns the place of the last node that may differ from a new one only in its operands.
// An unrolled graph repeats a few of those, whose types need not be inferred again, nor their attributes kept again.
func (b *Builder) alike(op Op, a *Attrs, in []*Value) **Node {
	var h uint32
	mix := func(x int) { h = (h ^ uint32(x)) * 0x9e3779b1 }
	shape := func(sizes []int) {
		for _, size := range sizes {
			mix(size)
		}
		mix(-1)
	}
	for i := range len(op) {
		mix(int(op[i]))
	}
	shape(a.Type.Shape)
	for _, v := range in {
		if v != nil {
			shape(v.Shape)
		}
	}
	return &b.recent[uint64(h)*uint64(len(b.recent))>>32]
}

// takes reports whether the values have the types of n's operands.
func takes(n *Node, in []*Value) bool {
	return slices.EqualFunc(in, n.In, func(v, w *Value) bool { return v != nil && v.Equal(w.Type) })
}

// Copy applies n's op, with its attributes, to other operands.
func (b *Builder) Copy(n *Node, in []*Value) *Node {
	if !takes(n, in) {
		return b.Node(n.Op, *n.Attrs, in...)
	}
	return b.copy(n, in)
}

func (b *Builder) copy(n *Node, in []*Value) *Node {
	return b.known.find(n.Op, n.Attrs, in, func() *Node { return b.add(n.Op, n.Attrs, in, len(n.Out), func(i int) Type { return n.Out[i].Type }) })
}

// cell holds all of a usual node in one object, since the collector's time on a large graph goes by objects.
type cell struct {
	node   Node
	result Value
	edges  [3]*Value
}

func (b *Builder) add(op Op, a *Attrs, in []*Value, results int, typeOf func(int) Type) *Node {
	c := &cell{node: Node{Op: op, Attrs: a, Names: b.Names, Origin: b.origin, id: id(len(b.nodes))}}
	n, edges := &c.node, append(c.edges[:0], in...)
	for i := range results {
		v := &c.result
		if i > 0 {
			v = new(Value)
		}
		*v, edges = Value{typeOf(i), n, i, id(b.values)}, append(edges, v)
		b.values++
	}
	n.In, n.Out = edges[:len(in):len(in)], slices.Clip(edges[len(in):])
	b.nodes = append(b.nodes, n)
	if op == Input {
		b.inputs = append(b.inputs, n.Out[0])
	}
	return n
}

// With applies an op that has attributes, and returns its first result.
func (b *Builder) With(op Op, a Attrs, in ...*Value) *Value { return b.Node(op, a, in...).Out[0] }

// Op applies an op that has no attributes, and returns its first result.
func (b *Builder) Op(op Op, in ...*Value) *Value { return b.node(op, &noAttrs, in).Out[0] }

// Inline adds g's nodes, with the given values for its inputs, and returns its
// outputs. If replace is not nil it sees each node with its operands' new
// values, and returns the new values of its results, or nil to keep the node.
func (b *Builder) Inline(g *Graph, inputs []*Value, replace func(n *Node, in []*Value) []*Value) []*Value {
	if got, want := typesOf(inputs), typesOf(g.Inputs); !slices.EqualFunc(got, want, Type.Equal) {
		b.Fail(fmt.Errorf("want inputs %v, got %v", want, got))
	}
	var image serial.Map[*Value, *Value]
	for i, v := range g.Inputs {
		image.Set(v, inputs[i])
	}
	names, origin := b.Names, b.origin
	defer func() { b.Names, b.origin = names, origin }()
	for _, n := range g.Nodes {
		b.Names, b.origin = n.Names, n.Origin
		if n.Names == nil {
			b.Names = names
		}
		in := lists.Map(n.In, image.Get)
		var out []*Value
		if replace != nil {
			out = replace(n, in)
		}
		if out == nil {
			out = b.Copy(n, in).Out
		}
		if !slices.EqualFunc(out, n.Out, func(v, w *Value) bool { return v.Equal(w.Type) }) {
			b.Fail(fmt.Errorf("%s of type %v was replaced by %v", n.Op, typesOf(n.Out), typesOf(out)))
		}
		for i, v := range n.Out {
			image.Set(v, out[i])
		}
	}
	return lists.Map(g.Outputs, image.Get)
}

// InputsLike adds an input for each of g's, with its type and names.
func (b *Builder) InputsLike(g *Graph) []*Value {
	defer func(names []string) { b.Names = names }(b.Names)
	inputs := make([]*Value, len(g.Inputs))
	for i, v := range g.Inputs {
		b.Names = v.Node.Names
		inputs[i] = b.Input(v.Type)
	}
	return inputs
}

// Rewrite copies g, with replace working as it does for Inline.
func Rewrite(g *Graph, replace func(b *Builder, n *Node, in []*Value) []*Value) (*Graph, error) {
	return Build(func(b *Builder) []*Value {
		return b.Inline(g, b.InputsLike(g), func(n *Node, in []*Value) []*Value { return replace(b, n, in) })
	})
}

// Decompose returns the results of the composite op of n on the operands in,
// built from simpler ops, which may be composite themselves.
func (b *Builder) Decompose(n *Node, in []*Value) []*Value {
	if b.origin == "" {
		b.origin = n.Op
		defer func() { b.origin = "" }()
	}
	return defs[n.Op].decompose(b, &Node{Op: n.Op, In: in, Out: n.Out, Attrs: n.Attrs})
}

// Expand replaces composite nodes by primitives, except those that keep accepts.
func Expand(g *Graph, keep func(*Node) bool) (*Graph, error) {
	expands := func(n *Node) bool { return n.Op.Class() == Composite && !keep(n) }
	for slices.ContainsFunc(g.Nodes, expands) {
		var err error
		g, err = Rewrite(g, func(b *Builder, n *Node, in []*Value) []*Value {
			if expands(n) {
				return b.Decompose(n, in)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return g, nil
}
