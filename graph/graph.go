package graph

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// Graph is a function from its inputs to its outputs. Graphs are not changed
// once built; Rewrite makes a new one.
type Graph struct {
	Inputs  []*Value
	Nodes   []*Node // operands first, without the inputs' own nodes
	Outputs []*Value
}

// Node is one use of an op.
type Node struct {
	Op      Op
	In, Out []*Value
	*Attrs           // never changed, since copies of a node share them
	Names   []string // the user's nodes that it comes from; may hold any text
	Origin  Op       // the outermost composite op that it is a part of, if any
	id
}

// id counts a builder's nodes, or its values, in the order of creation.
type id = serial.Number

// Value is one result of a node.
type Value struct {
	Type
	Node  *Node
	Index int // its place in Node.Out
	id
}

// Uniform returns the value of every element, if v is the result of a Fill.
func (v *Value) Uniform() (float64, bool) { return v.Node.Value, v.Node.Op == Fill }

// Compare orders the values of one graph by age. None depends on a younger one.
func (v *Value) Compare(w *Value) int { return int(v.id - w.id) }

func (v *Value) isZero() bool {
	x, ok := v.Uniform()
	return ok && x == 0
}

// Verify checks that values are defined before their use, and that every node obeys its op's shape rule.
func Verify(g *Graph) error {
	defined := map[*Value]bool{}
	for i, v := range g.Inputs {
		if v == nil || v.Node == nil || v.Node.Op != Input || defined[v] {
			return fmt.Errorf("input %d is not a distinct input node", i)
		}
		defined[v] = true
	}
	for i, n := range g.Nodes {
		if err := verifyNode(n, defined); err != nil {
			return fmt.Errorf("node %d %q: %w", i, n.Names, err)
		}
	}
	for i, v := range g.Outputs {
		if !defined[v] {
			return fmt.Errorf("output %d is not a value of the graph", i)
		}
	}
	return nil
}

func verifyNode(n *Node, defined map[*Value]bool) error {
	for i, v := range n.In {
		if !defined[v] {
			return fmt.Errorf("%s: operand %d is used before it is defined", n.Op, i)
		}
	}
	want, err := n.Op.infer(n.In, n.Attrs)
	if err != nil {
		return err
	}
	if got := typesOf(n.Out); !slices.EqualFunc(got, want, Type.Equal) {
		return fmt.Errorf("%s: want results %v, got %v", n.Op, want, got)
	}
	for i, v := range n.Out {
		if v.Node != n || v.Index != i || defined[v] || n.Op == Input {
			return fmt.Errorf("%s: result %d is defined elsewhere", n.Op, i)
		}
		defined[v] = true
	}
	return nil
}

// Trained reports, for each input, whether g asks for its gradient.
func (g *Graph) Trained() []bool {
	wanted := map[*Value]bool{}
	for _, n := range g.Nodes {
		if n.Op == Grad {
			for _, x := range n.In[2*n.Count:] {
				wanted[x] = true
			}
		}
	}
	return lists.Map(g.Inputs, func(x *Value) bool { return wanted[x] })
}

// Ancestors returns the nodes that roots depend on, operands first, without those of inputs.
func Ancestors(roots ...*Value) []*Node {
	return ancestorsUntil(roots, func(*Value) bool { return false })
}

// ancestorsUntil does not look behind a value for which stop is true.
func ancestorsUntil(roots []*Value, stop func(*Value) bool) []*Node {
	var nodes []*Node
	seen := map[*Node]bool{}
	for todo := slices.Clone(roots); len(todo) > 0; {
		v := todo[len(todo)-1]
		todo = todo[:len(todo)-1]
		if v.Node.Op != Input && !seen[v.Node] && !stop(v) {
			seen[v.Node] = true
			nodes = append(nodes, v.Node)
			todo = append(todo, v.Node.In...)
		}
	}
	slices.SortFunc(nodes, func(a, b *Node) int { return int(a.id - b.id) })
	return nodes
}
