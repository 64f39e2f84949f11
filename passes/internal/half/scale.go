// Package half keeps a computation within the range of FP16. It multiplies a
// backward pass by a power of two, measures what comes of that, and finds the
// power that neither overflows nor underflows.
package half

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
)

// Program is a graph with its backward pass scaled, and with readings of its magnitudes.
type Program struct {
	// Graph ends its outputs with the readings, as one vector. If it is Scaled
	// its last two inputs are the scale and its inverse.
	Graph *graph.Graph
	// Backward tells which of the original outputs depend on a seed.
	Backward []bool
	// Seeds lists the inputs that a backward pass starts from.
	Seeds []int
	// Checks lists the other outputs that have a reading. Those readings come first, in this order.
	Checks []int
	// Unchecked lists the inputs whose overflow no reading would show.
	Unchecked []int

	watched map[*graph.Node]bool // the matmuls whose overflow no output would show; their readings follow the Checks'

	results []int  // the readings of what leaves the backward pass, after unscaling
	bare    []int  // the readings of gradients that a matmul takes unscaled, as in a gradient penalty
	flows   []flow // one for each scaled value, operands first
	gauges  []gauge
}

// flow is a scaled value.
type flow struct {
	from   []int // the flows that it is computed from; none for a seed
	gauge  int   // its place in gauges, or -1
	result bool  // it is unscaled for some user
}

// gauge is the reading of a scaled value.
type gauge struct {
	reading int
	operand bool // of a matmul, which is certain to round it
}

// Scaled reports whether there is a backward pass.
func (p *Program) Scaled() bool { return len(p.flows) > 0 }

// Forward is the number of readings, from the first, that judge the forward pass.
func (p *Program) Forward() int { return len(p.Checks) + len(p.watched) }

// Readings is the length of the last output.
func (p *Program) Readings() int { return p.Graph.Outputs[len(p.Graph.Outputs)-1].Len() }

// MarkSeeds passes the seeds of each Grad node through a graph.Seed.
func MarkSeeds(g *graph.Graph) (*graph.Graph, error) {
	if !slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return n.Op == graph.Grad }) {
		return g, nil
	}
	return graph.Rewrite(g, func(b *graph.Builder, n *graph.Node, in []*graph.Value) []*graph.Value {
		if n.Op == graph.Grad {
			for i := n.Count; i < 2*n.Count; i++ {
				in[i] = b.Op(graph.Seed, in[i])
			}
		}
		return nil
	})
}

// Scale takes a differentiated graph whose seeds are marked, and leaves the outputs for which
// skip is true unchecked. The scale goes only through ops that are linear in it, so it never changes
// the graph's meaning. Scale returns nil if there is nothing to measure.
func Scale(g *graph.Graph, skip func(output int) bool) (*Program, error) {
	p := &Program{}
	p.watched, p.Unchecked = hidden(g)
	var err error
	s := &scaler{Program: p, flowOf: map[*graph.Value]int{}, backward: map[*graph.Value]bool{}}
	p.Graph, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		s.Builder, s.inputs = b, b.InputsLike(g)
		outputs := b.Inline(g, s.inputs, s.replace)
		for i, v := range outputs {
			p.Backward = append(p.Backward, s.backward[v])
			if !s.backward[v] && v.DType == graph.F32 && !skip(i) {
				p.Checks = append(p.Checks, i)
				s.read(v)
			}
		}
		for _, v := range s.matmuls {
			s.read(v)
		}
		for i, v := range outputs {
			if outputs[i] = s.down(v); s.backward[v] && outputs[i] == v && v.DType.IsFloat() {
				p.results = append(p.results, s.read(v))
			}
		}
		if s.measure(); len(s.readings) == 0 {
			return outputs
		}
		return append(outputs, b.Concat(0, s.readings...))
	})
	if err != nil || len(s.readings) == 0 {
		return nil, err
	}
	return p, nil
}

// scaler rewrites a graph. Its maps hold values of the new one.
type scaler struct {
	*Program
	*graph.Builder
	inputs         []*graph.Value
	scale, inverse *graph.Value
	flowOf         map[*graph.Value]int
	backward       map[*graph.Value]bool // it depends on a seed, scaled or not
	values         []*graph.Value        // by flow
	operands       []*graph.Value        // the scaled operands of matmuls
	matmuls        []*graph.Value        // the results of those that are watched
	readings       []*graph.Value
}

func (s *scaler) isScaled(v *graph.Value) bool {
	_, ok := s.flowOf[v]
	return ok
}

func isZero(v *graph.Value) bool {
	x, ok := v.Uniform()
	return ok && x == 0
}

