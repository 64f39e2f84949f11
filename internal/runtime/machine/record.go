package machine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"weak"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

const (
	// A run takes over the memory for the last one's copied inputs, which fails that one's unread handles,
	// if it has more than mostKept bytes, or if the machine trains and has run keptInTraining times.
	mostKept, keptInTraining = 256 << 10, 8
	// mostSettled is the bytes of inputs that Close fetches from a device for the handles that outlive it.
	mostSettled = 32 << 20
	// A program that has read so many handles of one run is walking the graph, and gets up to mostWalked bytes of values at once.
	walking, mostWalked = 4, 256 << 20
)

// recorder is what a machine shares with the handles that it has given out. It does not lead to the machine.
// Its lock is never held while a claim is awaited, since a handle may be read inside any call.
type recorder struct {
	sync.Mutex
	settings *engine.Settings
	latest   *record
	asked    map[frontend.Ask]bool
	answers  []answer // that the machine has yet to learn of
	any      atomic.Bool
}

type answer struct {
	frontend.Ask
	value G.Value
}

// record is all that it takes to compute the values that a run did not deliver. It is a resident.Deferred.
type record struct {
	*recorder
	origin    *frontend.Origin
	inputs    []*frontend.Input
	snapshots []snapshot
	buffer    []byte           // of their copies
	card      *engine.Compiled // the plan that ran, while its device still has inputs of this run
	random    philox.State
	lost      bool

	asks    []frontend.Ask
	handles []G.Value
	values  map[int]G.Value // those that have been computed
}

// Type implements resident.Deferred.
func (r *record) Type(i int) (tensor.Dtype, tensor.Shape) {
	dtype, _ := gvalue.NodeDtype(r.asks[i].Node)
	return dtype, slices.Clone(r.origin.ShapeOf(r.asks[i].Node))
}

// Compute implements resident.Deferred.
func (r *record) Compute(i int) (G.Value, error) {
	r.Lock()
	defer r.Unlock()
	a := r.asks[i]
	var err error
	if r.values[i] == nil && (len(r.values) < walking || !r.origin.IsForward(a) || r.compute(r.forwardFrom(i)) != nil) {
		err = r.compute([]int{i})
	}
	if (err == nil || errors.Is(err, resident.ErrOverwritten)) && !r.asked[a] {
		if r.asked == nil {
			r.asked = map[frontend.Ask]bool{}
		}
		r.asked[a] = true
		r.origin.Note(a)
		r.answers = append(r.answers, answer{a, r.values[i]})
		r.any.Store(true)
	}
	if err != nil {
		return nil, fmt.Errorf("node %q is computed when it is first read, which failed: %w. Read it straight after the run, or give it to gorgonia.Read",
			frontend.Name(a.Node), err)
	}
	return r.values[i], nil
}

// forwardFrom lists i, and the other values of the forward pass that are yet to be computed.
func (r *record) forwardFrom(i int) []int {
	indices, bytes := []int{i}, 0
	for j, a := range r.asks {
		if t, _ := gvalue.NodeType(a.Node); j != i && r.values[j] == nil && r.origin.IsForward(a) && bytes+t.Len()*t.DType.Size() <= mostWalked {
			indices, bytes = append(indices, j), bytes+t.Len()*t.DType.Size()
		}
	}
	return indices
}

func (r *record) compute(indices []int) (err error) {
	if r.lost {
		return fmt.Errorf("what its run read is gone: %w", resident.ErrOverwritten)
	}
	imported, err := r.origin.Replay(lists.Map(indices, func(i int) frontend.Ask { return r.asks[i] }))
	if err != nil {
		return err
	}
	operands := make([]operand, len(imported.Inputs))
	for i, in := range imported.Inputs {
		if operands[i], err = r.operand(in); err != nil {
			return fmt.Errorf("input %q: %w", in.Name, err)
		}
		if t := operands[i].tensor; t != nil {
			defer func() { err = errors.Join(err, t.Return()) }()
		}
	}
	p, err := newReplay(imported, r.settings, operands)
	if err != nil {
		return err
	}
	if err := errors.Join(p.run(r.random), p.Close()); err != nil {
		return err
	}
	if r.values == nil {
		r.values = map[int]G.Value{}
	}
	for k, i := range indices {
		r.values[i] = p.Outputs[k].Value(p.results[k])
	}
	return nil
}

func (r *record) operand(in *frontend.Input) (o operand, err error) {
	i := slices.IndexFunc(r.inputs, in.Same)
	if i < 0 { // the run did not need it
		if err = resident.Home(in.Value()); err == nil {
			o.data, err = in.Data()
		}
		return o, err
	}
	if s := &r.snapshots[i]; s.copied == nil && s.tensor != nil && s.tensor.Borrow(s.version) {
		return operand{tensor: s.tensor}, nil
	}
	o.data, err = r.snapshots[i].get(in, r.card, i)
	return o, err
}

// leaveCard comes before the plan that ran runs again, or is freed.
func (r *record) leaveCard() {
	if r != nil && r.card != nil {
		r.Lock()
		defer r.Unlock()
		r.card = nil
	}
}

func (r *record) lose() {
	if r != nil {
		r.Lock()
		defer r.Unlock()
		r.lost = true
	}
}

