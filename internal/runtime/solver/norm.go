package solver

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// normEps is PyTorch's, so that clipping agrees with its clip_grad_norm_.
const normEps = 1e-6

// gauge is the compiled sum of the squares of the gradients on one device, or one mesh.
type gauge struct {
	loaded
	place   ranks.Placement
	weights []*weight
	forms   []gradientForm
	sum     [1]float64
}

// gradientForm is all that a gauge's code takes from one weight.
type gradientForm struct {
	len           int
	dtype, stored graph.DType // the second is 0 on the host
	device        target.Device
}

func (w *weight) gradientForm() gradientForm {
	return gradientForm{w.typ.Len(), w.typ.DType, w.grad.DType, w.device}
}

// measure returns the 2-norm of all the gradients, which it reads where they are.
func (s *state) measure(weights []*weight) (float64, error) {
	for _, g := range s.gauges {
		g.weights = g.weights[:0]
	}
	for i, w := range weights {
		sameGradient := func(earlier *weight) bool { return earlier.result == w.result && earlier.gradSpan == w.gradSpan }
		if w.wave > 0 && slices.ContainsFunc(weights[:i], sameGradient) { // a learnable that is listed twice
			continue
		}
		place := ranks.PlacementOf(w.device)
		at := slices.IndexFunc(s.gauges, func(g *gauge) bool { return g.place.Whole == place.Whole })
		if at < 0 {
			at, s.gauges = len(s.gauges), append(s.gauges, &gauge{place: place})
		}
		s.gauges[at].weights = append(s.gauges[at].weights, w)
	}
	sum := 0.0
	for _, g := range s.gauges {
		if len(g.weights) == 0 {
			continue
		}
		if err := g.run(); err != nil {
			return 0, fmt.Errorf("measuring the gradients: %w", err)
		}
		sum += g.sum[0]
	}
	return math.Sqrt(sum), nil
}

func (g *gauge) run() error {
	if g.compiled == nil || !slices.EqualFunc(g.weights, g.forms, func(w *weight, f gradientForm) bool { return w.gradientForm() == f }) {
		if err := errors.Join(g.close(), g.compile()); err != nil {
			return err
		}
	}
	return g.compiled.Run(g.bind, philox.State{})
}

func (g *gauge) bind(r engine.Role, _ *plan.Buffer) ([]byte, target.Memory, error) {
	if r.Output {
		return mem.Bytes(g.sum[:]), nil, nil
	}
	return g.weights[r.Index].diff, g.weights[r.Index].grad.Memory, nil
}

// rowWidth cuts n elements into rows that one launch sums. A single long row takes two.
func rowWidth(n int) int {
	const narrowest, widest = 64, 4096
	for width := widest; width >= narrowest; width-- {
		if n%width == 0 && (width%8 == 0 || n%8 != 0) {
			return width
		}
	}
	return n
}

func (g *gauge) compile() error {
	forms, sig := lists.Map(g.weights, (*weight).gradientForm), passes.Signature{Specs: map[int]mesh.Spec{}}
	widest := graph.F32
	if slices.ContainsFunc(forms, func(f gradientForm) bool { return f.dtype == graph.F64 }) {
		widest = graph.F64
	}
	ir, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		var sums []*graph.Value
		for i, w := range g.weights {
			sig.Inputs = append(sig.Inputs, plan.Param{Resident: w.grad.DType != 0, DType: w.grad.DType})
			x, width := b.Input(w.typ), rowWidth(w.typ.Len())
			if g.place.World != nil { // one sum of each, so that no rank needs another's rows
				sig.Specs[i], width = ranks.PlacementOf(w.device).Spec, x.Len()
			}
			x = b.Reshape(x, x.Len()/width, width)
			sums = append(sums, b.Convert(b.Reduce(graph.ReduceSum, b.Op(graph.Mul, x, x), 1), widest))
		}
		return []*graph.Value{b.Convert(b.Reduce(graph.ReduceSum, b.Concat(0, sums...), 0), graph.F64)}
	})
	if err != nil {
		return err
	}
	p := g.place
	settings := &engine.Settings{Device: p.Hardware, Target: p.Hardware.Target(), Mesh: p.Mesh, World: p.World, Verbatim: true, Deterministic: true}
	if err = g.load(ir, settings, sig.For(ir)); err == nil {
		g.forms = forms
	}
	return err
}
