package tests

import (
	"bytes"
	"encoding/gob"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

var sequences = flag.Int("sequences", 50, "the random sequences of calls that TestOwnershipFollowsAPlainModel tries")

// The model is a few 2 × 2 matrices of small integers in plain memory, so that every result is exact.
type (
	matrix [4]float64
	// block is some memory that weights are bound to.
	block struct {
		backing []float32
		want    matrix
		// unannounced is set after a write that a run need not see before an Upload.
		unannounced bool
		moved       bool // by a solver of ours
	}
	// learnable is a node, with its header on a block.
	learnable struct {
		*G.Node
		*block
		transposed bool
		grad       *matrix // nil before the first run
		summed     bool
		// product is its part of the loss, which no run delivers unasked.
		product *G.Node
		ran     *matrix // what the last run made of that, if it is known
	}
	// trainee is a graph whose loss is the sum of (a + b) ⊙ x, with the rows of x in the order of ids.
	trainee struct {
		*net
		weights  [2]*learnable
		x, loss  *G.Node
		ids      []int
		machines []*opened
		solver   *fusegraph.Solver
		moved    bool // it has taken a step
	}
	opened struct {
		*fusegraph.Machine
		resident    G.Nodes
		accumulates bool
	}
	world struct {
		*testing.T
		*rand.Rand
		device   fusegraph.Option
		blocks   []*block
		programs []*trainee
		history  []string
	}
)

// at is where the block has the learnable's element i.
func (l *learnable) at(i int) int {
	if l.transposed {
		return i%2*2 + i/2
	}
	return i
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatalf("after %q: %v", w.history, err)
	}
}

func (w *world) expect(what string, got, want float64) {
	w.Helper()
	if got != want {
		w.Fatalf("after %q: %s is %v, want %v", w.history, what, got, want)
	}
}

// bind gives l a new header on any block.
func (w *world) bind(l *learnable) {
	l.block, l.transposed = w.blocks[w.IntN(len(w.blocks))], w.IntN(4) == 0
	header := tensor.New(tensor.WithBacking(l.backing), tensor.WithShape(2, 2))
	if l.transposed {
		w.must(header.T())
	}
	w.must(G.Let(l.Node, header))
}

func (w *world) newProgram() *trainee {
	p := &trainee{net: newNet(tensor.Float32), ids: []int{0, 1}, solver: fusegraph.NewVanillaSolver(G.WithLearnRate(1))}
	for i, name := range []string{"a", "b"} {
		p.weights[i] = &learnable{Node: p.unbound(name, 2, 2)}
		w.bind(p.weights[i])
	}
	p.x = p.input(list{1}, 2, 2)
	rows := must(G.ByIndices(p.x, G.NodeFromAny(p.ExprGraph, tensor.New(tensor.WithBacking(p.ids)), G.WithName("ids")), 0))
	a, b := p.weights[0].Node, p.weights[1].Node
	p.weights[0].product, p.weights[1].product = must(G.HadamardProd(a, rows)), must(G.HadamardProd(b, rows))
	p.loss = must(G.Add(must(G.Sum(p.weights[0].product)), must(G.Sum(p.weights[1].product))))
	differentiate(w.T, p.loss, a, b)
	return p
}

func (w *world) open(p *trainee, resident ...*G.Node) {
	m := &opened{accumulates: w.IntN(2) == 0}
	for _, n := range (G.Nodes{p.weights[0].Node, p.weights[1].Node, p.x, p.loss}) {
		if w.IntN(3) > 0 || slices.Contains(resident, n) {
			m.resident = append(m.resident, n)
		}
	}
	opts := []fusegraph.Option{[]fusegraph.Option{w.device, w.device, onCPU}[w.IntN(3)], fusegraph.WithResident(m.resident...), fusegraph.EvalMode()}
	if m.accumulates {
		opts[2] = fusegraph.BindDualValues()
	}
	m.Machine, p.machines = machine(w.T, p.ExprGraph, opts...), append(p.machines, m)
}

func (p *trainee) lossAt(x matrix) (loss float64) {
	for _, l := range p.weights {
		for i := range x {
			loss += l.want[l.at(i)] * x[i]
		}
	}
	return loss
}