// settle comes before a machine frees its memory. It fetches what only a device has, the smallest first, as far as that is cheap.
// It reads the program's memory only during a call, when no one is writing it.
func (r *record) settle(inCall bool) {
	if r == nil {
		return
	}
	r.Lock()
	defer r.Unlock()
	var away []int
	for i := range r.snapshots {
		if s := &r.snapshots[i]; s.copied == nil && (s.tensor != nil || s.onCard && (!inCall || !s.summed || checksum(s.data) != s.sum)) {
			away = append(away, i)
		}
	}
	bytes := func(i int) int { return r.inputs[i].Type.Len() * r.inputs[i].Type.DType.Size() }
	slices.SortFunc(away, func(i, j int) int { return cmp.Compare(bytes(i), bytes(j)) })
	budget := mostSettled
	for _, i := range away {
		s := &r.snapshots[i]
		if budget -= bytes(i); budget >= 0 {
			if t, err := s.get(r.inputs[i], r.card, i); err == nil { // else a handle that needs it will say so
				s.copied = t.Bytes
			}
		} else if inCall && s.tensor != nil && s.tensor.Version() == s.version && !s.tensor.Ahead() {
			s.data = s.tensor.Host()
			s.sum, s.summed = checksum(s.data), true
		}
		s.contents = contents{}
	}
	r.card = nil
}

// settleWhenDropped returns what does so for a machine that is never closed, or nil if it keeps nothing on a device.
func (m *Machine) settleWhenDropped() func() {
	if _, onCard := m.config.Device.(gpu.Device); !onCard && len(m.inputs) == 0 {
		return nil
	}
	shared := weak.Make(m.recorder)
	return func() {
		if r := shared.Value(); r != nil {
			r.Lock()
			latest := r.latest
			r.Unlock()
			latest.settle(false)
		}
	}
}

// record follows a run of p, before its results overwrite any input.
func (m *Machine) record(p *program) {
	if m.deferred == nil && m.config.World == nil && m.config.foreign == nil { // no rank can compute alone, and no one knows what a device pointer held
		m.deferred = m.source.Undelivered(p.programs()...)
	}
	if len(m.deferred) == 0 {
		m.last = nil
		return
	}
	m.recorder.Lock()
	defer m.recorder.Unlock()
	r, first := p.record, p.record == nil
	if first || m.config.KeepsRuns {
		r = &record{recorder: m.recorder, origin: p.Origin, inputs: p.Inputs, asks: m.deferred, snapshots: make([]snapshot, len(p.Inputs))}
		if !first {
			copy(r.snapshots, p.record.snapshots)
		}
	}
	if last := m.last; last != nil && last != r && (len(last.buffer) > mostKept || p.learns && m.records >= keptInTraining) {
		r.buffer, last.buffer, last.lost = last.buffer, nil, true
	}
	m.last, p.record, r.random, r.lost = r, r, m.config.Random, false
	m.records, m.recorder.latest = m.records+1, r
	clear(r.values)
	for i := range r.snapshots {
		if s := &r.snapshots[i]; p.snapshot(s, i, first) != nil { // the plan does not read it, or the run would have failed
			*s = snapshot{}
		} else if s.onCard {
			r.card = p.Compiled
		}
	}
	r.buffer = copyAll(r.snapshots, r.buffer)
}

func (p *program) snapshot(s *snapshot, input int, first bool) error {
	data := p.read[input]
	if s.copied = nil; p.held[input] != nil {
		held := p.held[input]
		if data == nil {
			if err := held.Follow(p.Inputs[input]); err != nil {
				return err
			}
		}
		s.contents = contents{held.Tensor, held.Tensor.Version()}
		return nil
	}
	if data == nil {
		t, err := p.data(input)
		if err != nil {
			return err
		}
		data = t.Bytes
	}
	if s.take(data, p.changes[input], p.keeps(input), first) {
		s.copied = data
	}
	return nil
}

// keeps reports whether the card has a host input from one run to the next. A plan with host ops
// leads to the graph, so a record that the graph leads to would keep it from ever being collected.
func (p *program) keeps(input int) bool {
	if p.kept == nil {
		p.kept = lists.Tabulate(len(p.Inputs), func(i int) bool { return !p.Origin.RunsHostOps() && p.Keeps(i) })
	}
	return p.kept[input]
}

// cover binds a handle to each node that a run of p has delivered nothing to.
func (m *Machine) cover(p *program) {
	undisturbed := m.cleared && m.source.RanLast()
	if m.cleared = true; !undisturbed {
		m.source.Ran(p.programs()...)
	}
	r := m.last
	if r == nil {
		return
	}
	r.noteUpdates(p)
	if r.handles == nil {
		r.handles = resident.Defer(r, len(r.asks), func(i int) bool { return len(r.origin.ShapeOf(r.asks[i].Node)) == 0 })
	}
	// The nodes may have the handles of another plan, or the values of one of Gorgonia's machines.
	if end := len(r.asks) - 1; !undisturbed || r.asks[0].Bound() != r.handles[0] || r.asks[end].Bound() != r.handles[end] {
		for i, a := range r.asks {
			a.Bind(r.handles[i])
		}
	}
}

// noteUpdates follows the inputs that p has overwritten in place.
func (r *record) noteUpdates(p *program) {
	if !p.repeatable || len(p.updates) == 0 {
		return
	}
	r.Lock()
	defer r.Unlock()
	for _, input := range p.updates {
		r.snapshots[input].version = r.snapshots[input].tensor.Version()
	}
}

// findChanges marks the inputs that a step or the run itself is sure to overwrite.
func (p *program) findChanges() {
	evolves := p.evolving()
	p.learns = slices.ContainsFunc(p.Outputs, func(o *frontend.Output) bool { return o.Kind == frontend.GradientOutput })
	p.changes = lists.Map(p.Inputs, func(in *frontend.Input) bool { return in.Node == nil || evolves(in) })
}

// operand is an input of a replay: on the host, or else resident.
type operand struct {
	data   graph.Tensor
	tensor *resident.Tensor
}
