package solver

import (
	"errors"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/backend/cpu"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
	"github.com/fusegraph/fusegraph/internal/resident"
	"github.com/fusegraph/fusegraph/internal/solver/method"
)

// State is what a solver remembers between steps. Like Gorgonia's solvers it
// knows weights by their position in the model.
type State struct {
	steps   int
	weights []*weight
	batches []*batch
	seen    map[G.Value]bool // empty between steps
}

// weight is one learnable: its lasting moments, and its operands for the step under way.
type weight struct {
	typ     graph.Type
	moments []*resident.Result

	device     backend.Device
	value      G.Value
	tensor     *resident.Tensor // nil if no machine keeps the weight on a device
	copies     []resident.Copy  // on a device: all of them, the master first
	result     *resident.Result // on a device: the gradient
	grad       resident.Copy
	hostGrad   G.Value // on the host, as are the next two
	data, diff []byte
}

// Step updates each weight where its gradient is. It checks them all, and gets all its memory, before it changes any.
func (s *State) Step(settings method.Settings, model []G.ValueGrad) error {
	for len(s.weights) < len(model) {
		s.weights = append(s.weights, &weight{})
	}
	weights := s.weights[:len(model)]
	if s.seen == nil {
		s.seen = map[G.Value]bool{}
	}
	defer clear(s.seen)
	for _, b := range s.batches {
		b.weights = b.weights[:0]
	}
	for i, w := range weights {
		err := w.locate(model[i])
		if err == nil && s.seen[w.value] {
			err = errors.New("its tensor is listed twice")
		}
		if err != nil {
			return fmt.Errorf("learnable %d%s: %w", i, nameOf(model[i]), err)
		}
		s.seen[w.value] = true
		at := slices.IndexFunc(s.batches, func(b *batch) bool { return b.device == w.device })
		if at < 0 {
			at, s.batches = len(s.batches), append(s.batches, &batch{device: w.device})
		}
		s.batches[at].weights = append(s.batches[at].weights, w)
	}
	for _, b := range s.batches {
		if err := b.prepare(settings, s.steps+1); err != nil {
			return err
		}
	}
	for _, b := range s.batches {
		if err := b.run(); err != nil {
			return err
		}
	}
	s.steps++
	var err error
	for _, w := range weights {
		err = errors.Join(err, w.finish())
	}
	return err
}

func nameOf(v G.ValueGrad) string {
	if n, ok := v.(*G.Node); ok && n != nil {
		return fmt.Sprintf(" (%q)", n.Name())
	}
	return ""
}

// forget drops the operands of a step.
func (w *weight) forget() { *w = weight{typ: w.typ, moments: w.moments, copies: w.copies[:0]} }

// locate finds a learnable's value and gradient.
func (w *weight) locate(learnable G.ValueGrad) (err error) {
	node, isNode := learnable.(*G.Node)
	if learnable == nil || isNode && node == nil || learnable.Value() == nil {
		return errors.New("it has no value")
	}
	w.forget()
	w.value = learnable.Value()
	d, _ := gvalue.DType(w.value.Dtype())
	typ := graph.Type{DType: d, Shape: graph.Shape(w.value.Shape())}
	switch {
	case !d.IsFloat():
		return fmt.Errorf("want float32 or float64, got %v", w.value.Dtype())
	case w.typ.DType == 0:
		w.typ = graph.Type{DType: d, Shape: slices.Clone(typ.Shape)}
	case !w.typ.Equal(typ):
		return fmt.Errorf("it is %v, but was %v in earlier steps; list the learnables in the same order each time", typ, w.typ)
	}
	if w.tensor = resident.Find(w.value); w.tensor != nil && isNode {
		w.result = resident.Gradient(node)
	}
	if w.result == nil {
		return w.locateOnHost(learnable)
	}
	if w.grad, err = w.result.Current(); err != nil {
		return err
	}
	w.device = w.grad.Device
	w.copies, err = w.tensor.ForUpdate(w.device, w.copies)
	return err
}

func (w *weight) locateOnHost(learnable G.ValueGrad) (err error) {
	w.device = cpu.Open()
	if w.hostGrad, err = learnable.Grad(); err != nil || w.hostGrad == nil {
		return errors.Join(errors.New("it has no gradient: call gorgonia.Grad on it, and run the machine first"), err)
	}
	if err := resident.Home(w.value); err != nil {
		return err
	}
	if w.data, err = gvalue.Bytes(w.value); err != nil {
		return err
	}
	if w.diff, err = gvalue.Bytes(w.hostGrad); err == nil && (len(w.diff) != len(w.data) || w.hostGrad.Dtype() != w.value.Dtype()) {
		err = fmt.Errorf("its gradient is %v of shape %v, not %v; run the machine first", w.hostGrad.Dtype(), w.hostGrad.Shape(), w.typ)
	}
	return err
}

// finish publishes the new weight, and zeroes its gradient as Gorgonia's solvers do.
func (w *weight) finish() error {
	defer w.forget()
	if w.result != nil {
		w.tensor.Updated(w.copies)
		w.result.SetFilled(false)
		return nil
	}
	clear(w.diff)
	// Both stores are no-ops unless the tensor is a view, whose bytes were a copy.
	err := errors.Join(gvalue.Store(w.value, w.data), gvalue.Store(w.hostGrad, w.diff))
	if w.tensor != nil && err == nil {
		err = w.tensor.Upload()
	}
	return err
}

// Close frees the moments and the compiled updates.
func (s *State) Close() error {
	var errs []error
	for _, b := range s.batches {
		errs = append(errs, b.close())
	}
	for _, w := range s.weights {
		for _, m := range w.moments {
			errs = append(errs, m.Release())
		}
	}
	*s = State{}
	return errors.Join(errs...)
}
