package frontend

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"unsafe"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// This file holds all access to Gorgonia's private fields. The public ways to
// a node's operands take time linear in the graph and write to a cache in it,
// and there is no public way to most ops' attributes.

const gorgoniaPath = "gorgonia.org/gorgonia"

// errLayout is set if Gorgonia's structs are not those that this package knows.
var errLayout error

// field is the offset of a field of type T in the struct S.
type field[S, T any] uintptr

func fieldNamed[S, T any](name string) field[S, T] {
	f, ok := reflect.TypeFor[S]().FieldByName(name)
	if !ok || f.Type != reflect.TypeFor[T]() {
		errLayout = fmt.Errorf("this version of Gorgonia has no field %v.%s: require gorgonia.org/gorgonia v0.9.18",
			reflect.TypeFor[S](), name)
	}
	return field[S, T](f.Offset)
}

func (f field[S, T]) of(s *S) *T { return (*T)(unsafe.Add(unsafe.Pointer(s), uintptr(f))) }

var (
	nodeChildren = fieldNamed[G.Node, G.Nodes]("children")
	nodeShape    = fieldNamed[G.Node, tensor.Shape]("shape")
	nodeOp       = fieldNamed[G.Node, G.Op]("op")
	nodeName     = fieldNamed[G.Node, string]("name")
	nodeGroup    = fieldNamed[G.Node, string]("group")
	nodeGraph    = fieldNamed[G.Node, *G.ExprGraph]("g")
	nodeBound    = fieldNamed[G.Node, G.Value]("boundTo")
	nodeDerivOf  = fieldNamed[G.Node, G.Nodes]("derivOf")
	nodeHash     = fieldNamed[G.Node, uint32]("hash")
	nodeDeriv    = fieldNamed[G.Node, *G.Node]("deriv")

	graphRoots      = fieldNamed[G.ExprGraph, G.Nodes]("roots")
	graphLeaves     = fieldNamed[G.ExprGraph, G.Nodes]("leaves")
	graphUsers      = fieldNamed[G.ExprGraph, map[*G.Node]G.Nodes]("to")
	graphByHash     = fieldNamed[G.ExprGraph, map[uint32]*G.Node]("byHash")
	graphCollisions = fieldNamed[G.ExprGraph, map[uint32]G.Nodes]("evac")
)

// usersEver returns n's list of users up to its capacity, so with nils, and with the repeats that the graph's To has moved past the end.
func usersEver(g *G.ExprGraph, n *G.Node) G.Nodes {
	users := (*graphUsers.of(g))[n]
	return users[:cap(users)]
}

// operands returns the node's own slice, in order and with repeats.
func operands(n *G.Node) G.Nodes { return *nodeChildren.of(n) }

// inBackwardGroup reports whether Backpropagate has labelled n as its own.
func inBackwardGroup(n *G.Node) bool {
	group := *nodeGroup.of(n)
	return group == "gradients" || group == "undifferentiated nodes"
}

// standIn returns a copy of n for another graph, with no value and no gradient
// links. It shares nothing that Gorgonia changes or recycles while building.
func standIn(n *G.Node, g *G.ExprGraph, children G.Nodes) *G.Node {
	c := *n
	*nodeGraph.of(&c), *nodeChildren.of(&c) = g, children
	*nodeShape.of(&c) = slices.Clone(*nodeShape.of(n))
	*nodeBound.of(&c), *nodeDerivOf.of(&c), *nodeDeriv.of(&c) = nil, nil, nil
	if kindOf(n) == "softmaxOp" { // Log changes a softmax in place
		*nodeOp.of(&c) = copyOp(n.Op())
	}
	return &c
}

// separateHashes gives each node of a graph of ours a hash of its own. The TapeMachine computes only one of the nodes that share one.
func separateHashes(g *G.ExprGraph) {
	byHash, collisions := *graphByHash.of(g), *graphCollisions.of(g)
	for _, nodes := range collisions {
		for _, n := range nodes {
			for taken := true; taken; _, taken = byHash[n.Hashcode()] {
				*nodeHash.of(n)++
			}
			byHash[n.Hashcode()] = n
		}
	}
	clear(collisions)
}

// dual has the layout of Gorgonia's dualValue, a value with its gradient.
type dual struct{ value, grad G.Value }

var dualType = func() reflect.Type {
	n := G.NewScalar(G.NewGraph(), G.Float64, G.WithValue(0.0), G.WithGrad(0.0))
	if errLayout != nil {
		return nil
	}
	t := reflect.TypeOf(*nodeBound.of(n))
	if t.Kind() != reflect.Pointer || t.Elem().Size() != unsafe.Sizeof(dual{}) {
		errLayout = fmt.Errorf("this version of Gorgonia keeps gradients in a %v: require gorgonia.org/gorgonia v0.9.18", t)
	}
	return t
}()

// dualOf returns nil if n has no gradient buffer of its own.
func dualOf(n *G.Node) *dual {
	bound := *nodeBound.of(n)
	if reflect.TypeOf(bound) != dualType {
		return nil
	}
	return (*dual)(reflect.ValueOf(bound).UnsafePointer())
}

