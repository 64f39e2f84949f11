package frontend

import (
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
	"github.com/fusegraph/fusegraph/internal/irop"
	"github.com/fusegraph/fusegraph/internal/mem"
)

// OutputKind says what an output is to its node.
type OutputKind uint8

const (
	ValueOutput    OutputKind = iota // the node's value
	GradientOutput                   // the gradient of an input
	StateOutput                      // an op's new state, or the value that a Set assigns; it has no Node
	UpdateOutput                     // the new contents of an input, such as a KV cache, that an op overwrites
)

// Output is a result of a program, and knows where in the user's graph it goes.
type Output struct {
	Kind        OutputKind
	Node        *G.Node
	Name        string
	Type        graph.Type
	Accumulates bool // Deliver adds it to the gradient so far
	Read        bool // a Read wants it

	dtype  tensor.Dtype
	holder *G.Node     // the node whose Value it becomes, if any
	shape  graph.Shape // as the holder and Reads see it
	reads  []*G.Value
	state  G.Value // is overwritten in place
	host   *hostOp // may hold a result that the IR cannot
	// private is set for a gradient that its Deriv node cannot stand for: a stock
	// solver would clear that node's value for everyone else who has it.
	private bool
	shared  *shared
}

// Replaces reports whether the next run reads the output as that input.
func (o *Output) Replaces(in *Input) bool {
	if in.Node == nil {
		return o.state == in.state
	}
	return o.Kind == StateOutput && o.holder == in.Node || o.Kind == UpdateOutput && o.Node == in.Node
}

// Alloc returns memory for one run's result.
func (o *Output) Alloc() []byte { return mem.Alloc(o.Type.Len() * o.Type.DType.Size()) }

// Deliver gives a successful run's result to the user's nodes, which keep data.
func (o *Output) Deliver(data []byte) error { return o.deliver(data, o.Accumulates) }

// Replace is Deliver for a gradient that already includes the earlier runs.
func (o *Output) Replace(data []byte) error { return o.deliver(data, false) }

func (o *Output) deliver(data []byte, add bool) (err error) {
	defer contain(&err, "delivering a result")
	if o.state != nil {
		return gvalue.Store(o.state, data)
	}
	if o.Kind == UpdateOutput {
		return gvalue.Store(o.Node.Value(), data)
	}
	var v G.Value
	if o.host != nil && o.host.opaque != nil {
		v = o.host.opaque
	} else {
		v = gvalue.Wrap(o.dtype, o.shape, data)
	}
	if o.holder != nil {
		bindValue(o.holder, v)
	}
	for _, into := range o.reads {
		if err := read(into, v); err != nil {
			return fmt.Errorf("reading node %q: %w", o.Name, err)
		}
	}
	if o.Kind == GradientOutput {
		if err := o.deliverGradient(data, add); err != nil {
			return fmt.Errorf("gradient of input %q: %w", o.Name, err)
		}
	}
	return nil
}

// read overwrites the clone that an earlier run left in a Read's variable, or makes one.
func read(into *G.Value, v G.Value) error {
	if old := *into; old != nil && old.Dtype() == v.Dtype() && old.Size() == v.Size() {
		if data, err := gvalue.Bytes(v); err == nil && gvalue.Store(old, data) == nil {
			return nil
		}
	}
	fresh, err := G.CloneValue(v)
	if err == nil {
		*into = fresh
	}
	return err
}

// deliverGradient makes Grad return data. Without a buffer of the input's own,
// Grad returns the value of the Deriv node, which is already in place.
func (o *Output) deliverGradient(data []byte, add bool) error {
	d := dualOf(o.Node)
	_, dense := o.Node.Value().(*tensor.Dense)
	switch {
	case d != nil && d.grad != nil && add && !isWithheld(d.grad):
		return gvalue.Add(d.grad, data)
	case d != nil && !o.Accumulates && o.shared.accumulated(o.Node): // the buffer is another machine's
	case d != nil || o.Accumulates || o.private || dense && len(o.shape) == 0:
		if o.Accumulates && o.holder != nil {
			data = clone(data)
		}
		if dense { // solvers want a gradient of the same kind as the value
			bindGradient(o.Node, gvalue.Dense(o.dtype, o.Node.Value().Shape(), data))
		} else {
			bindGradient(o.Node, gvalue.Wrap(o.dtype, o.Type.Shape, data))
		}
	}
	return nil
}

