package main

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// expr is straight-line vector code in single-assignment form.
type expr struct {
	floatType
	nodes []node
	draws bool // the first input holds 16-bit numbers, not floats
}

// value is the index of a node.
type value int

type node struct {
	op   opcode
	args []value
	bits uint64
}

// newExpr returns an expression whose first nodes are its inputs.
func newExpr(t floatType, inputs int) *expr {
	return &expr{floatType: t, nodes: slices.Repeat([]node{{op: opInput}}, inputs)}
}

func (e *expr) do(op opcode, args ...value) value {
	e.nodes = append(e.nodes, node{op: op, args: args})
	return value(len(e.nodes) - 1)
}

func (e *expr) pattern(bits uint64) value {
	e.nodes = append(e.nodes, node{op: opConstant, bits: bits})
	return value(len(e.nodes) - 1)
}

func (e *expr) number(x float64) value { return e.pattern(e.bits(x)) }

// with applies a binary op to x and a constant.
func (e *expr) with(op opcode, x value, y float64) value { return e.do(op, x, e.number(y)) }

// fma is x·y + z.
func (e *expr) fma(x, y, z value) value { return e.do(opFMA, x, y, z) }

// allocator hands out vector registers.
type allocator struct{ free []vec }

func (a *allocator) take() vec {
	r := a.free[len(a.free)-1]
	a.free = a.free[:len(a.free)-1]
	return r
}

// evaluate writes code for e once for each list of input registers, with the
// copies interleaved so that they hide each other's latency, and returns the
// registers of the results. It uses only the inputs and the registers from first on.
func (g *generator) evaluate(e *expr, result value, first vec, inputs ...[]vec) []vec {
	var pool allocator
	for r := vec(g.registers - 2); r >= first; r-- {
		pool.free = append(pool.free, r)
	}
	lastUse := make([]int, len(e.nodes))
	for i, n := range e.nodes {
		for _, a := range n.args {
			lastUse[a] = i
		}
	}
	lastUse[result] = len(e.nodes)
	assigned := lists.Map(inputs, slices.Clone)
	for i := len(inputs[0]); i < len(e.nodes); i++ {
		for c := range assigned {
			var args, dying []vec
			for _, a := range e.nodes[i].args {
				if args = append(args, assigned[c][a]); lastUse[a] == i && !slices.Contains(dying, assigned[c][a]) {
					dying = append(dying, assigned[c][a])
				}
			}
			assigned[c] = append(assigned[c], g.instruction(e.nodes[i], args, dying, &pool))
		}
	}
	return lists.Map(assigned, func(registers []vec) vec { return registers[result] })
}

// instruction writes one node, frees the registers that die in it, and returns its own.
func (g *generator) instruction(n node, args, dying []vec, pool *allocator) vec {
	if n.op == opFMA {
		sum := args[2]
		if i := slices.Index(dying, sum); i >= 0 {
			dying = slices.Delete(dying, i, i+1)
		} else {
			sum = pool.take()
			g.copy(sum, args[2])
		}
		g.fma(sum, args[0], args[1])
		pool.free = append(pool.free, dying...)
		return sum
	}
	pool.free = append(pool.free, dying...)
	dst := pool.take()
	switch len(args) {
	case 0:
		g.constant(dst, n.bits)
	case 1:
		g.unary(n.op, dst, args[0])
	case 2:
		g.binary(n.op, dst, args[0], args[1])
	default:
		g.choose(n.op, dst, args[0], args[1], args[2], args[3])
	}
	return dst
}