// Bind gives a node a value, and keeps its gradient. It is UnsafeLet without its checks, which allocate.
func Bind(n *G.Node, v G.Value) {
	if d := dualOf(n); d != nil {
		d.value = v
		return
	}
	*nodeBound.of(n) = v
}

// bindGradient is WithGrad, which refuses a vector's gradient if the bound tensor is a row or column.
func bindGradient(n *G.Node, grad G.Value) {
	if d := dualOf(n); d != nil {
		d.grad = grad
		return
	}
	p := reflect.New(dualType.Elem())
	*(*dual)(p.UnsafePointer()) = dual{n.Value(), grad}
	*nodeBound.of(n) = p.Interface().(G.Value)
}

// kindOf is the name of the type of n's op if that is one of Gorgonia's, else "".
func kindOf(n *G.Node) string {
	t := reflect.TypeOf(n.Op())
	if t == nil {
		return ""
	}
	slot := &kinds[uintptr((*[2]unsafe.Pointer)(unsafe.Pointer(&t))[1])/32%uintptr(len(kinds))]
	if k := slot.Load(); k != nil && k.of == t {
		return k.name
	}
	k := &knownKind{of: t}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.PkgPath() == gorgoniaPath {
		k.name = t.Name()
	}
	slot.Store(k)
	return k.name
}

type knownKind struct {
	of   reflect.Type
	name string
}

var (
	// kinds is a cache by the address of a type. Each new machine asks for a node's kind some thirty times.
	kinds         [1021]atomic.Pointer[knownKind]
	binarySymbols memo[int]
	linAlgNames   memo[G.Op]
)

// memo keeps strings for the few keys that a process meets.
type memo[K comparable] struct{ known atomic.Pointer[map[K]string] }

func (m *memo[K]) get(key K, find func() string) string {
	old := m.known.Load()
	if old != nil {
		if s, ok := (*old)[key]; ok {
			return s
		}
	}
	grown := map[K]string{key: find()}
	if old != nil {
		maps.Copy(grown, *old)
	}
	m.known.CompareAndSwap(old, &grown) // a loser finds its string again
	return grown[key]
}

// binarySymbol is the operator of an elemBinOp. Both of its kinds of operator begin with a number for that.
func binarySymbol(op G.Op) string {
	return binarySymbols.get(asInt(reflect.ValueOf(op).Field(0).Elem().Field(0)), func() string {
		symbol, _, _ := strings.Cut(op.String(), " ")
		return symbol
	})
}

// peekType is gvalue.NodeType without its copy of the shape, which the caller must not keep.
func peekType(n *G.Node) (graph.Type, bool) {
	dt, ok := gvalue.NodeDtype(n)
	if !ok {
		return graph.Type{}, false
	}
	d, ok := gvalue.DType(dt)
	return graph.Type{DType: d, Shape: graph.Shape(*nodeShape.of(n))}, ok
}

// attrs reads the fields of one of Gorgonia's ops.
type attrs struct{ op reflect.Value }

func attrsOf(op G.Op) attrs { return attrs{reflect.Indirect(reflect.ValueOf(op))} }

func (a attrs) bool(name string) bool     { return a.op.FieldByName(name).Bool() }
func (a attrs) float(name string) float64 { return a.op.FieldByName(name).Float() }
func (a attrs) int(name string) int       { return asInt(a.op.FieldByName(name)) }

func (a attrs) ints(name string) []int { return listOf(a.op.FieldByName(name), asInt) }

func (a attrs) floats(name string) []float64 {
	return listOf(a.op.FieldByName(name), reflect.Value.Float)
}

// flag returns the address of a bool field. The op must be held by pointer.
func (a attrs) flag(name string) *bool {
	return (*bool)(a.op.FieldByName(name).Addr().UnsafePointer())
}

func (a attrs) dense(name string) *tensor.Dense {
	return (*tensor.Dense)(a.op.FieldByName(name).UnsafePointer())
}

// readTarget returns the variable that a Read fills.
func (a attrs) readTarget() *G.Value { return (*G.Value)(a.op.FieldByName("into").UnsafePointer()) }

func asInt(v reflect.Value) int {
	if v.CanUint() {
		return int(v.Uint())
	}
	return int(v.Int())
}

func listOf[T any](v reflect.Value, read func(reflect.Value) T) []T {
	return lists.Tabulate(v.Len(), func(i int) T { return read(v.Index(i)) })
}

// copyOp returns an op whose fields, and the tensors in them, are copies of op's.
func copyOp(op G.Op) G.Op {
	old := reflect.ValueOf(op)
	if old.Kind() != reflect.Pointer || old.Elem().Kind() != reflect.Struct {
		return op
	}
	fresh := reflect.New(old.Type().Elem())
	fresh.Elem().Set(old.Elem())
	for i := range fresh.Elem().NumField() {
		f := fresh.Elem().Field(i)
		f = reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Elem()
		if t, ok := f.Interface().(*tensor.Dense); ok && t != nil {
			f.Set(reflect.ValueOf(t.Clone()))
		}
	}
	return fresh.Interface().(G.Op)
}
