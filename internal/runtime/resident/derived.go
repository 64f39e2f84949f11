package resident

import (
	"errors"
	"slices"
	"sync"

	"github.com/fusegraph/fusegraph/internal/target"
)

// Source is a weight's copy on a device, at one version of its contents.
type Source struct {
	Memory  target.Memory
	Version uint64
}

// Derived is a plan's hold on something that is computed from weights alone, such as a quantized or padded copy.
// All that have one formula and the same sources share its memory, which the last of them frees.
type Derived struct {
	Device  target.Device
	Formula string
	Bytes   int
	held    *derivation
}

type derivation struct {
	memory  target.Memory
	sources []Source
	current bool // it was computed from those versions
	holders int
}

// derivationKey narrows the search to those with one first source.
type derivationKey struct {
	device  target.Device
	formula string
	first   target.Memory
}

var derivations = struct {
	sync.Mutex
	all map[derivationKey][]*derivation
}{all: map[derivationKey][]*derivation{}}

// Memory is where the last Derive left the value.
func (d *Derived) Memory() target.Memory { return d.held.memory }

// Derive makes each of results follow its sources, and calls compute, which writes them all, unless all are current.
func Derive(results []*Derived, sources [][]Source, compute func() error) error {
	derivations.Lock()
	defer derivations.Unlock()
	current := true
	for i, d := range results {
		if err := d.follow(sources[i]); err != nil {
			return err
		}
		current = current && d.held.current
	}
	if current {
		return nil
	}
	err := compute()
	for _, d := range results {
		d.held.current = err == nil
	}
	return err
}

func (d *Derived) key(sources []Source) derivationKey {
	key := derivationKey{device: d.Device, formula: d.Formula}
	if len(sources) > 0 {
		key.first = sources[0].Memory
	}
	return key
}

func (d *Derived) follow(sources []Source) error {
	matches := func(x *derivation) bool {
		return slices.EqualFunc(x.sources, sources, func(a, b Source) bool { return a.Memory == b.Memory })
	}
	if d.held == nil || !matches(d.held) {
		if err := d.release(); err != nil {
			return err
		}
		key := d.key(sources)
		i := slices.IndexFunc(derivations.all[key], matches)
		if i < 0 {
			memory, err := d.Device.Alloc(d.Bytes)
			if err != nil {
				return err
			}
			i, derivations.all[key] = len(derivations.all[key]), append(derivations.all[key], &derivation{memory: memory})
		}
		d.held = derivations.all[key][i]
		d.held.holders++
	}
	if !slices.Equal(d.held.sources, sources) {
		d.held.sources, d.held.current = sources, false
	}
	return nil
}

// Release gives up the holds.
func Release(results []*Derived) (err error) {
	derivations.Lock()
	defer derivations.Unlock()
	for _, d := range results {
		err = errors.Join(err, d.release())
	}
	return err
}

func (d *Derived) release() error {
	x := d.held
	if x == nil {
		return nil
	}
	if d.held, x.holders = nil, x.holders-1; x.holders > 0 {
		return nil
	}
	key := d.key(x.sources)
	if derivations.all[key] = slices.DeleteFunc(derivations.all[key], func(other *derivation) bool { return other == x }); len(derivations.all[key]) == 0 {
		delete(derivations.all, key)
	}
	return x.memory.Free()
}
