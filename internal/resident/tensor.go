package resident

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
)

// Tensor is the device side of one host tensor.
type Tensor struct {
	mu     sync.Mutex
	value  G.Value
	typ    graph.Type
	copies []*tracked
	// master, if set, is newer than the host's tensor: a solver has updated it.
	master *tracked
	// lent is set by Download. The user may then change the host's tensor, as a
	// stock solver does, so it is uploaded again before its next use.
	lent    bool
	version uint64
}

type tracked struct {
	Copy
	current bool
}

var (
	tensors shared[G.Value, Tensor]
	// ahead counts the tensors that have a master, so that Home is free while none does.
	ahead atomic.Int64
)

// Hold returns v's Tensor, which lives until every holder has released it. What
// the host holds is uploaded before its next use, unless a solver has newer values.
func Hold(v G.Value, typ graph.Type) *Tensor {
	t := tensors.hold(v, func() *Tensor { return &Tensor{value: v, typ: typ} })
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.master == nil {
		t.outdate()
	}
	return t
}

// Find returns v's Tensor, or nil if v is not resident.
func Find(v G.Value) *Tensor {
	if !gvalue.Supported(v) {
		return nil
	}
	return tensors.find(v)
}

// Home brings the host's tensor v up to date, if a solver has changed it on a device.
func Home(v G.Value) error {
	if ahead.Load() == 0 {
		return nil
	}
	t := Find(v)
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.home()
}

// Value is the host's tensor.
func (t *Tensor) Value() G.Value { return t.value }

// Version changes whenever the contents may have.
func (t *Tensor) Version() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.reclaim()
	return t.version
}

func (t *Tensor) setMaster(c *tracked) {
	if t.master != nil {
		ahead.Add(-1)
	}
	if t.master = c; c != nil {
		ahead.Add(1)
	}
}

func (t *Tensor) outdate() {
	t.lent = false
	t.version++
	for _, c := range t.copies {
		c.current = false
	}
}

func (t *Tensor) reclaim() {
	if t.lent {
		t.outdate()
	}
}

func (t *Tensor) home() error {
	if t.master == nil {
		return nil
	}
	data, err := t.master.download(t.typ)
	if err == nil {
		err = gvalue.Store(t.value, data.Bytes)
	}
	if err == nil {
		t.setMaster(nil)
	}
	return err
}

func (t *Tensor) refill(c *tracked) error {
	if c.current {
		return nil
	}
	if err := t.home(); err != nil {
		return err
	}
	data, err := gvalue.Bytes(t.value)
	if err == nil {
		err = c.upload(graph.Tensor{Type: t.typ, Bytes: data})
	}
	c.current = err == nil
	return err
}

func (t *Tensor) on(device backend.Device, d graph.DType) (*tracked, error) {
	t.reclaim()
	i := slices.IndexFunc(t.copies, func(c *tracked) bool { return c.Device == device && c.DType == d })
	if i < 0 {
		c, err := newCopy(device, d, t.typ.Len())
		if err != nil {
			return nil, err
		}
		i, t.copies = len(t.copies), append(t.copies, &tracked{Copy: c})
	}
	return t.copies[i], t.refill(t.copies[i])
}

// On returns the current contents on a device, in a storage type.
func (t *Tensor) On(device backend.Device, d graph.DType) (backend.Memory, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c, err := t.on(device, d)
	if err != nil {
		return nil, err
	}
	return c.Memory, nil
}

// Devices lists where the copies are, the oldest first.
func (t *Tensor) Devices() (devices []backend.Device) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.copies {
		devices = append(devices, c.Device)
	}
	return devices
}

// Upload makes the host's tensor the truth, and sends it to every copy.
func (t *Tensor) Upload() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.setMaster(nil)
	t.outdate()
	var errs []error
	for _, c := range t.copies {
		errs = append(errs, t.refill(c))
	}
	return errors.Join(errs...)
}

// Download brings the host's tensor up to date, and lets the user change it until its next use.
func (t *Tensor) Download() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.home()
	t.lent = err == nil
	return err
}

// ForUpdate appends to copies every one on a device, the full-precision one first. The
// caller writes new values to all of them, and then calls Updated.
func (t *Tensor) ForUpdate(device backend.Device, copies []Copy) ([]Copy, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	master, err := t.on(device, t.typ.DType)
	if err != nil {
		return nil, err
	}
	copies = append(copies, master.Copy)
	for _, c := range t.copies {
		if c != master && c.Device == device {
			copies = append(copies, c.Copy)
		}
	}
	return copies, nil
}

// Updated records that the copies which ForUpdate returned now hold the truth.
func (t *Tensor) Updated(copies []Copy) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outdate()
	for _, c := range t.copies {
		if c.current = slices.Contains(copies, c.Copy); c.Copy == copies[0] {
			t.setMaster(c)
		}
	}
}

// Release brings home what a solver has changed. The last holder also frees the copies.
func (t *Tensor) Release() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	errs := []error{t.home()}
	if tensors.release(t.value) {
		t.setMaster(nil)
		for _, c := range t.copies {
			errs = append(errs, c.Memory.Free())
		}
		t.copies = nil
	}
	return errors.Join(errs...)
}
