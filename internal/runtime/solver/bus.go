package solver

import (
	"cmp"
	"errors"
	"runtime"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// A weight in host memory may be updated by the card that trains it, across the bus, while the host's cores update others.
const (
	// fewestMapped is the bytes from which a weight repays pinning it.
	fewestMapped = 256 << 10
	// A core updates this many bytes of weights a second, and memory feeds mostCores of them. Measured with Adam on a Xeon.
	coreRate, mostCores = 0.65e9, 16
	// hostDelay is the seconds until all cores are at work.
	hostDelay = 120e-6
	// crossings is how many copies of a weight its update takes as long as. It and its gradient
	// go up while both come down, and the bus is slower with both ways in use.
	crossings = 2.7
	// cutBytes is the unit in which a weight is divided between the card and the cores.
	cutBytes = 64 << 10
)

// mapping is where a weight and its gradient lie in host memory, and the card's view of that.
type mapping struct {
	card       gpu.Device // nil unless a card trains the weight, and it is large enough to be mapped
	data, diff []byte
	moved      bool // the step before met other memory, so the next may too
	// These are unset unless the card updates the weight, or its first bytes.
	value, grad target.Memory
	bytes       int
	// A gradient that is no sum takes turns in two buffers. This is the other one, unless the card has refused it.
	priorDiff []byte
	priorGrad target.Memory
	refused   bool
}

func sameMemory(a, b []byte) bool { return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0]) }

// follow brings a weight's mapping up to date with its operands, and reports whether that changed it.
func (w *weight) follow(card gpu.Device) (changed bool, err error) {
	now := mapping{}
	if card != nil && w.hostGrad != nil && w.wave == 0 && len(w.data) >= fewestMapped {
		now = mapping{card: card, data: w.data, diff: w.diff}
	}
	m := &w.mapping
	sameWeight := now.card == m.card && sameMemory(now.data, m.data)
	switch {
	case sameWeight && sameMemory(now.diff, m.diff):
	case sameWeight && sameMemory(now.diff, m.priorDiff) && !m.refused:
		m.diff, m.priorDiff, m.grad, m.priorGrad = m.priorDiff, m.diff, m.priorGrad, m.grad
		if m.value != nil && m.grad == nil {
			if m.grad, err = m.card.Map(m.diff, m.bytes); m.grad == nil {
				m.moved, m.refused = true, true
				return true, errors.Join(err, m.unmap())
			}
		}
	default:
		if now.moved = m.card != nil; sameWeight {
			now.priorDiff, now.refused = m.diff, m.refused
		}
		err, *m = m.unmap(), now
		return true, err
	}
	changed, m.moved = m.moved, false
	return changed, nil
}

func (m *mapping) unmap() (err error) {
	for _, memory := range []target.Memory{m.value, m.grad, m.priorGrad} {
		if memory != nil {
			err = errors.Join(err, memory.Free())
		}
	}
	m.value, m.grad, m.priorGrad, m.bytes = nil, nil, nil, 0
	return err
}

// open maps so much of the weight and of its gradient, or of neither.
func (m *mapping) open(bytes int) (err error) {
	if m.value, err = m.card.Map(m.data, bytes); m.value != nil {
		m.grad, err = m.card.Map(m.diff, bytes)
	}
	if m.grad == nil {
		return errors.Join(err, m.unmap())
	}
	m.bytes = bytes
	return nil
}

// share gives the weights their moments, and a card those on the host that it should finish sooner. card may be nil.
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
		for len(w.moments) < moments {
			w.moments = append(w.moments, resident.NewResult(w.typ))
		}
		if err := w.divide(); err != nil {
			return err
		}
		if w.mapping.value != nil {
			w.device = card
		}
	}
	return nil
}

// divide gives the cores the rest of a weight that the card updates only part of. The moments follow the cut.
func (w *weight) divide() error {
	rest := 0
	if w.mapping.value != nil {
		rest = (len(w.data) - w.mapping.bytes) / w.typ.DType.Size()
	}
	if rest != w.typ.Len()-w.part().Len() {
		var tail *weight
		if rest > 0 {
			tail = &weight{typ: graph.Type{DType: w.typ.DType, Shape: graph.Shape{rest}}}
		}
		var tails []*resident.Result
		if w.rest != nil {
			tails = w.rest.moments
		}
		heads, tails, err := resident.Recut(w.moments, tails, w.typ.Len()-rest)
		if err != nil {
			return err
		}
		if w.moments, w.rest = heads, tail; tail != nil {
			tail.moments = tails
		}
	}
	if at := w.mapping.bytes; w.rest != nil {
		w.rest.operands = operands{device: w.device, data: w.data[at:], diff: w.diff[at:], clears: w.clears}
	}
	return nil
}

// deal takes the largest weights first. Their moments may fill half of the card's free memory, since machines may still need the rest.
func deal(weights []*weight, card gpu.Device, moments int) error {
	free, err := card.MemoryFree()
	if err != nil {
		return err
	}
	hostRate, cardRate := coreRate*float64(min(runtime.GOMAXPROCS(0), mostCores)), card.BusRate()/crossings
	due := int(hostDelay / (1/cardRate + 1/hostRate)) // the bytes that the card should yet take
	var open []*weight
	for _, w := range weights {
		due += int(float64(len(w.data))*cardRate/(cardRate+hostRate)) - w.mapping.bytes
		if w.mapping.card != nil && w.mapping.value == nil && !w.mapping.moved {
			open = append(open, w)
		}
	}
	slices.SortStableFunc(open, func(a, b *weight) int { return cmp.Compare(len(b.data), len(a.data)) })
	due = min(due, free/2/max(moments, 1))
	for _, w := range open {
		bytes := len(w.data)
		if bytes-due >= fewestMapped {
			bytes = due / cutBytes * cutBytes
		}
		if bytes < fewestMapped {
			break
		}
		if err := w.mapping.open(bytes); err != nil {
			return err
		}
		due -= w.mapping.bytes
	}
	return nil
}