func (w *world) run(p *trainee, m *opened) {
	var x matrix
	for i := range x {
		x[i] = float64(w.IntN(5) - 2)
	}
	if w.IntN(2) == 0 {
		w.must(G.Let(p.x, p.value(x[:], 2, 2)))
	} else {
		refilled := p.x.Value().(*tensor.Dense)
		w.must(tensor.Copy(refilled, p.value(x[:], 2, 2)))
		w.must(m.Let(p.x, refilled))
	}
	w.must(m.RunAll())
	if !p.weights[0].unannounced && !p.weights[1].unannounced {
		w.expect("the loss", floats(w.T, p.loss.Value())[0], p.lossAt(x))
	}
	training := slices.ContainsFunc(p.machines, func(m *opened) bool { return m.accumulates })
	for _, l := range p.weights {
		if l.ran = nil; !l.unannounced {
			l.ran = new(x)
			for i := range x {
				l.ran[i] *= l.want[l.at(i)]
			}
		}
		switch {
		case l.summed && m.accumulates:
			for i := range x {
				l.grad[i] += x[i]
			}
		case !l.summed || !training:
			l.grad, l.summed = new(x), m.accumulates
		}
	}
}

func (w *world) step(p *trainee, solver G.Solver, weights ...*learnable) {
	var model []G.ValueGrad
	for _, l := range weights {
		if model = append(model, l.Node); l.unannounced {
			w.must(p.machines[0].Let(l.Node, l.Value()))
			l.unannounced = false
		}
	}
	if weights[0].grad == nil {
		wantError(w.T, p.solver.Step(model), "no gradient")
		return
	}
	w.must(solver.Step(model))
	for _, l := range weights {
		for i, g := range l.grad {
			l.want[l.at(i)] -= g
		}
		if *l.grad = (matrix{}); solver == p.solver {
			l.moved, p.moved = true, true
		}
	}
}

// stockStep runs, and then steps with one of Gorgonia's solvers. Only after a step of ours may that need a Download.
func (w *world) stockStep(p *trainee, m *opened, l *learnable) {
	if l.transposed { // package tensor would pair the wrong elements
		return
	}
	if l.moved || p.moved {
		w.open(p, l.Node)
		m = p.machines[len(p.machines)-1]
	}
	if w.run(p, m); l.moved || p.moved {
		w.must(m.Download(l.Node))
	}
	w.step(p, []G.Solver{G.NewVanillaSolver(G.WithLearnRate(1)), G.NewMomentum(G.WithLearnRate(1))}[w.IntN(2)], l)
	w.must(m.Let(l.Node, l.Value())) // for the machines that have it resident, if m has not
}

func (w *world) read(l *learnable, v G.Value) {
	for i := range l.want {
		got, err := v.(tensor.Tensor).At(i/2, i%2)
		w.must(err)
		w.expect(fmt.Sprint("element ", i, " of ", l.Name()), float64(got.(float32)), l.want[l.at(i)])
	}
}

func (w *world) readGradient(l *learnable) {
	for i := 0; l.grad != nil && i < len(l.grad); i++ {
		w.expect(fmt.Sprint("element ", i, " of the gradient of ", l.Name()), gradient(w.T, l.Node)[i], l.grad[i])
	}
}

// readProduct may find that what the run read is gone, but never another value.
func (w *world) readProduct(l *learnable) {
	for i := 0; l.ran != nil && i < len(l.ran); i++ {
		got, err := l.product.Value().(tensor.Tensor).At(i/2, i%2)
		if err != nil {
			wantError(w.T, err, "overwritten")
			return
		}
		w.expect(fmt.Sprint("element ", i, " of the product of ", l.Name()), float64(got.(float32)), l.ran[i])
	}
}

func (w *world) write(l *learnable, v G.Value) {
	i, x := w.IntN(4), w.IntN(3)
	w.must(v.(tensor.Tensor).SetAt(float32(x), i/2, i%2))
	l.want[l.at(i)] = float64(x)
}

