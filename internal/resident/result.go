package resident

import (
	"errors"
	"sync"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
)

// Result is an output or a gradient that stays on a device.
type Result struct {
	mu   sync.Mutex
	typ  graph.Type
	node *G.Node // the input that it is the gradient of, if any
	copy Copy
	// spare takes the results of a run that may fail, while copy holds a value.
	spare Copy
	// filled is false before the first run and after a solver's step. The value is
	// then zero, whatever the memory holds, which saves clearing and reading it.
	filled bool
	// lent is set when a gradient is downloaded: a stock solver may clear the host's.
	lent bool
}

var gradients shared[*G.Node, Result]

// NewResult returns a Result with one holder.
func NewResult(typ graph.Type) *Result { return &Result{typ: typ} }

// HoldGradient returns the Result for the gradient of the input n.
func HoldGradient(n *G.Node, typ graph.Type) *Result {
	return gradients.hold(n, func() *Result { return &Result{typ: typ, node: n} })
}

// Gradient returns the Result for n's gradient, or nil if no run has left one on a device.
func Gradient(n *G.Node) *Result {
	r := gradients.find(n)
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.copy.Memory == nil {
		return nil
	}
	return r
}

// reclaim takes over what the host's gradient has become since it was downloaded.
func (r *Result) reclaim() error {
	if !r.lent {
		return nil
	}
	grad, err := r.node.Grad()
	if err != nil {
		return err
	}
	data, err := gvalue.Bytes(grad)
	if err != nil {
		return err
	}
	if err := r.copy.upload(graph.Tensor{Type: r.typ, Bytes: data}); err != nil {
		return err
	}
	r.lent, r.filled = false, true
	return nil
}

// Filled reports whether there is anything to add to.
func (r *Result) Filled() (bool, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.reclaim()
	return r.filled, err
}

// On returns memory for a run to write, on a device and in a storage type. It holds the current value.
func (r *Result) On(device backend.Device, d graph.DType) (backend.Memory, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.on(device, d)
}

// Next is On for a run that may fail. The value stays as it is until Commit.
func (r *Result) Next(device backend.Device, d graph.DType) (_ backend.Memory, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if memory, err := r.on(device, d); err != nil || !r.filled {
		return memory, err
	}
	if r.spare.Memory == nil {
		r.spare, err = newCopy(device, d, r.typ.Len())
	}
	return r.spare.Memory, err
}

// Commit records that a run has written the value, and whether it did so where Next said.
func (r *Result) Commit(staged bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if staged && r.filled {
		r.copy, r.spare = r.spare, r.copy
	}
	r.filled, r.lent = true, false
}

func (r *Result) on(device backend.Device, d graph.DType) (backend.Memory, error) {
	if r.copy.Device == device && r.copy.DType == d {
		return r.copy.Memory, nil
	}
	moved, err := newCopy(device, d, r.typ.Len())
	if err != nil {
		return nil, err
	}
	if r.filled {
		var data graph.Tensor
		if data, err = r.copy.download(r.typ); err == nil {
			err = moved.upload(data)
		}
		if err != nil {
			return nil, errors.Join(err, moved.Memory.Free())
		}
	}
	err = r.free()
	r.copy = moved
	return moved.Memory, err
}

// SetFilled records that a run has written the value, or that a solver has used it up.
func (r *Result) SetFilled(filled bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.filled, r.lent = filled, false
}

// Current returns the value where it is, for a solver to read.
func (r *Result) Current() (Copy, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.reclaim(); err != nil || r.filled {
		return r.copy, err
	}
	return r.copy, r.copy.upload(graph.NewTensor(r.typ, nil))
}

// Download passes a new host copy of the value to deliver.
func (r *Result) Download(deliver func([]byte) error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.copy.Memory == nil:
		return errors.New("it has no value yet: call RunAll first")
	case r.lent: // the host has it already, and may have changed it
		return nil
	}
	data := graph.NewTensor(r.typ, nil)
	if r.filled {
		var err error
		if data, err = r.copy.download(r.typ); err != nil {
			return err
		}
	}
	err := deliver(data.Bytes)
	r.lent = err == nil && r.node != nil
	return err
}

func (r *Result) free() error {
	var err error
	for _, c := range [...]Copy{r.copy, r.spare} {
		if c.Memory != nil {
			err = errors.Join(err, c.Memory.Free())
		}
	}
	r.copy, r.spare = Copy{}, Copy{}
	return err
}

// Release frees the memory once its last holder has called it.
func (r *Result) Release() error {
	if r.node != nil && !gradients.release(r.node) {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.free()
}
