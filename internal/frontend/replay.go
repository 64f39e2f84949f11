package frontend

import (
	"reflect"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// replayer finds the nodes that Backpropagate made for a node, by asking the
// node's op for its gradient again and looking the answer up in the user's
// graph. Each op gets a scratch graph of its own, because adding a node to a
// graph takes time linear in its size.
type replayer struct {
	byOperands map[operandKey]G.Nodes
	constants  map[string]*G.Node // Gorgonia tells constants apart by name
}

// operandKey is a node's first operands.
type operandKey [3]*G.Node

func keyOf(in G.Nodes) (key operandKey) {
	copy(key[:], in)
	return key
}

func newReplayer(all G.Nodes) *replayer {
	r := &replayer{make(map[operandKey]G.Nodes, len(all)), map[string]*G.Node{}}
	for _, n := range all {
		if isConstant(n) {
			r.constants[n.Name()] = n
		} else if in := operands(n); len(in) > 0 {
			r.byOperands[keyOf(in)] = append(r.byOperands[keyOf(in)], n)
		}
	}
	return r
}

// replay returns the user's node for each operand's share of n's gradient, or
// nil where there is none, and all the nodes that lead to those.
func (r *replayer) replay(n *G.Node) (shares, made G.Nodes) {
	shares = make(G.Nodes, len(operands(n)))
	defer func() { _ = recover() }() // an op that cannot be replayed has no known shares
	op, ok := n.Op().(G.SDOp)
	if !ok {
		return shares, nil
	}
	s := scratch{r, G.NewGraph(), map[*G.Node]*G.Node{}, map[*G.Node]*G.Node{}, nil}
	in := lists.Map(operands(n), s.copy)
	out, grad := s.copy(n), s.copy(deriv(n))
	for _, x := range append(G.Nodes{n, deriv(n)}, operands(n)...) {
		s.expand(x, rewriteDepth)
	}
	grads, err := op.SymDiff(in, out, grad)
	if err != nil {
		return shares, nil
	}
	for i := range in {
		if differentiable(n, i) {
			shares[i] = s.find(grads[i])
		}
	}
	for _, x := range s.g.AllNodes() {
		s.find(x)
	}
	return shares, s.made
}

// rewriteDepth is how far Gorgonia's rewrites at build time look below an operand.
const rewriteDepth = 2

// scratch is a value-free copy of one node's surroundings.
type scratch struct {
	*replayer
	g      *G.ExprGraph
	copies map[*G.Node]*G.Node // from the user's node to ours
	found  map[*G.Node]*G.Node // from our node to the user's, or to nil
	made   G.Nodes
}

func (s *scratch) copy(n *G.Node) *G.Node {
	c, ok := s.copies[n]
	if !ok {
		c = standIn(n, s.g, nil)
		s.copies[n], s.found[c] = c, n
	}
	return c
}

// expand gives n's copy its operands, where a rewrite may look for them.
func (s *scratch) expand(n *G.Node, depth int) {
	if kind := kindOf(n); depth == 0 || kind != "elemBinOp" && kind != "elemUnaryOp" {
		return
	}
	var in G.Nodes
	for _, x := range operands(n) {
		in = append(in, s.copy(x))
		s.expand(x, depth-1)
	}
	*nodeChildren.of(s.copy(n)) = in
}

// find returns the user's node that Gorgonia would merge n with, or nil.
func (s *scratch) find(n *G.Node) *G.Node {
	if user, ok := s.found[n]; ok || n == nil {
		return user
	}
	if isConstant(n) {
		return s.constants[n.Name()]
	}
	in := G.Nodes(lists.Map(operands(n), s.find))
	s.found[n] = nil
	for _, user := range s.byOperands[keyOf(in)] {
		if slices.Equal(operands(user), in) && reflect.TypeOf(user.Op()) == reflect.TypeOf(n.Op()) &&
			user.Op().Hashcode() == n.Op().Hashcode() {
			s.found[n] = user
			s.made = append(s.made, user)
			break
		}
	}
	return s.found[n]
}

// differentiable reports whether Gorgonia passes a gradient from n to an operand.
func differentiable(n *G.Node, operand int) bool {
	op, ok := n.Op().(G.SDOp)
	if !ok || isGradientOp(n) {
		return false
	}
	flags := op.DiffWRT(len(operands(n)))
	return operand < len(flags) && flags[operand]
}
