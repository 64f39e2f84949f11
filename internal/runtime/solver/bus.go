package solver

import (
	"cmp"
	"errors"
	"runtime"
	"slices"

	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// A weight in host memory may be updated by the card that trains it, across the bus, while the host's cores update others.
const (
	// fewestMapped is the bytes from which a weight repays pinning it.
	fewestMapped = 256 << 10
	// A core updates this many bytes of weights a second, and memory feeds mostCores of them. Measured with Adam on a Xeon.
	coreRate, mostCores = 0.8e9, 16
	// crossings is how many copies of a weight its update takes as long as. It and its gradient
	// go up while the new weight comes down.
	crossings = 2
)

// mapping is where a weight and its gradient lie in host memory, and the card's view of that.
type mapping struct {
	card       gpu.Device // nil unless a card trains the weight, and it is large enough to be mapped
	data, diff []byte
	moved      bool // the step before met other memory, so the next may too
	// These are nil unless the card updates the weight.
	value, grad target.Memory
}

func sameMemory(a, b []byte) bool { return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0]) }

// follow brings a weight's mapping up to date with its operands, and reports whether that changed it.
func (w *weight) follow(card gpu.Device) (changed bool, err error) {
	now := mapping{}
	if card != nil && w.hostGrad != nil && w.wave == 0 && len(w.data) >= fewestMapped {
		now = mapping{card: card, data: w.data, diff: w.diff}
	}
	m := &w.mapping
	same := now.card == m.card && sameMemory(now.data, m.data) && sameMemory(now.diff, m.diff)
	if same {
		changed, m.moved = m.moved, false
		return changed, nil
	}
	now.moved = m.card != nil
	err, *m = m.unmap(), now
	return true, err
}

func (m *mapping) unmap() (err error) {
	for _, memory := range []target.Memory{m.value, m.grad} {
		if memory != nil {
			err = errors.Join(err, memory.Free())
		}
	}
	m.value, m.grad = nil, nil
	return err
}

// open maps the weight and its gradient, or neither.
func (m *mapping) open() (err error) {
	if m.value != nil {
		return nil
	}
	if m.value, err = m.card.Map(m.data); m.value != nil {
		m.grad, err = m.card.Map(m.diff)
	}
	if m.grad == nil {
		return errors.Join(err, m.unmap())
	}
	return nil
}

// share gives a card those of the weights on the host that it should finish sooner. card may be nil.
func share(weights []*weight, card gpu.Device, moments int) error {
	again := false
	for _, w := range weights {
		changed, err := w.follow(card)
		if err != nil {
			return err
		}
		again = again || changed
	}
	if again && card != nil {
		if err := deal(weights, card, moments); err != nil {
			return err
		}
	}
	for _, w := range weights {
		if w.mapping.value != nil {
			w.device = card
		}
	}
	return nil
}

// deal takes the largest weights first. Their moments may fill half of the card's free memory, since machines may still need the rest.
func deal(weights []*weight, card gpu.Device, moments int) error {
	free, err := card.MemoryFree()
	if err != nil {
		return err
	}
	room, hostRate, cardRate := free/2, coreRate*float64(min(runtime.GOMAXPROCS(0), mostCores)), card.BusRate()/crossings
	var onHost, onCard float64 // seconds
	var open []*weight
	for _, w := range weights {
		switch bytes := float64(len(w.data)); {
		case w.mapping.value != nil: // its moments are there already
			onCard += bytes / cardRate
		case w.mapping.card != nil && !w.mapping.moved:
			open = append(open, w)
		default:
			onHost += bytes / hostRate
		}
	}
	slices.SortStableFunc(open, func(a, b *weight) int { return cmp.Compare(len(b.data), len(a.data)) })
	for _, w := range open {
		bytes := float64(len(w.data))
		if onCard+bytes/cardRate < onHost+bytes/hostRate && moments*len(w.data) <= room {
			if err := w.mapping.open(); err != nil {
				return err
			}
		}
		if w.mapping.value != nil {
			onCard, room = onCard+bytes/cardRate, room-moments*len(w.data)
		} else {
			onHost += bytes / hostRate
		}
	}
	return nil
}
