package frontend

import (
	"fmt"
	"hash"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/chewxy/hm"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// run is connected ops that we support, which a rebuilt graph has as one node.
//
// A node of Gorgonia's has one value, so the run's is a token, and a pick gives each result that the graph needs.
type run struct {
	*tupleOp
	steps []*step
	// first and draws span the ordinals of its random ops.
	first, draws int
	compile      Compiler
	everyStep    []int // see smallInside
	eval         atomic.Bool

	mu       sync.Mutex // also guards the ops of its gradients
	random   philox.State
	backward *tupleOp // the gradient that Backpropagate has made, if any
	moving   bool     // some slice's bounds have been set
	closed   bool
	family   []*tupleOp // itself, and its gradients
	forecast
	latest
}

// step is one region of a run.
type step struct {
	irop.Func
	in    []int // slots: the run's operands, and then its steps
	node  *G.Node
	name  string // the user's, if any
	inner bool   // a later step reads it

	asked bool     // the user has its node
	slice *slicing // nil unless it is a Slice
	total *G.Node  // the Deriv of an inner step that was asked for
}

// tupleOp is a function with several results: a run, or the gradient of another tupleOp.
type tupleOp struct {
	plainOp
	run     *run
	node    *G.Node
	in, out []graph.Type
	names   []string // of the operands, for the IR
	frozen  []bool   // by operand
	// body returns a function that builds a result when it is first asked for.
	body func(b *graph.Builder, in []*graph.Value, how building) func(result int) *graph.Value

	// For a gradient: what it is of, and the results of that which have seeds.
	of     *tupleOp
	seeded []int
	wanted func() []int

	picked  []int     // the results that the graph has a node for, in ascending order
	values  []G.Value // by result, as of the last Do
	pending []seed    // of the call of Backpropagate that is under way
	plans   []*runPlan
}

// building is what a body depends on, besides its operands.
type building struct {
	irop.Env
	// indices has those of each slice whose bounds are not fixed, by result.
	indices map[int]*graph.Value
	// watches gets a Watch on what later steps read of each result that is a key.
	watches map[int]*graph.Value
}

// plainOp has the methods of gorgonia.Op that are the same for all of a run's nodes.
type plainOp struct {
	name     string
	id       uint64
	operands []hm.Type
	result   graph.Type
}

var (
	token  = graph.Type{DType: graph.F64}
	lastOp atomic.Uint64
)

func newToken() G.Value { return G.NewF64(0) }

// addNode adds the one node of op, of which p is a part.
func (p *plainOp) addNode(g *G.ExprGraph, op G.Op, in G.Nodes) *G.Node {
	p.id, p.operands = lastOp.Add(1), lists.Map(in, (*G.Node).Type)
	opts := []G.NodeConsOpt{G.WithType(irop.TypeOf(p.result)), G.WithOp(op)}
	if len(in) > 0 {
		opts = append(opts, G.WithChildren(slices.Clone(in)))
	}
	return G.NewUniqueNode(append(opts, G.In(g), G.WithShape(p.result.Shape...))...)
}

func (p *plainOp) Type() hm.Type {
	if len(p.operands) == 0 {
		return irop.TypeOf(p.result)
	}
	return hm.NewFnType(append(slices.Clone(p.operands), irop.TypeOf(p.result))...)
}

func (p *plainOp) InferShape(...G.DimSizer) (tensor.Shape, error) {
	return tensor.Shape(slices.Clone(p.result.Shape)), nil
}

func (p *plainOp) WriteHash(h hash.Hash) { _, _ = fmt.Fprint(h, "fusegraph run ", p.id) }
func (p *plainOp) Hashcode() uint32      { return irop.Hash(p) }
func (p *plainOp) Arity() int            { return len(p.operands) }
func (p *plainOp) String() string        { return p.name }
func (*plainOp) ReturnsPtr() bool        { return false }
func (*plainOp) CallsExtern() bool       { return false }
func (*plainOp) OverwritesInput() int    { return -1 }

// newRun adds a run's node. Its first execution gets the random numbers of start.
func newRun(g *G.ExprGraph, steps []*step, out []graph.Type, in G.Nodes, start philox.State) *run {
	r := &run{steps: steps, random: philox.State{Seed: start.Seed, Run: start.Run - 1}}
	r.tupleOp = &tupleOp{plainOp: plainOp{name: fmt.Sprintf("run of %d", len(steps)), result: token}, run: r, out: out, body: r.results}
	r.frozen = slices.Repeat([]bool{true}, len(in))
	for _, s := range steps {
		for i, slot := range s.in {
			if slot >= len(in) {
				steps[slot-len(in)].inner = true
			} else if !slices.Contains(s.Frozen, i) {
				r.frozen[slot] = false
			}
		}
	}
	if drawing := slices.DeleteFunc(slices.Clone(steps), func(s *step) bool { return s.Random == 0 }); len(drawing) > 0 {
		r.first = slices.Min(lists.Map(drawing, func(s *step) int { return s.Ordinal }))
		r.draws = slices.Max(lists.Map(drawing, func(s *step) int { return s.Ordinal + s.Random })) - r.first
	}
	r.join(g, in)
	r.everyStep = r.smallInside()
	return r
}

// join adds op's node.
func (op *tupleOp) join(g *G.ExprGraph, in G.Nodes) {
	op.node, op.values = op.addNode(g, op, in), make([]G.Value, len(op.out))
	op.run.family = append(op.run.family, op)
	for i, x := range in {
		t, _ := gvalue.NodeType(x)
		op.in, op.names = append(op.in, t), append(op.names, Name(x))
		op.frozen[i] = op.frozen[i] || !t.DType.IsFloat()
	}
}

func lacksSymDiff(n *G.Node) bool {
	_, ok := n.Op().(G.SDOp)
	return !ok && !isVariable(n)
}

// results is the body of a run.
func (r *run) results(b *graph.Builder, in []*graph.Value, how building) func(int) *graph.Value {
	values := make([]*graph.Value, len(r.steps))
	var result func(int) *graph.Value
	operand := func(slot int) *graph.Value {
		i := slot - len(in)
		if i < 0 {
			return in[slot]
		}
		watch, watched := how.watches[i]
		if !watched {
			return result(i)
		}
		if watch == nil {
			how.watches[i] = b.Op(graph.Watch, result(i))
		}
		return how.watches[i]
	}
	result = func(i int) *graph.Value {
		if s := r.steps[i]; values[i] == nil && s.slice != nil && s.asked {
			values[i] = s.slice.build(b, operand(s.in[0]), how.indices[i], r.out[i])
		} else if values[i] == nil {
			values[i] = s.Body(b, lists.Map(s.in, operand), irop.Env{Training: how.Training, Ordinal: how.Ordinal + s.Ordinal - r.first})
		}
		return values[i]
	}
	return result
}

// SetTraining implements gorgonia.TrainModeOp.
func (op *tupleOp) SetTraining(training bool) error {
	op.run.eval.Store(!training)
	return nil
}

func (r *run) training() bool { return !r.eval.Load() }

// Do implements gorgonia.Op. The picks take the results from op.
func (op *tupleOp) Do(values ...G.Value) (G.Value, error) {
	op.run.mu.Lock()
	defer op.run.mu.Unlock()
	in, err := irop.Tensors(values, op.in)
	switch {
	case err != nil:
	case op.of == nil:
		err = op.run.forward(in)
	default:
		err = op.backward(in)
	}
	if err != nil {
		return nil, fmt.Errorf("fusegraph: %s: %w", op, err)
	}
	return newToken(), nil
}

// pickOp gives one result of a tupleOp. It adds a second operand, if it has one.
type pickOp struct {
	plainOp
	of    *tupleOp
	index int
}

// pick adds a node for a result.
func (op *tupleOp) pick(result int, name string, addend ...*G.Node) *G.Node {
	op.need(result)
	p := &pickOp{plainOp{name: name, result: op.out[result]}, op, result}
	return p.addNode(op.node.Graph(), p, append(G.Nodes{op.node}, addend...))
}

func (op *tupleOp) need(result int) {
	if i, found := slices.BinarySearch(op.picked, result); !found {
		op.picked = slices.Insert(slices.Clone(op.picked), i, result)
	}
}

func (p *pickOp) Do(in ...G.Value) (G.Value, error) {
	p.of.run.mu.Lock()
	defer p.of.run.mu.Unlock()
	v := p.of.values[p.index]
	if v == nil { // a gradient that Backpropagate has asked for, and dropped
		v = gvalue.New(graph.NewTensor(p.result, nil))
		p.of.values[p.index] = v
	}
	if len(in) == 1 {
		return v, nil
	}
	addend, err := gvalue.Bytes(in[1])
	if err != nil {
		return nil, err
	}
	return plus(v, addend)
}

// plus returns a new value.
func plus(v G.Value, addend []byte) (G.Value, error) {
	sum, err := G.CloneValue(v)
	if err != nil {
		return nil, err
	}
	return sum, gvalue.Add(sum, addend)
}

// picked translates a pick, for a graph that was rebuilt before. It returns nil for any other node.
func (im *importer) picked(n *G.Node) *graph.Value {
	p, ok := n.Op().(*pickOp)
	if !ok {
		return nil
	}
	tuple := operands(n)[0]
	if im.tuples[tuple] == nil {
		in := im.operandsOf(tuple)
		for _, v := range in {
			expose(v)
		}
		if im.tuples == nil {
			im.tuples = map[*G.Node]func(int) *graph.Value{}
		}
		im.tuples[tuple] = p.of.body(im.Builder, in, building{Env: im.env(tuple)})
	}
	im.at(n)
	v := im.tuples[tuple](p.index)
	if len(operands(n)) > 1 {
		v = im.Op(graph.Add, v, im.Reshape(im.operand(use{n, 1}), v.Shape...))
	}
	return im.conform(n, v)
}

// isToken reports whether n's value only orders other nodes.
func isToken(n *G.Node) bool {
	switch n.Op().(type) {
	case *tupleOp, *seedOp:
		return true
	}
	return false
}

// runRule is the rule for the nodes of a run, or nil. importer.picked gives a pick its value first.
func runRule(n *G.Node) rule {
	if _, isPick := n.Op().(*pickOp); !isPick && !isToken(n) {
		return nil
	}
	return func(c call) *graph.Value { return c.Fill(token, 0) }
}

// runOf returns the run that n is a node of, or of whose gradient, or nil.
func runOf(n *G.Node) *run {
	if op, ok := n.Op().(*tupleOp); ok {
		return op.run
	}
	return nil
}
