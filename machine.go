package fusegraph

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/frontend"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/engine"
	"github.com/fusegraph/fusegraph/internal/resident"
)

// Machine runs a Gorgonia graph on fused kernels. It is a gorgonia.VM. Its
// methods may be called from any goroutine, and run one at a time.
type Machine struct {
	mu       sync.Mutex
	config   *config
	source   *frontend.Source // nil once closed
	programs engine.Cache[planKey, *program]
	current  *program             // the one that ran last, or would run first
	compared map[*G.Node]contents // the inputs that the ranks of its mesh have found equal

	fedBack []feedback // those that the program was seen to make
	inputs  map[*G.Node]*residentInput
	results map[resultKey]*resident.Result
	// fetched holds the guarded inputs of the run under way. Reading a view or a device pointer costs a copy.
	fetched map[*G.Node]graph.Tensor
}

var _ G.VM = (*Machine)(nil)

var errClosed = errors.New("the machine is closed, or was not made by NewMachine")

// failure marks an error as this package's.
func failure(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("fusegraph: %w", err)
}

// NewMachine compiles g. Inputs may be bound later, with gorgonia.Let. The graph
// is read now: nodes that are added afterwards do not run.
func NewMachine(g *G.ExprGraph, opts ...Option) (*Machine, error) {
	m, err := open(callMachine, g, opts)
	if err != nil {
		return nil, failure(err)
	}
	if err := m.join(); err != nil {
		return nil, errors.Join(failure(err), m.Close())
	}
	// A plan that waits for an input's value may be far from the one that will run.
	if !slices.ContainsFunc(m.current.Guards, m.current.unbound) {
		if err := m.current.Load(); err != nil {
			return nil, errors.Join(failure(err), m.Close())
		}
	}
	return m, nil
}

// open plans g, and leaves the device alone.
func open(to call, g *G.ExprGraph, opts []Option) (*Machine, error) {
	if g == nil {
		return nil, errors.New("the graph is nil")
	}
	c, err := configure(to, opts)
	if err != nil {
		return nil, err
	}
	m := &Machine{config: c, inputs: map[*G.Node]*residentInput{}, results: map[resultKey]*resident.Result{}, fetched: map[*G.Node]graph.Tensor{}}
	if m.source, err = frontend.Open(g, c.source); err != nil {
		return nil, err
	}
	if c.World != nil {
		c.World.Hold()
	}
	err = errors.Join(m.checkShardings(), c.settleFP8(m.source))
	for _, n := range c.resident {
		if !m.source.Has(n) {
			err = fmt.Errorf("WithResident: node %q belongs to another graph", frontend.Name(n))
		} else if n.Op() == nil && (!n.IsScalar() || n.Deriv() == nil) {
			// Gorgonia gives no way to withhold a scalar's gradient from its solvers, so that stays on the host.
			m.inputs[n] = &residentInput{}
		}
	}
	if err == nil {
		key := planKey{state: m.source.State()}
		m.current, err = m.programs.Get(key, nil, func() (*program, error) { return m.compile(key, nil) })
	}
	if err == nil {
		err = c.checkPrecision(m.current.Program.Graph)
	}
	if err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (c *config) checkPrecision(g *graph.Graph) error {
	single := func(n *graph.Node) bool { return n.Out[0].DType == graph.F32 }
	if c.precision != Native && len(g.Nodes) > 0 && !slices.ContainsFunc(g.Nodes, single) {
		return fmt.Errorf("WithPrecision(%v) applies to float32 values, and the graph has none: build it in float32", c.precision)
	}
	return nil
}

// locked runs f as the machine's only caller.
func (m *Machine) locked(f func() error) error {
	if m == nil {
		return failure(errClosed)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.source == nil {
		return failure(errClosed)
	}
	m.config.limitWaits()
	return failure(f())
}

// RunAll runs the graph once. It needs no Reset between runs. If it fails, no
// value or gradient on the host has changed.
func (m *Machine) RunAll() error {
	return m.locked(func() error {
		return m.run(func(p *program) error { return p.Run(p.bind, m.config.random) })
	})
}

// run hands the right plan to execute, and delivers its results.
func (m *Machine) run(execute func(*program) error) error {
	defer clear(m.fetched)
	p, err := m.choose()
	if err != nil {
		return err
	}
	m.current = p
	if err := m.compareInputs(p); err != nil {
		return err
	}
	if err := p.run(execute); err != nil {
		return err
	}
	m.config.random.Run++
	return nil
}

// Reset does nothing: every RunAll starts afresh. It completes gorgonia.VM.
func (m *Machine) Reset() {}

// Let binds an input to a tensor or a number. It has the signature of the TapeMachine's Let.
func (m *Machine) Let(n *G.Node, value any) error {
	return m.locked(func() error {
		if n == nil || value == nil || !m.source.Has(n) {
			return errors.New("cannot Let: want a node of the machine's graph, and a value")
		}
		return G.Let(n, value)
	})
}

// Report describes the plan that ran last. Before the first run, it marks as
// pending what depends on an input that has no value yet.
func (m *Machine) Report() *Report {
	if m == nil || m.config == nil {
		return &Report{}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.report()
}

// Close brings home the weights that a [Solver] has changed on the device, and
// frees the machine's memory. Closing twice is harmless.
func (m *Machine) Close() error {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return failure(m.close())
}

func (m *Machine) close() error {
	if m.source == nil {
		return nil
	}
	m.config.limitWaits()
	errs := []error{m.programs.Close()}
	for _, n := range m.config.resident { // in an order that all ranks share
		if in := m.inputs[n]; in != nil {
			errs = append(errs, in.release())
		}
	}
	for _, r := range m.results {
		errs = append(errs, r.Release())
	}
	if m.config.World != nil {
		errs = append(errs, m.config.World.Release())
	}
	m.source.Close()
	m.source, m.inputs, m.results = nil, nil, nil
	return errors.Join(errs...)
}