// race trains p while other goroutines open, run and close machines on a graph of their own.
// Each must see the weights as they are between two steps.
func (w *world) race(p *trainee, m *opened) {
	losses, ones := list{p.lossAt(matrix{1, 1, 1, 1})}, matrix{1, 1, 1, 1}
	var seen [2]list
	var errs [2]error
	var wg sync.WaitGroup
	for i := range seen {
		n := newNet(tensor.Float32)
		a, b := G.NodeFromAny(n.ExprGraph, p.weights[0].Value(), G.WithName("a")), G.NodeFromAny(n.ExprGraph, p.weights[1].Value(), G.WithName("b"))
		total, kept := must(G.Sum(must(G.Add(a, b)))), G.Nodes{a, b}[:w.IntN(3)]
		wg.Go(func() {
			for range 3 {
				eval, err := fusegraph.NewMachine(n.ExprGraph, w.device, fusegraph.WithResident(kept...))
				if errs[i] = errors.Join(errs[i], err, eval.RunAll(), eval.Download(), eval.Close()); errs[i] == nil {
					seen[i] = append(seen[i], float64(total.Value().Data().(float32)))
				}
			}
		})
	}
	defer wg.Wait()
	for range 12 {
		w.run(p, m)
		w.step(p, p.solver, p.weights[:]...)
		losses = append(losses, p.lossAt(ones))
	}
	wg.Wait()
	w.must(errors.Join(errs[:]...))
	for _, total := range slices.Concat(seen[:]...) {
		if !slices.Contains(losses, total) {
			w.Fatalf("after %q: a machine saw weights that add up to %v, and whole steps give %v", w.history, total, losses)
		}
	}
}

// act makes one random call.
func (w *world) act() {
	p := w.programs[w.IntN(len(w.programs))]
	m, l := p.machines[w.IntN(len(p.machines))], p.weights[w.IntN(2)]
	resident := slices.Contains(m.resident, l.Node)
	names := []string{"run", "run", "run", "step", "step", "step one", "stock step", "stock step", "fail", "read", "product", "gradient", "gradient", "edit gradient", "encode", "write", "retain", "let", "upload", "download", "open", "close", "race"}
	name := names[w.IntN(len(names))]
	w.history = append(w.history, fmt.Sprint(name, " ", slices.Index(w.programs, p), slices.Index(p.machines, m), " ", l.Name()))
	switch name {
	case "run":
		w.run(p, m)
	case "step":
		w.step(p, p.solver, p.weights[:]...)
	case "step one":
		w.step(p, p.solver, l)
	case "stock step":
		w.stockStep(p, m, l)
	case "fail":
		p.ids[1] = 7
		wantError(w.T, m.RunAll(), "index 7")
		p.ids[1] = 1
	case "read":
		w.read(l, l.Value())
	case "product":
		w.readProduct(l)
	case "gradient":
		w.readGradient(l)
	case "edit gradient":
		if l.grad != nil {
			grad, err := l.Grad()
			w.must(err)
			if i, x := w.IntN(5), w.IntN(3); i == len(l.grad) {
				grad.(tensor.Tensor).Zero()
				*l.grad = matrix{}
			} else {
				grad.Data().([]float32)[i], l.grad[i] = float32(x), float64(x)
			}
		}
	case "encode":
		var saved bytes.Buffer
		restored := new(tensor.Dense)
		w.must(errors.Join(gob.NewEncoder(&saved).Encode(l.Value()), gob.NewDecoder(&saved).Decode(restored)))
		w.read(l, restored)
	case "write":
		w.write(l, l.Value())
		w.must(m.Let(l.Node, l.Value()))
		l.unannounced = false
	case "retain":
		i, x := w.IntN(4), w.IntN(3)
		l.backing[i], l.want[i], l.unannounced = float32(x), float64(x), true
	case "let":
		w.bind(l)
		w.run(p, m)
	case "upload":
		w.must(m.Upload())
		l.unannounced = l.unannounced && !resident
	case "download":
		if resident {
			w.must(m.Download(l.Node))
			w.read(l, l.Value().(*tensor.Dense))
			w.write(l, l.Value())
			w.readGradient(l)
		}
	case "open":
		w.open(p)
	case "close":
		w.must(m.Close())
		if p.machines = slices.DeleteFunc(p.machines, func(other *opened) bool { return other == m }); len(p.machines) == 0 {
			w.open(p)
		}
	case "race":
		if !p.weights[0].unannounced && !p.weights[1].unannounced {
			w.race(p, m)
		}
	}
}

func TestOwnershipFollowsAPlainModel(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for seed := range *sequences {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				w := &world{T: t, Rand: rand.New(rand.NewPCG(uint64(seed), 0)), device: device}
				for range 3 {
					w.blocks = append(w.blocks, &block{backing: make([]float32, 4)})
				}
				for range 2 {
					p := w.newProgram()
					w.programs = append(w.programs, p)
					w.open(p)
				}
				for range 40 {
					w.act()
				}
				for _, p := range w.programs {
					for _, m := range p.machines {
						w.must(m.Close())
					}
					w.must(p.solver.Close())
				}
				for _, b := range w.blocks {
					for i, x := range b.backing {
						w.expect("an element at the end", float64(x), b.want[i])
					}
				}
			})
		}
	})
}