func (im *importer) output(o *Output, v *graph.Value) *Output {
	o.Type, o.shape = v.Type, v.Shape
	o.host = hostOf(v)
	if o.dtype.Type == nil {
		o.dtype = gvalue.Dtype(v.DType)
	}
	im.program.Outputs, im.outputs = append(im.program.Outputs, o), append(im.outputs, v)
	return o
}

func (im *importer) addOutputs() {
	holders := map[*G.Node]*Output{}
	for _, n := range im.src.learned {
		im.gradientOutput(n, holders)
	}
	valueOf := func(n *G.Node) *Output {
		if holders[n] == nil {
			o := &Output{Kind: ValueOutput, Node: n, Name: Name(n)}
			o.dtype, _ = gvalue.NodeDtype(n)
			if !isLeaf(n) {
				o.holder = n
			}
			holders[n] = im.output(o, im.value(n))
		}
		return holders[n]
	}
	for _, n := range im.src.wanted {
		valueOf(n)
	}
	for _, n := range im.src.nodes {
		switch kindOf(n) {
		case "readOp":
			into := attrsOf(n.Op()).readTarget()
			if into == nil {
				im.fail(operands(n)[0], "it is read into a nil pointer; give Read the address of a gorgonia.Value")
			}
			var o *Output
			if x := operands(n)[0]; im.src.repairs[use{n, 0}] != "" {
				o = im.output(&Output{Kind: ValueOutput, Node: n, Name: Name(x)}, im.operand(use{n, 0}))
			} else {
				o = valueOf(x)
			}
			o.Read, o.reads = true, append(o.reads, into)
		case "letOp":
			im.assignment(operands(n)[0], im.operand(use{n, 1}))
		}
	}
}

func (im *importer) gradientOutput(n *G.Node, holders map[*G.Node]*Output) {
	d := n.Deriv()
	o := &Output{Kind: GradientOutput, Node: n, Name: Name(n), Accumulates: im.src.accumulates(n), shared: im.src.shared}
	o.dtype, _ = gvalue.NodeDtype(n)
	im.output(o, im.gradient(im.back.own(n)))
	another := func(x *G.Node) bool { return x != n && isVariable(x) }
	holds := !isLeaf(d) && sameSize(d, n) && holders[d] == nil && im.back.clashes[d] == nil
	o.private = !holds || slices.ContainsFunc(d.DerivOf(), another)
	if holds {
		o.holder, o.shape, holders[d] = d, graph.Shape(d.Shape()), o
	}
}

// assignment makes Set(to, from) bind a fresh tensor to an input after each run.
func (im *importer) assignment(to *G.Node, v *graph.Value) {
	t, _ := gvalue.NodeType(to)
	if to.Op() != nil || t.DType != v.DType || t.Len() != v.Len() {
		im.fail(to, "Set assigns it a value of type %v; the target must be an input of that type", v.Type)
	}
	o := &Output{Kind: StateOutput, Name: Name(to), holder: to}
	o.dtype, _ = gvalue.NodeDtype(to)
	im.output(o, v).shape = t.Shape
}

// updateOperands adds an output for each input that n's op overwrites.
func (im *importer) updateOperands(n *G.Node, op *irop.Op, in []*graph.Value) {
	for i, v := range op.Update(im.Builder, in) {
		x := operands(n)[op.Updates[i]]
		if slices.ContainsFunc(im.program.Outputs, func(o *Output) bool { return o.Kind == UpdateOutput && o.Node == x }) {
			im.fail(x, "two nodes overwrite it; each needs an input of its own")
		}
		im.output(&Output{Kind: UpdateOutput, Node: x, Name: Name(x)}, v)
	}
}

// updater returns n's op if that overwrites some of its operands, else nil.
func updater(n *G.Node) *irop.Op {
	if op, ok := n.Op().(*irop.Op); ok && op.Updates != nil {
		return op
	}
	return nil
}
