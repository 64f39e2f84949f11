package graph

import (
	"fmt"
	"slices"
	"strconv"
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
	known  map[string]*Node
	nextID int
}

type buildError struct{ error }

// Build returns the graph whose outputs f returns, without the nodes that they do not need.
func Build(f func(b *Builder) []*Value) (*Graph, error) {
	b := &Builder{known: map[string]*Node{}}
	var outputs []*Value
	if err := b.Try(func() { outputs = f(b) }); err != nil {
		return nil, err
	}
	if i := slices.Index(outputs, nil); i >= 0 {
		return nil, fmt.Errorf("output %d is nil", i)
	}
	return &Graph{b.inputs, ancestors(outputs, func(*Value) bool { return false }), outputs}, nil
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
	n := &Node{Op: op, Attrs: a, Names: b.Names, Origin: b.origin, id: b.nextID}
	types, err := op.infer(in, &n.Attrs)
	if err != nil {
		b.Fail(err)
	}
	key := identity(op, &n.Attrs, in)
	if twin := b.known[key]; twin != nil {
		return twin
	}
	n.In = slices.Clone(in)
	b.nextID++
	for i, t := range types {
		n.Out = append(n.Out, &Value{t, n, i})
	}
	switch op {
	case Input:
		b.inputs = append(b.inputs, n.Out[0])
	case Host, Watch: // a host op may have effects, and each watch has a gradient of its own
	default:
		b.known[key] = n
	}
	return n
}

// identity is equal for nodes that compute the same thing.
func identity(op Op, a *Attrs, in []*Value) string {
	key := append(make([]byte, 0, 128), op...)
	for _, v := range in {
		key = strconv.AppendInt(append(key, ' '), int64(v.Node.id), 10)
		key = strconv.AppendInt(append(key, '.'), int64(v.Index), 10)
	}
	for _, f := range fields {
		if f.isSet(a) && f.name != "data" {
			key = append(append(append(key, ' '), f.name...), f.format(a)...)
		}
	}
	const worthComparing = 1 << 12
	if len(a.Data) > worthComparing {
		return string(key) + fmt.Sprintf(" at %p", a.Data)
	}
	return string(append(append(key, '='), a.Data...))
}

// With applies an op that has attributes, and returns its first result.
func (b *Builder) With(op Op, a Attrs, in ...*Value) *Value { return b.Node(op, a, in...).Out[0] }

// Op applies an op that has no attributes, and returns its first result.
func (b *Builder) Op(op Op, in ...*Value) *Value { return b.With(op, Attrs{}, in...) }

// Inline adds g's nodes, with the given values for its inputs, and returns its
// outputs. If replace is not nil it sees each node with its operands' new
// values, and returns the new values of its results, or nil to keep the node.
func (b *Builder) Inline(g *Graph, inputs []*Value, replace func(n *Node, in []*Value) []*Value) []*Value {
	if got, want := typesOf(inputs), typesOf(g.Inputs); !slices.EqualFunc(got, want, Type.Equal) {
		b.Fail(fmt.Errorf("want inputs %v, got %v", want, got))
	}
	image := make(map[*Value]*Value, len(g.Nodes)+len(inputs))
	for i, v := range g.Inputs {
		image[v] = inputs[i]
	}
	lookup := func(old []*Value) []*Value {
		out := make([]*Value, len(old))
		for i, v := range old {
			out[i] = image[v]
		}
		return out
	}
	names, origin := b.Names, b.origin
	defer func() { b.Names, b.origin = names, origin }()
	for _, n := range g.Nodes {
		b.Names, b.origin = n.Names, n.Origin
		if n.Names == nil {
			b.Names = names
		}
		in := lookup(n.In)
		var out []*Value
		if replace != nil {
			out = replace(n, in)
		}
		if out == nil {
			out = b.Node(n.Op, n.Attrs, in...).Out
		}
		if got, want := typesOf(out), typesOf(n.Out); !slices.EqualFunc(got, want, Type.Equal) {
			b.Fail(fmt.Errorf("%s of type %v was replaced by %v", n.Op, want, got))
		}
		for i, v := range n.Out {
			image[v] = out[i]
		}
	}
	return lookup(g.Outputs)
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
