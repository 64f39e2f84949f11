package machine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// replay is a plan for values that a machine's own does not deliver.
type replay struct {
	*frontend.Program
	*engine.Compiled
	operands []operand
	results  [][]byte
}

// newReplay plans for operands that are resident where these are.
func newReplay(imported *frontend.Program, settings *engine.Settings, operands []operand) (_ *replay, err error) {
	s := *settings
	s.FP8, s.WatchNaN, s.WatchInf, s.Tuning = nil, false, false, nil // FP8's scales belong to the plan that ran
	sig := passes.Signature{Inputs: lists.Map(operands, func(o operand) plan.Param { return plan.Param{Resident: o.tensor != nil, Invariant: o.tensor != nil} })}
	r := &replay{Program: imported, operands: operands, results: make([][]byte, len(imported.Outputs))}
	if r.Compiled, err = engine.Obtain(imported.Graph, &s, sig.For(imported.Graph), nil); err != nil {
		return nil, err
	}
	r.Version = func(i int) uint64 { return r.operands[i].tensor.Version() }
	return r, nil
}

func (r *replay) run(random philox.State) error {
	return r.Run(func(role engine.Role, b *plan.Buffer) (host []byte, memory target.Memory, err error) {
		switch i := role.Index; {
		case role.Output:
			r.results[i] = r.Outputs[i].Alloc()
			host = r.results[i]
		case b.Resident:
			memory, err = r.operands[i].tensor.On(r.Device(role), b.DType, b.Padding)
		default:
			host = r.operands[i].data.Bytes
		}
		return host, memory, err
	}, random)
}

// programs lists the imports whose outputs a run of p delivers.
func (p *program) programs() []*frontend.Program {
	if p.aside == nil {
		return []*frontend.Program{p.Program}
	}
	return []*frontend.Program{p.Program, p.aside.Program}
}

// learn makes runs deliver what the program has asked for since the last.
func (m *Machine) learn() error {
	asks := m.expected
	if m.expected = nil; m.recorder.any.Swap(false) {
		m.recorder.Lock()
		answers := m.recorder.answers
		m.recorder.answers = nil
		m.recorder.Unlock()
		for _, a := range answers {
			asks = append(asks, m.source.Follow(a.Ask, a.value)...)
		}
	}
	if len(asks) == 0 || m.config.World != nil {
		return nil
	}
	var wanted []frontend.Ask
	for _, a := range m.source.Undelivered(m.current.Program) {
		if slices.Contains(asks, a) {
			wanted = append(wanted, a)
		}
	}
	for _, a := range asks { // the sum of a computed node's gradients has no handle
		if a.Gradient && m.source.Sums(a.Node) {
			wanted = append(wanted, a)
		}
	}
	var fresh []frontend.Ask
	for _, a := range wanted {
		if !slices.Contains(m.merged, a) && !slices.Contains(m.apart, a) && !slices.Contains(fresh, a) {
			fresh = append(fresh, a)
		}
	}
	if len(fresh) == 0 {
		return nil
	}
	if err := m.widen(fresh); err != nil {
		m.expected = asks
		return err
	}
	return nil
}

// widen adds outputs to the machine's plans. If that would cost a fusion, a second plan computes them.
func (m *Machine) widen(asks []frontend.Ask) error {
	narrow, err := m.choose()
	if err != nil {
		return err
	}
	m.last.leaveCard()
	m.deferred, m.cleared = nil, false
	m.source.Deliver(slices.Concat(m.merged, asks))
	if err := m.programs.Close(); err != nil {
		return err
	}
	if wide, err := m.choose(); err == nil && wide.fusions() >= narrow.fusions() {
		m.merged = append(m.merged, asks...)
		return nil
	}
	m.source.Deliver(m.merged)
	m.apart = append(m.apart, asks...)
	return m.programs.Close()
}

func (p *program) fusions() (count int) {
	for _, r := range p.Remarks {
		if r.Kind == passes.Fused {
			count++
		}
	}
	return count
}

// recorded is execute, along with all that the values which p does not deliver need.
func (m *Machine) recorded(p *program, execute func(*program) error) error {
	// The second plan goes first, before p overwrites any input, unless it takes the results of p's host ops.
	asideLast := p.Origin.RunsHostOps()
	switch {
	case !asideLast:
		if err := m.runAside(p); err != nil {
			return err
		}
	case len(m.apart) > 0 && !p.repeatable:
		return fmt.Errorf("node %q lies inside a fusion, in a graph with a host op and a resident state: give it to gorgonia.Read", frontend.Name(m.apart[0].Node))
	default:
		m.last.lose()
	}
	m.last.leaveCard()
	return m.atomically(p, func(p *program) (err error) {
		if err = execute(p); err == nil && asideLast {
			err = m.runAside(p)
		}
		if err == nil {
			m.record(p)
		}
		return err
	})
}

// runAside computes the values that p cannot deliver.
func (m *Machine) runAside(p *program) (err error) {
	if len(m.apart) == 0 {
		return nil
	}
	var imported *frontend.Program
	if p.aside != nil {
		imported = p.aside.Program
	} else if imported, err = p.Origin.Replay(m.apart); err != nil {
		return err
	}
	operands := make([]operand, len(imported.Inputs))
	for i, in := range imported.Inputs {
		if held := m.inputs[in.Node]; held != nil {
			err = held.Follow(in)
			operands[i].tensor = held.Tensor
		} else if err = resident.Home(in.Value()); err == nil {
			operands[i].data, err = in.Data()
		}
		if err != nil {
			return err
		}
	}
	if p.aside == nil {
		if p.aside, err = newReplay(imported, &m.config.Settings, operands); err != nil {
			return err
		}
	}
	p.aside.operands = operands
	defer clear(operands)
	return p.aside.run(m.config.Random)
}

func (r *replay) deliver() (err error) {
	for i := 0; r != nil && i < len(r.Outputs); i++ {
		err = errors.Join(err, r.Outputs[i].Deliver(r.results[i]))
	}
	return err
}
