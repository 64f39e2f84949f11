package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
	"github.com/fusegraph/fusegraph/internal/numerics/fp8"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Scaling picks the scale of Quantize. It is a CurrentScaling, a *DelayedScaling,
// a FixedScaling or a BlockScaling.
type Scaling interface {
	// prepare completes q's recipe, and sets its scale unless it has blocks.
	prepare(q *quantizer, d Direction) error
}

// CurrentScaling maps the tensor's largest finite magnitude, its amax, to the format's
// largest. The scale is at most 2^126, and is 1 if amax is 0.
type CurrentScaling struct {
	Floor      float64 // a smaller amax counts as this
	PowerOfTwo bool    // rounds the scale down to one
}

func (c CurrentScaling) prepare(q *quantizer, _ Direction) (err error) {
	if !(c.Floor >= 0 && c.Floor <= math.MaxFloat32) {
		return fmt.Errorf("the floor of amax is %v; it must be a finite float32 and not negative", c.Floor)
	}
	q.recipe.Floor, q.recipe.RoundDown = c.Floor, c.PowerOfTwo
	q.scale, err = scaleOp(fmt.Sprintf("nn.CurrentScaling(%v, %v, %v)", q.format, c.Floor, c.PowerOfTwo),
		func(b *graph.Builder, in []*graph.Value) *graph.Value { return q.recipe.CurrentScale(b, in[0]) }, q.x)
	return err
}

// FixedScaling uses a scale of your own: a node of x's dtype, whose one element is positive and finite.
type FixedScaling struct{ Scale *G.Node }

func (f FixedScaling) prepare(q *quantizer, _ Direction) (err error) {
	if f.Scale == nil {
		return errors.New("the Scale of a FixedScaling is nil")
	}
	// With x as an operand, even a constant's node finds its graph.
	q.scale, err = scaleOp("nn.FixedScaling", func(b *graph.Builder, in []*graph.Value) *graph.Value {
		if in[1].Len() != 1 || in[1].DType != in[0].DType {
			b.Fail(fmt.Errorf("for x of type %v, the scale must be one element of that dtype, got %v", in[0].Type, in[1].Type))
		}
		return b.Reshape(in[1], 1)
	}, q.x, f.Scale)
	return err
}

// BlockScaling is MXFP8. Every 32 elements along one axis share a power of two:
// the least with which none of them saturates, as in TransformerEngine. An element
// that is not finite gets the code NaN, and does not count.
type BlockScaling struct {
	// RoundDown follows OCP MX 1.0 instead, under which a block's largest elements may saturate.
	RoundDown bool
}

func (s BlockScaling) prepare(q *quantizer, d Direction) error {
	shape := graph.Shape(q.x.Shape())
	for _, form := range []Direction{Rowwise, Colwise} {
		if axis := blockAxis(len(shape), q.axis, form == Colwise); (d == form || d == Both) && shape[axis]%plan.Block != 0 {
			return fmt.Errorf("%s MXFP8 blocks run along axis %d of %v, whose size %d is not a multiple of %d",
				[...]string{"rowwise", "colwise"}[form], axis, shape, shape[axis], plan.Block)
		}
	}
	q.recipe.RoundDown = s.RoundDown
	return nil
}

// DelayedOptions say how a DelayedScaling follows its tensor.
type DelayedOptions struct {
	History    int  // how many maxima are kept; 0 means 1024
	Margin     int  // divides the scale by 2^Margin; from 0 to 64
	MostRecent bool // only the newest maximum counts, not the largest that is kept
}

// DelayedScaling quantizes with a scale that earlier runs chose, at first 1, so it
// reads its tensor only once. Each run then records the tensor's amax, and sets the scale
// from the largest on record, unless that is 0.
//
// It serves one tensor: one call of Quantize in each graph that uses it.
type DelayedScaling struct {
	name           string
	options        DelayedOptions
	history, scale *tensor.Dense
}

var delayedScalings atomic.Int64

// NewDelayedScaling returns a scaling with a history of zeros.
func NewDelayedScaling(o DelayedOptions) (*DelayedScaling, error) {
	const defaultHistory, maxHistory, maxMargin = 1024, 1 << 24, 64
	switch o.History = cmp.Or(o.History, defaultHistory); {
	case o.History < 0 || o.History > maxHistory:
		return nil, fmt.Errorf("nn.NewDelayedScaling: the history is %d long; it must lie in [1, %d], or be 0 for %d", o.History, maxHistory, defaultHistory)
	case o.Margin < 0 || o.Margin > maxMargin:
		return nil, fmt.Errorf("nn.NewDelayedScaling: the margin is %d; it must lie in [0, %d]", o.Margin, maxMargin)
	}
	return &DelayedScaling{
		name: fmt.Sprint("delayed scaling ", delayedScalings.Add(1)), options: o,
		history: tensor.New(tensor.WithShape(o.History), tensor.WithBacking(make([]float32, o.History))),
		scale:   tensor.New(tensor.WithShape(1), tensor.WithBacking([]float32{1})),
	}, nil
}

// Nodes returns the float32 inputs that hold the state in g, once Quantize has added them:
// the history, newest first, and the next scale. Give them to fusegraph.WithResident to
// keep the state on the device.
func (d *DelayedScaling) Nodes(g *G.ExprGraph) G.Nodes {
	if d == nil || g == nil {
		return nil
	}
	return slices.Concat(g.ByName(d.name+" history"), g.ByName(d.name+" scale"))
}

func (d *DelayedScaling) prepare(q *quantizer, _ Direction) (err error) {
	g := q.x.Graph()
	switch {
	case d.history == nil:
		return errors.New("make the scaling with NewDelayedScaling")
	case len(d.Nodes(g)) > 0:
		return errors.New("the DelayedScaling already serves a tensor of this graph; make one for each, and use Both for two forms of one")
	}
	q.recipe.Margin, q.recipe.MostRecent = d.options.Margin, d.options.MostRecent
	q.scale, err = irop.Apply(nil, irop.Func{
		Name: fmt.Sprintf("nn.DelayedScaling(%v)", q.format), Updates: []int{1, 2},
		Body: func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value {
			return b.Convert(in[2], in[0].DType)
		},
		Update: func(b *graph.Builder, in []*graph.Value) []*graph.Value {
			return record(b, q.recipe, in[0], in[1], in[2])
		},
	}, q.x, G.NodeFromAny(g, d.history, G.WithName(d.name+" history")), G.NodeFromAny(g, d.scale, G.WithName(d.name+" scale")))
	return err
}

func record(b *graph.Builder, r fp8.Recipe, x, history, scale *graph.Value) []*graph.Value {
	amax := b.Convert(fp8.Amax(b, x), history.DType)
	nextHistory, nextScale := r.Record(b, b.Reshape(history, 1, history.Len()), scale, amax)
	return []*graph.Value{b.Reshape(nextHistory, history.Shape...), nextScale}
}
