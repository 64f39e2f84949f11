package frontend

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// hostOp runs a node through its op's own Do, on copies of its operands.
//
// A value that the IR cannot hold, such as a tuple or a tensor of uint8, stays
// in the op that made it, and other host ops take it from there. The IR then
// carries a placeholder, which keeps the ops in order.
type hostOp struct {
	src     *Source
	node    *G.Node
	results []graph.Type // the op's own, and then one for each of written
	written []int        // the operands that are placeholders
	origins []*hostOp    // for each operand, the host op that makes it, or nil
	opaque  G.Value
	exposed bool // a native op reads the result, so it must not be opaque
	// last has the results of the last run. An op with a twin takes that one's, since a Do may have effects or draw random numbers.
	last [][]byte
	twin *hostOp
}

func (im *importer) host(n *G.Node, in []*graph.Value) *graph.Value {
	h := &hostOp{src: im.src, node: n}
	result, ok := gvalue.NodeType(n)
	if !ok {
		result = graph.Type{DType: graph.F32}
	}
	h.results = []graph.Type{result}
	for i, v := range in {
		h.origins = append(h.origins, hostOf(v))
		if slices.Contains(im.placeholders[operands(n)[i]], n) {
			h.written, h.results = append(h.written, i), append(h.results, v.Type)
		}
	}
	if im.replayed != nil && im.replayed.hosts[n] != nil {
		h.twin = im.replayed.hosts[n].Host.(*hostOp)
	}
	h.last = make([][]byte, len(h.results))
	// An op's gradient may read what its Do left in the op, so it waits for that.
	if im.after != nil {
		in = append(slices.Clone(in), im.after)
	}
	im.hosts[n] = im.Node(graph.Host, graph.Attrs{Host: h}, in...)
	return im.hosts[n].Out[0]
}

// hostOf returns the host op whose own result v is, or nil.
func hostOf(v *graph.Value) *hostOp {
	if h, ok := v.Node.Host.(*hostOp); ok && v == v.Node.Out[0] {
		return h
	}
	return nil
}

func expose(v *graph.Value) {
	if h := hostOf(v); h != nil {
		h.exposed = true
	}
}

func (h *hostOp) Name() string          { return Name(h.node) }
func (h *hostOp) Results() []graph.Type { return h.results }

func (h *hostOp) Do(in, out []graph.Tensor) error {
	if t := h.twin; t != nil && (t.last[0] != nil || t.opaque != nil) {
		for i, data := range t.last {
			copy(out[i].Bytes, data)
		}
		h.opaque = t.opaque
		return nil
	}
	if err := h.do(in, out[0], out[1:]); err != nil {
		return fmt.Errorf("host op %q: %w", h.Name(), err)
	}
	return nil
}

func (h *hostOp) do(in []graph.Tensor, out graph.Tensor, written []graph.Tensor) (err error) {
	defer contain(&err, "running its Do")
	values := make([]G.Value, len(h.origins))
	for i, origin := range h.origins {
		switch dt, _ := gvalue.NodeDtype(operands(h.node)[i]); {
		case origin == nil || origin.opaque == nil:
			values[i] = gvalue.Wrap(dt, in[i].Shape, clone(in[i].Bytes))
		default:
			values[i] = origin.opaque
			if t, ok := origin.opaque.(*tensor.Dense); ok {
				values[i] = t.Clone().(*tensor.Dense)
			}
		}
	}
	v, err := h.call(values)
	if err != nil {
		return err
	}
	for i, operand := range h.written {
		data, err := gvalue.Bytes(values[operand])
		if err != nil {
			return err
		}
		copy(written[i].Bytes, data)
		h.last[1+i] = data
	}
	h.opaque = nil
	t, err := gvalue.Tensor(v)
	switch _, typed := gvalue.NodeType(h.node); {
	case v == nil:
		return errors.New("it has no value: an op must return one, and an input must be bound with gorgonia.Let")
	case (err != nil || !typed) && !h.exposed:
		h.opaque = v
		clear(out.Bytes)
	case err != nil:
		return fmt.Errorf("a built-in op cannot read its result: %w", err)
	case t.DType != out.DType || t.Len() != out.Len():
		return fmt.Errorf("its Type and InferShape promise %v, but Do returned %v", out.Type, t.Type)
	default:
		copy(out.Bytes, t.Bytes)
		h.last[0] = t.Bytes
	}
	return nil
}

