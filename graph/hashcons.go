package graph

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/fusegraph/fusegraph/internal/base/serial"
)

// consTable is for hash-consing: it finds the node that computes the same thing as a new one.
// Most nodes are filed under their newest operand, which was touched a moment ago. The
// rest, which have no operand or one with many users, are hashed.
type consTable struct {
	byOperand  serial.Map[*Node, [3]*Node]
	byIdentity map[string]*Node
}

// find returns the node with this op, attributes and operands. If there is none it files the one that create returns.
func (t *consTable) find(op Op, a *Attrs, in []*Value, create func() *Node) *Node {
	if op == Input || op == Host || op == Watch { // a host op may have effects, and each watch has a gradient of its own
		return create()
	}
	if len(in) > 0 {
		newest := slices.MaxFunc(in, (*Value).Compare)
		users := t.byOperand.At(newest.Node)
		for i, n := range users {
			if n == nil {
				users[i] = create()
				return users[i]
			}
			if n.Op == op && slices.Equal(n.In, in) && n.Attrs.Equal(a) {
				return n
			}
		}
	}
	key := identity(op, a, in)
	n := t.byIdentity[key]
	if n == nil {
		n = create()
		t.byIdentity[key] = n
	}
	return n
}

// Equal reports whether two nodes have the same attributes. It first compares what tells the slices of one tensor apart, which is much cheaper than their text.
func (a *Attrs) Equal(b *Attrs) bool {
	return a.same(b) || slices.Equal(a.Start, b.Start) && identity("", a, nil) == identity("", b, nil)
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
