// Package probe answers the rules' questions about the values of constants and
// inputs. Inputs change between runs, so each answer about one leaves a Guard
// that says whether the same question would still get the same answer.
package probe

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// Guard is an assumption about an input.
type Guard struct {
	Input int
	Holds func(graph.Tensor) bool
}

// Oracle answers questions, each once, and collects the guards.
type Oracle struct {
	value   func(input int) (graph.Tensor, bool)
	trained []bool
	index   map[*graph.Value]int
	guards  []Guard
	unbound map[int]bool
	missing []*graph.Value

	numbers answers[number]
	flags   answers[bool]
	bands   answers[banded]
}

// New returns an oracle for g and its rewritten forms. value, which may be nil,
// gives the inputs that are bound. Those whose gradient g asks for are never read.
func New(g *graph.Graph, value func(input int) (graph.Tensor, bool)) *Oracle {
	o := &Oracle{
		value: value, trained: g.Trained(), unbound: map[int]bool{},
		numbers: answers[number]{}, flags: answers[bool]{}, bands: answers[banded]{},
	}
	o.Track(g.Inputs)
	return o
}

// Track names the inputs of the graph that the next questions are about.
func (o *Oracle) Track(inputs []*graph.Value) {
	o.index = make(map[*graph.Value]int, len(inputs))
	for i, v := range inputs {
		o.index[v] = i
	}
}

// Guards returns the assumptions behind all answers so far.
func (o *Oracle) Guards() []Guard { return o.guards }

// Missing returns the unbound inputs that were asked about since the last call.
func (o *Oracle) Missing() []*graph.Value {
	missing := o.missing
	o.missing = nil
	return missing
}

// read returns the value of a constant, or of an input that may be specialized on.
func (o *Oracle) read(leaf *graph.Value) (graph.Tensor, bool) {
	if leaf.Node.Op == graph.Const {
		return graph.Tensor{Type: leaf.Type, Bytes: leaf.Node.Data}, true
	}
	i, ok := o.index[leaf]
	if !ok || o.trained[i] {
		return graph.Tensor{}, false
	}
	if o.value != nil && !o.unbound[i] {
		if t, bound := o.value(i); bound && fits(t, leaf.Type) {
			return t, true
		}
	}
	if !o.unbound[i] {
		o.unbound[i] = true
		o.guards = append(o.guards, Guard{i, func(graph.Tensor) bool { return false }})
	}
	if !slices.Contains(o.missing, leaf) {
		o.missing = append(o.missing, leaf)
	}
	return graph.Tensor{}, false
}

func fits(t graph.Tensor, want graph.Type) bool {
	return t.DType == want.DType && len(t.Bytes) == want.Len()*want.DType.Size()
}

// question identifies what was asked of an input, or of a constant.
type question struct {
	input    int
	constant *graph.Value
	text     string
}

type answers[T comparable] map[question]T

// ask returns what examine finds in leaf, or the zero T if its value is
// unknown. Equal texts must stand for equal functions.
func (a answers[T]) ask(o *Oracle, leaf *graph.Value, text string, examine func(graph.Tensor) T) (answer T) {
	i, isInput := o.index[leaf]
	q := question{input: i, text: text}
	if !isInput {
		q.constant = leaf
	}
	if known, ok := a[q]; ok {
		return known
	}
	t, ok := o.read(leaf)
	if !ok {
		return answer
	}
	want, found := leaf.Type, examine(t)
	a[q] = found
	if isInput {
		o.guards = append(o.guards, Guard{i, func(t graph.Tensor) bool { return fits(t, want) && examine(t) == found }})
	}
	return found
}