// call runs the op as the TapeMachine would.
func (h *hostOp) call(values []G.Value) (G.Value, error) {
	op := h.node.Op()
	if isLeaf(h.node) {
		return h.node.Value(), nil
	}
	if err := h.setMode(); err != nil {
		return nil, err
	}
	if doer, ok := op.(G.UsePreallocDoer); ok && op.ReturnsPtr() && op.CallsExtern() {
		if _, typed := gvalue.NodeType(h.node); typed {
			return doer.UsePreallocDo(gvalue.New(graph.NewTensor(h.results[0], nil)), values...)
		}
	}
	return op.Do(values...)
}

// setMode puts the op in the machine's mode on the first run, and whenever
// another machine has changed it. There is no other way to tell an unknown op.
func (h *hostOp) setMode() error {
	op, ok := h.node.Op().(G.TrainModeOp)
	if !ok || !h.src.Has(h.node) { // a gradient op follows its forward op
		return nil
	}
	training := !h.src.eval
	if switched := h.src.shared.switchMode(h.node, training); !switched && h.src.started[h.node] {
		return nil
	}
	h.src.started[h.node] = true
	return op.SetTraining(training)
}

// Grad calls SymDiff on stand-ins for the node's surroundings, and imports what that builds.
func (h *hostOp) Grad(b *graph.Builder, n *graph.Node, dy []*graph.Value, need []bool) []*graph.Value {
	grads := make([]*graph.Value, len(n.In))
	if isLeaf(h.node) {
		return grads
	}
	if _, ok := h.node.Op().(G.ADOp); ok && h.src.implicit != nil && kindOf(h.node) == "" && typed(h.node) && dy[0] != nil {
		return doDiff(b, h.node, n, dy[0], need)
	}
	d, err := differentiateHost(h.node, need)
	if slices.ContainsFunc(dy[1:], func(v *graph.Value) bool { return v != nil }) {
		err = errors.New("what it writes into a placeholder has no gradient; give that result an op of its own")
	}
	if err != nil {
		b.Fail(fmt.Errorf("differentiating host op %q: %w", h.Name(), err))
	}
	names := b.Names
	defer func() { b.Names = names }()
	im := newImporter(b, h.src)
	im.after, im.placeholders, im.values[d.out], im.values[d.seed] = n.Out[0], d.placeholders, n.Out[0], dy[0]
	for i, x := range d.in {
		im.values[x] = n.In[i]
	}
	for i, g := range d.grads {
		if g != nil {
			grads[i] = im.fit(d.in[i], im.value(g))
		}
	}
	return grads
}

// hostGradient is what an op's SymDiff builds on stand-ins for its operands, its result and that result's gradient.
type hostGradient struct {
	in           G.Nodes
	out, seed    *G.Node
	grads        G.Nodes // of each needed operand that has one
	placeholders placeholders
}

func differentiateHost(n *G.Node, need []bool) (d hostGradient, err error) {
	defer contain(&err, "running its SymDiff")
	g := G.NewGraph()
	like := func(n *G.Node, name string) *G.Node {
		return G.NewUniqueNode(G.WithShape(n.Shape()...), G.WithType(n.Type()), G.In(g), G.WithName(name))
	}
	var wanted []int
	for i, x := range operands(n) {
		d.in = append(d.in, like(x, fmt.Sprintf("operand %d of %s", i, Name(n))))
		if need[i] && differentiable(n, i) {
			wanted = append(wanted, i)
		}
	}
	d.out, d.seed, d.grads = standIn(n, g, d.in), like(n, "gradient of "+Name(n)), make(G.Nodes, len(d.in))
	if len(wanted) == 0 {
		return d, nil
	}
	all, err := n.Op().(G.SDOp).SymDiff(slices.Clone(d.in), d.out, d.seed)
	if err != nil {
		return d, err
	}
	for _, i := range wanted {
		d.grads[i] = all[i]
	}
	d.placeholders = findPlaceholders(g.AllNodes(), func(x *G.Node) bool { return x.Op() == nil && x.ID() > d.seed.ID() })
	return d, readHistory(g, g.AllNodes(), &backward{}).checkMerges(func(*G.Node) bool { return true }, false)
}
