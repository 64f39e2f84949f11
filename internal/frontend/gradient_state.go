package frontend

import (
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
)

// gradientState is what the machines on a graph know of one input's gradient.
type gradientState struct {
	accumulators atomic.Int32 // the open machines that add to it
	replaced     atomic.Bool  // it is from a machine that does not, so it starts no sum
}

func (s *shared) gradientOf(n *G.Node) *gradientState {
	s.Lock()
	defer s.Unlock()
	if s.gradients[n.ID()] == nil {
		s.gradients[n.ID()] = &gradientState{}
	}
	return s.gradients[n.ID()]
}

// claimGradients counts this machine among those that add to each gradient, until it is closed or collected.
func (s *Source) claimGradients() {
	var claimed []*gradientState
	for _, n := range s.learned {
		if s.accumulates(n) {
			g := s.shared.gradientOf(n)
			g.accumulators.Add(1)
			claimed = append(claimed, g)
		}
	}
	s.unclaim = sync.OnceFunc(func() {
		for _, g := range claimed {
			g.accumulators.Add(-1)
		}
	})
	runtime.AddCleanup(s, func(unclaim func()) { unclaim() }, s.unclaim)
}

// Gradient returns the input's own gradient, or nil if Grad gives the value of its Deriv.
func Gradient(n *G.Node) G.Value {
	if d := dualOf(n); d != nil {
		return d.grad
	}
	return nil
}

// Sum returns the gradient that a run adds this one to, or nil.
func (o *Output) Sum() G.Value {
	if !o.Accumulates || o.gradient.replaced.Load() {
		return nil
	}
	return Gradient(o.Node)
}

// Aside reports whether the gradient must be left alone, since it is another machine's sum.
func (o *Output) Aside() bool {
	return !o.Accumulates && o.gradient.accumulators.Load() > 0 && dualOf(o.Node) != nil && !o.gradient.replaced.Load()
}

// deliverGradient makes Grad return data. Without a buffer of the input's own,
// Grad returns the value of the Deriv node, which is already in place.
func (o *Output) deliverGradient(data []byte) error {
	sum := o.Sum()
	if keeper := KeeperOf(sum); keeper != nil {
		kept, err := keeper.Fetch()
		if err != nil {
			return err
		}
		o.BindGradient(clone(kept))
		sum = Gradient(o.Node)
	}
	_, dense := gvalue.Behind(o.Node.Value()).(*tensor.Dense)
	switch {
	case sum != nil:
		return gvalue.Add(sum, data)
	case o.Aside():
	case dualOf(o.Node) != nil || o.Accumulates || o.private || dense && len(o.shape) == 0:
		o.gradient.replaced.Store(!o.Accumulates)
		o.BindGradient(data)
		o.latest = nil // it may be the input's now
	}
	return nil
}

// BindGradient makes data the input's own gradient.
func (o *Output) BindGradient(data []byte) {
	if o.Accumulates && o.holder != nil {
		data = clone(data)
	}
	if v, dense := gvalue.Behind(o.Node.Value()).(*tensor.Dense); dense { // solvers want a gradient of the same kind as the value
		bindGradient(o.Node, gvalue.Dense(o.dtype, v.Shape(), data))
	} else {
		bindGradient(o.Node, gvalue.Wrap(o.dtype, o.Type.Shape, data))
	}
}

// Unbind undoes BindGradient if the Deriv node has the same gradient. Grad then follows
// that node again, as it must under a TapeMachine without BindDualValues.
func (o *Output) Unbind() {
	grad, ok := Gradient(o.Node).(*tensor.Dense)
	shown, plain := o.Shown().(*tensor.Dense)
	if ok && plain && !o.private && o.gradient.replaced.Load() && gvalue.SpanOf(grad) == gvalue.SpanOf(shown) && slices.Equal(grad.Shape(), shown.Shape()) {
		*nodeBound.of(o.Node) = o.Node.Value()
	}
}

// Keeper has a gradient that is not on the host.
type Keeper interface {
	Fetch() ([]byte, error)
	Clear()
}

// keeping is the engine of a withheld gradient, by which the node keeps its Keeper alive.
type keeping struct {
	tensor.StdEng
	keeper Keeper
}

// The name of this type is what a stock solver's error shows.
type gradientIsResidentUseADeviceSolverOrDownloadIt float32

var withheld = tensor.Dtype{Type: reflect.TypeFor[gradientIsResidentUseADeviceSolverOrDownloadIt]()}

// Withhold stands in for Deliver when a gradient stays on the device. It gives the
// input a gradient that makes stock solvers fail, where they would train nothing.
// They panic on any such gradient for a scalar, so that is an error.
func (o *Output) Withhold(k Keeper) error {
	if _, dense := gvalue.Behind(o.Node.Value()).(*tensor.Dense); !dense {
		return fmt.Errorf("input %q is a scalar with a gradient, and cannot be resident: leave it out of WithResident", o.Name)
	}
	o.gradient.replaced.Store(!o.Accumulates)
	placeholder, keeper := placeholderOf(Gradient(o.Node))
	if keeper != k {
		placeholder = gvalue.Dense(withheld, []int{2}, make([]byte, 8))
		tensor.WithEngine(keeping{keeper: k})(placeholder)
		bindGradient(o.Node, placeholder)
	}
	arm(placeholder)
	return nil
}

// arm fills a placeholder with NaN, which does not print like a gradient, and shows when the program zeroes it.
func arm(placeholder *tensor.Dense) { copy(placeholder.Raw, "\xff\xff\xff\xff\xff\xff\xff\xff") }

func placeholderOf(grad G.Value) (*tensor.Dense, Keeper) {
	if t, ok := grad.(*tensor.Dense); ok && t != nil {
		k, _ := t.Engine().(keeping)
		return t, k.keeper
	}
	return nil, nil
}

// KeeperOf returns who has the gradient that grad was withheld for, or nil.
// If the program has zeroed grad, it first clears that gradient.
func KeeperOf(grad G.Value) Keeper {
	placeholder, k := placeholderOf(grad)
	if k != nil && placeholder.Raw[0] == 0 {
		k.Clear()
		arm(placeholder)
	}
	return k
}