func (s *scaler) replace(n *graph.Node, in []*graph.Value) []*graph.Value {
	if n.Op == graph.Seed {
		if i := slices.Index(s.inputs, behindCopies(in[0])); i >= 0 {
			s.Seeds = append(s.Seeds, i)
		}
		return []*graph.Value{s.up(in[0])}
	}
	if s.watched[n] {
		out := s.Copy(n, in).Out
		s.matmuls = append(s.matmuls, out[0])
		return out
	}
	if !slices.ContainsFunc(in, func(v *graph.Value) bool { return s.backward[v] }) {
		return nil
	}
	first, end := s.linear(n, in)
	var from []int
	for i, v := range in {
		if i < first || i >= end {
			in[i] = s.down(v)
		} else if in[i] = s.up(v); !isZero(v) {
			from = append(from, s.flowOf[in[i]])
		}
	}
	for _, v := range in {
		switch {
		case !n.Op.Has(graph.Multiplies) || v.DType != graph.F32:
		case s.isScaled(v):
			s.operands = append(s.operands, v)
		case s.backward[v]:
			s.bare = append(s.bare, s.read(behindCopies(v)))
		}
	}
	out := slices.Clone(s.Copy(n, in).Out)
	for i, v := range out {
		switch s.backward[v] = true; {
		case end > first:
			s.addFlow(v, from)
		case n.Op == graph.Host && v.DType.IsFloat() && v.Rank() > 0: // a user's op sees true gradients
			out[i] = s.up(v)
		}
	}
	return out
}

// linear returns a range of operands, some of them scaled, whose common scale is that of n's results.
func (s *scaler) linear(n *graph.Node, in []*graph.Value) (first, end int) {
	const dOut = 7 // among the operands of AttentionGrad
	switch n.Op {
	case graph.Add, graph.Sub, graph.Concat:
		end = len(in)
	case graph.Select:
		first, end = 1, 3
	case graph.Mul, graph.MatMul, graph.Conv2D, graph.Conv2DImageGrad, graph.Conv2DFilterGrad:
		// Where both are scaled, as in the gradient of a gradient, the later pass keeps its scale.
		if s.isScaled(in[1]) && (!s.isScaled(in[0]) || s.flowOf[in[1]] > s.flowOf[in[0]]) {
			first = 1
		}
		end = first + 1
	case graph.AttentionGrad:
		first, end = dOut, dOut+1
	case graph.MaxPoolGrad:
		first, end = 1, 2
	case graph.CrossEntropyGrad:
		first, end = 2, 3
	case graph.Neg, graph.Div, graph.ReduceSum, graph.Gather, graph.Scatter, graph.Dropout:
		end = 1
	default:
		if n.Op.Class() == graph.View || n.Op == graph.Pad && n.Value == 0 || n.Op == graph.Convert && n.Out[0].DType.IsFloat() {
			end = 1
		}
	}
	forward := func(v *graph.Value) bool { return !s.backward[v] && !isZero(v) }
	if terms := in[first:end]; !slices.ContainsFunc(terms, s.isScaled) || slices.ContainsFunc(terms, forward) {
		return 0, 0
	}
	return first, end
}

func (s *scaler) addFlow(v *graph.Value, from []int) {
	if !s.isScaled(v) {
		s.flowOf[v], s.backward[v] = len(s.flows), true
		s.flows, s.values = append(s.flows, flow{from: from, gauge: -1}), append(s.values, v)
	}
}

func (s *scaler) times(v, factor *graph.Value) *graph.Value {
	return s.Op(graph.Mul, v, s.Broadcast(s.Convert(factor, v.DType), v.Shape))
}

// up returns v scaled.
func (s *scaler) up(v *graph.Value) *graph.Value {
	if s.isScaled(v) || isZero(v) {
		return v
	}
	if s.scale == nil {
		names := s.Names
		s.Names = []string{"loss scale"}
		s.scale, s.inverse = s.Input(graph.Type{DType: graph.F32}), s.Input(graph.Type{DType: graph.F32})
		s.Names = names
	}
	v = s.times(v, s.scale)
	s.addFlow(v, nil)
	return v
}

// down returns v unscaled.
func (s *scaler) down(v *graph.Value) *graph.Value {
	i, scaled := s.flowOf[v]
	if !scaled {
		return v
	}
	defer func(names []string) { s.Names = names }(s.Names)
	s.Names = v.Node.Names
	plain := s.times(v, s.inverse)
	if s.backward[plain] = true; !s.flows[i].result {
		s.flows[i].result, s.results = true, append(s.results, s.read(plain))
	}
	return plain
}

// read adds a reading of v's largest magnitude, and returns its place.
func (s *scaler) read(v *graph.Value) int {
	s.readings = append(s.readings, largest(s.Builder, v))
	return len(s.readings) - 1
}

func largest(b *graph.Builder, v *graph.Value) *graph.Value {
	defer func(names []string) { b.Names = names }(b.Names)
	b.Names = v.Node.Names
	return b.Convert(b.Op(graph.AbsMax, v), graph.F32)
}

// behindCopies returns the value whose elements v merely rearranges.
func behindCopies(v *graph.Value) *graph.Value {
	for v.Node.Op.Class() == graph.View || v.Node.Op == graph.Pad {
		v = v.Node.In[0]
	}
	return v
}

// measure gauges the operands of matmuls, and the results that come through none.
func (s *scaler) measure() {
	add := func(i int, operand bool) {
		if s.flows[i].gauge < 0 {
			s.flows[i].gauge, s.gauges = len(s.gauges), append(s.gauges, gauge{s.read(s.values[i]), operand})
		}
	}
	for _, v := range s.operands {
		add(s.flowOf[behindCopies(v)], true)
	}
	gauged := make([]bool, len(s.flows))
	for i, f := range s.flows {
		gauged[i] = f.gauge >= 0 || slices.ContainsFunc(f.from, func(j int) bool { return gauged[j] })
		if f.result && !gauged[i] && s.values[i].DType == graph.F32 {
			add(i, false)
		}
	}
}
