package fusegraph

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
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
	fedBack  []feedback           // those that the program was seen to make
	renewed  G.Nodes              // outputs that it has taken over from other machines
	fused    map[*G.Node]bool     // those that it could not

	adviser adviser

	client   *resident.Client
	resident map[*G.Node]bool
	inputs   map[*G.Node]*resident.Input // the resident ones
	results  map[resultKey]*kept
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
	// A card's arithmetic differs from the host's in the last bit, and its share of a step depends on free memory, which ranks do not share.
	if card, ok := m.config.Device.(gpu.Device); ok && !m.config.Deterministic && m.config.World == nil {
		m.client.Train(card)
	}
	m.client.Lock(resident.Using)
	m.client.Watch()
	// A plan that waits for an input's value may be far from the one that will run.
	waits := slices.ContainsFunc(m.current.Guards, m.current.unbound)
	m.client.Unlock()
	if !waits {
		if err := m.current.Load(); err != nil {
			return nil, errors.Join(failure(err), m.Close())
		}
	}
	// Closing a mesh takes all its ranks, and other code may still be using a device pointer.
	if m.config.World == nil && m.config.foreign == nil {
		m.client.ReleaseWhenDropped()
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
	m := &Machine{
		config: c, client: resident.NewClient(g), resident: map[*G.Node]bool{}, inputs: map[*G.Node]*resident.Input{},
		results: map[resultKey]*kept{}, fetched: map[*G.Node]graph.Tensor{}, fused: map[*G.Node]bool{},
	}
	m.client.Lock(resident.Using)
	defer m.client.Unlock()
	if m.source, err = frontend.Open(g, c.source); err != nil {
		return nil, err
	}
	if c.World != nil {
		c.World.Hold()
	}
	if err = errors.Join(m.checkShardings(), c.settleFP8(m.source), m.enrol()); err == nil {
		key := planKey{state: m.source.State()}
		m.current, err = m.programs.Get(key, nil, func() (*program, error) { return m.compile(key, nil) })
	}
	if err == nil {
		err = c.checkPrecision(m.current.Program.Graph)
	}
	if err != nil {
		return nil, errors.Join(err, m.free())
	}
	for _, out := range m.current.Outputs {
		if out.Kind == frontend.UpdateOutput {
			m.client.Inputs[slices.IndexFunc(m.client.Inputs, func(in resident.Input) bool { return in.Node == out.Node })].Written = true
		}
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

// locked runs f as the machine's only caller, with a claim on its graph and its inputs.
func (m *Machine) locked(access resident.Access, f func() error) error {
	if m == nil {
		return failure(errClosed)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.source == nil {
		return failure(errClosed)
	}
	m.client.Lock(access)
	defer m.client.Unlock()
	m.config.limitWaits()
	return failure(f())
}

// RunAll runs the graph once. It needs no Reset between runs. If it fails, no
// value or gradient has changed.
func (m *Machine) RunAll() error {
	return m.locked(resident.Using, func() error {
		return m.run(func(p *program) error { return p.Run(p.bind, m.config.random) })
	})
}

// run hands the right plan to execute, and delivers its results.
func (m *Machine) run(execute func(*program) error) error {
	defer clear(m.fetched)
	m.adviser.start()
	p, err := m.choose()
	if err != nil {
		return err
	}
	m.current = p
	p = m.renew(p)
	m.current = p
	if err := m.compareInputs(p); err != nil {
		return err
	}
	if err := p.run(execute); err != nil {
		return err
	}
	m.source.Ran(p.Program)
	m.adviser.finish(p, m.config.Device)
	m.config.random.Run++
	return nil
}

// Reset does nothing: every RunAll starts afresh. It completes gorgonia.VM.
func (m *Machine) Reset() {}

// Let binds an input to a tensor or a number. It has the signature of the TapeMachine's Let.
// The next run sees a resident tensor as it is now, even if it was bound already.
func (m *Machine) Let(n *G.Node, value any) error {
	err := m.locked(resident.Using, func() error {
		if n == nil || value == nil || !m.source.Has(n) {
			return errors.New("cannot Let: want a node of the machine's graph, and a value")
		}
		return G.Let(n, value)
	})
	if err != nil || !resident.Any() {
		return err
	}
	// The first claim was on the old tensor.
	return m.locked(resident.Using, func() error { return resident.Given(n) })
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

// Close brings resident values home, as Download does, and frees the machine's memory.
// Closing twice is harmless. A machine that is dropped is closed when it is collected.
func (m *Machine) Close() error {
	err := m.locked(resident.Bringing, func() error {
		errs := []error{m.client.Close()}
		for i, out := range m.current.Outputs {
			if k := m.current.results[i]; k != nil {
				errs = append(errs, k.download(out, false))
			}
		}
		return errors.Join(append(errs, m.free())...)
	})
	if errors.Is(err, errClosed) {
		return nil
	}
	return err
}

// free releases all that the machine has on devices.
func (m *Machine) free() error {
	errs := []error{m.programs.Close(), m.client.Release()}
	if m.config.World != nil {
		errs = append(errs, m.config.World.Release())
	}
	m.source.Close()
	m.source, m.inputs, m.results = nil, nil, nil
	return errors.Join(errs...)
}
