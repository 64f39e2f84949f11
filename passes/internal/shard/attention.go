package shard

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

// The places of an attention's operands, and of their gradients among the results.
const (
	keyOperand, valueOperand, maskOperand = 1, 2, 4
	maskResult                            = 3
	rowAxis, keyAxis                      = 2, 3 // of q, k and v; and of the scores
)

// attention runs an Attention or its gradient on this rank's queries, and the keys that they can see.
func (e *emitter) attention(s site, sp split) {
	w, halo := e.windowOf(s, sp)
	if !halo {
		s = withWholeKeys(s)
	}
	x, in := s.Extras(), make([]*graph.Value, len(s.In))
	scores := scoreBuilder{e, sp.spec(s.in(maskOperand)), w, map[*graph.Value]*graph.Value{}}
	extras := len(s.In) - len(x.Operands())
	for i, v := range s.In {
		switch spec := sp.spec(s.in(i)); {
		case halo && (i == keyOperand || i == valueOperand):
			in[i] = e.withHalo(v, spec, w)
		case i == maskOperand || i >= extras && v.Rank() == 4:
			in[i] = scores.build(v)
		default:
			in[i] = e.get(v, spec)
		}
	}
	held := in[keyOperand].Dim(headAxis)
	heads := e.kvHeadsOf(s, sp, held)
	for _, k := range []int{keyOperand, valueOperand} {
		in[k] = e.Slice(in[k], headAxis, heads.first, 1, heads.size)
	}
	if s.Extra&graph.Padded != 0 {
		in[extras] = e.lengthsIn(in[extras], w.queries, s.In[0].Dim(rowAxis))
		in[extras+1] = e.lengthsIn(in[extras+1], w.keys, s.In[keyOperand].Dim(rowAxis))
	}

	a := *s.Attrs
	if a.Window != nil {
		a.Window = &graph.Window{Left: a.Window.Left, Right: a.Window.Right, Offset: a.Window.Offset + w.queries.first - w.keys.first}
	}
	if a.Drop.Random() && sp != (split{}) {
		e.number(&a, s.In[maskOperand].Type, scores.spec, w.keys)
	}
	out := slices.Clone(e.like(s.Node, a, in...))
	if s.Op == graph.AttentionGrad {
		for _, k := range []int{keyOperand, valueOperand} {
			if out[k] = e.pad(out[k], headAxis, heads.first, held); halo && e.of(s.Out[k]).uses > 0 {
				out[k] = e.returnHalo(out[k], w)
			}
		}
		if len(out) > maskResult {
			out[maskResult] = e.pad(out[maskResult], keyAxis, w.keys.first, s.In[maskOperand].Dim(keyAxis))
		}
	}
	e.define(s, sp, out...)
}

// withWholeKeys changes a rule so that every rank has all keys, and a partial sum of their gradients.
func withWholeKeys(s site) site {
	rule := *s.rule
	rule.In, rule.Out = slices.Clone(rule.In), slices.Clone(rule.Out)
	for _, k := range []int{keyOperand, valueOperand} {
		rule.In[k] = slices.Clone(rule.In[k])
		if rule.In[k][rowAxis].Label = mesh.Whole; s.Op == graph.AttentionGrad {
			rule.Out[k] = rule.In[k]
		}
	}
	s.rule = &rule
	return s
}

// number makes a shard draw the dropout mask of the whole attention.
func (e *emitter) number(a *graph.Attrs, scores graph.Type, spec mesh.Spec, keys span) {
	all := scores.Dim(keyAxis)
	for axis := range spec {
		spec[axis].Stride /= all
	}
	var shape graph.Shape
	for _, d := range e.Mesh.Modes(spec, scores.Len()/all) {
		if shape = append(shape, d.Size); d.Axis < 0 {
			a.Start, a.Part = append(a.Start, 0), append(a.Part, d.Size)
		} else {
			a.Start, a.Part = append(a.Start, e.Mesh.Coord(e.rank, d.Axis)), append(a.Part, 1)
		}
	}
	a.Type = graph.Type{DType: scores.DType, Shape: append(shape, all)}
	a.Start, a.Part = append(a.Start, keys.first), append(a.Part, keys.size)
}

// lengthsIn counts the real rows of each sequence that lie in a span. A length
// that does not fit the whole stays as it is, so that it still fails the run.
func (e *emitter) lengthsIn(lengths *graph.Value, rows span, all int) *graph.Value {
	if rows.size == all {
		return lengths
	}
	n := e.Convert(lengths, graph.F64)
	fits := e.Op(graph.Mul, e.Scalar(graph.Ge, n, 0), e.Scalar(graph.Le, n, float64(all)))
	inside := e.Scalar(graph.Min, e.Scalar(graph.Max, e.Scalar(graph.Sub, n, float64(rows.first)), 0), float64(rows.size))
	return e.Convert(e.Op(graph.Select, fits, inside, n), graph.I64)
}

// scoreBuilder builds the operands of one attention that have the shape of its scores.
type scoreBuilder struct {
	*emitter
	spec   mesh.Spec
	window window
	built  map[*graph.Value]*graph.Value
}

func (b scoreBuilder) build(v *graph.Value) *graph.Value {
	if x := b.built[v]; x != nil {
		return x
	}
	n, keys := v.Node, b.window.keys
	if b.scored[v] || n.Op == graph.Fill {
		a, in := *n.Attrs, lists.Map(n.In, b.build)
		if len(in) == 0 {
			a.Type = b.localType(v.Type, b.spec)
			a.Type.Shape[keyAxis] = keys.size
		}
		b.built[v] = b.like(n, a, in...)[0]
	} else {
		b.built[v] = b.Slice(b.get(v, b.spec), keyAxis, keys.first, 1, keys.size)
	}
	return b.built[v]
}
