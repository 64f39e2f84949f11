package tests

import (
	"fmt"
	"sync"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// train returns the loss before each of its steps.
func train(t *testing.T, vm G.VM, solver G.Solver, loss *G.Node, weights G.Nodes, steps int) (losses list) {
	t.Helper()
	for range steps {
		check(t, vm.RunAll())
		losses = append(losses, floats(t, loss.Value())...)
		check(t, solver.Step(G.NodesToValueGrads(weights)))
		vm.Reset()
	}
	return losses
}

// regression is a small model of stock ops, with a matrix, a vector and a scalar to learn.
type regression struct {
	*net
	y, loss *G.Node
	weights G.Nodes
}

func newRegression(t *testing.T) regression {
	m := regression{net: newNet(tensor.Float64)}
	m.weights = G.Nodes{m.random(0.5, 3, 4), m.random(0.5, 1, 4), G.NewScalar(m.ExprGraph, m.dt, G.WithName("gain"), G.WithValue(1.5))}
	h := must(G.BroadcastAdd(must(G.Mul(m.random(1, 5, 3), m.weights[0])), m.weights[1], nil, []byte{0}))
	m.y = must(G.Mul(must(G.Tanh(h)), m.weights[2]))
	m.loss = must(G.Sum(must(G.Square(must(G.Sub(m.random(1, 5, 4), m.y))))))
	_, err := G.Grad(m.loss, m.weights...)
	check(t, err)
	return m
}

func (m regression) values(t *testing.T) (all list) {
	for _, w := range m.weights {
		all = append(all, floats(t, w.Value())...)
	}
	return all
}

// stockTraining returns the losses and the final weights that Gorgonia alone gives.
func stockTraining(t *testing.T, solver G.Solver, steps int) (losses, weights list) {
	m := newRegression(t)
	vm := G.NewTapeMachine(m.ExprGraph, G.BindDualValues(m.weights...))
	defer func() { check(t, vm.Close()) }()
	return train(t, vm, solver, m.loss, m.weights, steps), m.values(t)
}

func TestSolversHaveStockArithmetic(t *testing.T) {
	type options = []G.SolverOpt
	for name, pair := range map[string]func(options) (stock, ours G.Solver){
		"vanilla": func(o options) (_, _ G.Solver) { return G.NewVanillaSolver(o...), fusegraph.NewVanillaSolver(o...) },
		"rmsprop": func(o options) (_, _ G.Solver) { return G.NewRMSPropSolver(o...), fusegraph.NewRMSPropSolver(o...) },
		"adam":    func(o options) (_, _ G.Solver) { return G.NewAdamSolver(o...), fusegraph.NewAdamSolver(o...) },
	} {
		for i, opts := range []options{nil, {
			G.WithLearnRate(0.02), G.WithBatchSize(4), G.WithL1Reg(0.01), G.WithL2Reg(0.03), G.WithClip(0.4),
			G.WithBeta1(0.8), G.WithBeta2(0.9), G.WithRho(0.7), G.WithMomentum(0.6), G.WithEps(1e-4),
		}} {
			stock, _ := pair(opts)
			wantLosses, wantWeights := stockTraining(t, stock, 8)
			for _, resident := range []int{0, 2, 3} {
				t.Run(fmt.Sprint(name, i, " resident ", resident), func(t *testing.T) {
					eachDevice(t, func(t *testing.T, device fusegraph.Option) {
						m := newRegression(t)
						vm := machine(t, m.ExprGraph, device, fusegraph.BindDualValues(), fusegraph.WithResident(m.weights[:resident]...))
						_, ours := pair(opts)
						wantClose(t, "losses", train(t, vm, ours, m.loss, m.weights, 8), wantLosses, 1e-12)
						check(t, vm.Close())
						wantClose(t, "weights after Close", m.values(t), wantWeights, 1e-12)
					})
				})
			}
		}
	}
}

// With a gradient of constant sign, each early Adam step moves a weight by the learning rate.
func TestAdamWDecaysWeightsApartFromTheGradient(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float64)
		w := n.input(list{2, -4}, 2)
		loss := must(G.Sum(must(G.HadamardProd(w, n.input(list{3, -5}, 2)))))
		_, err := G.Grad(loss, w)
		check(t, err)
		vm, solver := machine(t, n.ExprGraph, device, fusegraph.WithResident(w)), fusegraph.NewAdamW(G.WithLearnRate(0.1), G.WithRho(0.5))
		train(t, vm, solver, loss, G.Nodes{w}, 1)
		solver.Set(G.WithLearnRate(0.2))
		train(t, vm, solver, loss, G.Nodes{w}, 1)
		check(t, vm.Download(w))
		wantClose(t, "w", floats(t, w.Value()), list{(2*0.95-0.1)*0.9 - 0.2, (-4*0.95+0.1)*0.9 + 0.2}, 1e-8)
	})
}

func TestTwentyStepsMatchTheTapeMachine(t *testing.T) {
	stock := newTransformer(tensor.Float64, tiny, true)
	var loss G.Value
	G.Read(stock.loss, &loss)
	tape := G.NewTapeMachine(stock.ExprGraph, G.BindDualValues(stock.weights...))
	want := train(t, tape, G.NewAdamSolver(G.WithLearnRate(0.01)), stock.loss, stock.weights, 20)
	check(t, tape.Close())
	if want[19] > want[0]/2 {
		t.Fatalf("the model does not learn: %v", want)
	}
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		m := newTransformer(tensor.Float64, tiny, true)
		vm := machine(t, m.ExprGraph, device, fusegraph.BindDualValues(m.weights...))
		for i, got := range train(t, vm, G.NewAdamSolver(G.WithLearnRate(0.01)), m.loss, m.weights, 20) {
			wantClose(t, fmt.Sprint("loss ", i), list{got}, want[i:i+1], 1e-9)
		}
	})
}

func TestBF16TrainingFollowsFloat32(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		curve := func(p fusegraph.Precision) list {
			m := newTransformer(tensor.Float32, hopper, true)
			vm := machine(t, m.ExprGraph, device, fusegraph.WithSeed(1), fusegraph.WithPrecision(p), fusegraph.WithResident(m.weights...))
			return train(t, vm, fusegraph.NewAdamSolver(G.WithLearnRate(0.003)), m.loss, m.weights, 30)
		}
		want, got := curve(fusegraph.Native), curve(fusegraph.BF16)
		t.Logf("float32 %.4f to %.4f, BF16 %.4f to %.4f", want[0], want[29], got[0], got[29])
		if want[29] > want[0]/4 {
			t.Errorf("the model does not learn: %v", want)
		}
		for i := range want {
			wantClose(t, fmt.Sprint("loss ", i), got[i:i+1], want[i:i+1], 0.01)
		}
	})
}

func TestResidentGradientsAccumulate(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		once := newRegression(t)
		runOnce(t, once.ExprGraph, device)
		m := newRegression(t)
		w := m.weights[0]
		vm := machine(t, m.ExprGraph, device, fusegraph.BindDualValues(w), fusegraph.WithResident(m.weights...))
		for runs := 1.0; runs <= 4; runs++ {
			if check(t, vm.RunAll()); runs == 2 {
				continue // so that sums are tested with and without a download between
			}
			check(t, vm.Download())
			want := gradient(t, once.weights[0])
			for i := range want {
				want[i] *= runs
			}
			wantClose(t, "a sum", gradient(t, w), want, 1e-12)
			wantClose(t, "a gradient that is not summed", gradient(t, m.weights[1]), gradient(t, once.weights[1]), 1e-12)
		}
	})
}

// downloading makes a stock solver work on resident learnables.
type downloading struct {
	G.Solver
	vm *fusegraph.Machine
}

func (d downloading) Step(model []G.ValueGrad) error {
	if err := d.vm.Download(); err != nil {
		return err
	}
	return d.Solver.Step(model)
}

func TestStockSolverOnResidentLearnables(t *testing.T) {
	want, weights := stockTraining(t, G.NewAdamSolver(), 5)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, more := range [][]fusegraph.Option{nil, {fusegraph.BindDualValues()}} {
			for _, downloads := range []bool{false, true} {
				m, solver := newRegression(t), G.Solver(G.NewAdamSolver())
				vm := machine(t, m.ExprGraph, append(more, device, fusegraph.WithResident(m.weights...))...)
				if downloads {
					solver = downloading{solver, vm}
				}
				wantClose(t, "losses", train(t, vm, solver, m.loss, m.weights, 5), want, 1e-12)
				wantClose(t, "weights", m.values(t), weights, 1e-12)
			}
		}
	})
}

// A weight that the solver is not given must not keep coming to the host.
func TestFrozenWeightsKeepTheirGradientsOnTheDevice(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		m := newRegression(t)
		vm := machine(t, m.ExprGraph, device, fusegraph.BindDualValues(), fusegraph.WithResident(m.weights...))
		train(t, vm, fusegraph.NewVanillaSolver(), m.loss, m.weights[1:], 10)
		grad, err := m.weights[0].Grad()
		if _, dense := grad.(*tensor.Dense); err != nil || dense {
			t.Errorf("the gradient is a %T, with the error %v", grad, err)
		}
	})
}

func TestEvalMachinesAndCheckpointsSeeTrainedWeights(t *testing.T) {
	want, _ := stockTraining(t, G.NewAdamSolver(), 7)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		m, solver := newRegression(t), fusegraph.NewAdamSolver()
		trainer := machine(t, m.ExprGraph, device, fusegraph.WithResident(m.weights...))
		watchers := []*fusegraph.Machine{
			machine(t, m.ExprGraph, device, fusegraph.EvalMode(), fusegraph.WithResident(m.weights...)),
			machine(t, m.ExprGraph, device, fusegraph.EvalMode()),
			machine(t, m.ExprGraph, fusegraph.WithDevice("cpu"), fusegraph.WithResident(m.weights...)),
		}
		for step := range 6 {
			wantClose(t, "training loss", train(t, trainer, solver, m.loss, m.weights, 1), want[step:step+1], 1e-12)
			check(t, watchers[step%3].RunAll())
			wantClose(t, "eval loss", floats(t, m.loss.Value()), want[step+1:step+2], 1e-12)
			if step == 3 {
				check(t, trainer.Download(m.weights...))
				_, weights := stockTraining(t, G.NewAdamSolver(), 4)
				wantClose(t, "checkpoint", m.values(t), weights, 1e-12)
			}
		}
	})
}

func TestNewGraphAndMachineOnEveryStep(t *testing.T) {
	want, _ := stockTraining(t, G.NewAdamSolver(), 5)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		var losses list
		kept, solver := newRegression(t), fusegraph.NewAdamSolver()
		for range 5 {
			m := newRegression(t)
			for i, w := range m.weights {
				check(t, G.Let(w, kept.weights[i].Value()))
			}
			vm := machine(t, m.ExprGraph, device, fusegraph.WithResident(m.weights...))
			losses = append(losses, train(t, vm, solver, m.loss, m.weights, 1)...)
			check(t, vm.Close())
		}
		wantClose(t, "losses", losses, want, 1e-12)
	})
}

func TestMachinesOnSeveralGoroutines(t *testing.T) {
	want, _ := stockTraining(t, G.NewAdamSolver(), 10)
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		var models []regression
		for range 6 {
			models = append(models, newRegression(t))
		}
		var wg sync.WaitGroup
		for i, m := range models {
			wg.Go(func() {
				t.Run(fmt.Sprint(i), func(t *testing.T) {
					vm := machine(t, m.ExprGraph, device, fusegraph.WithResident(m.weights[:i%3]...))
					wantClose(t, "losses", train(t, vm, fusegraph.NewAdamSolver(), m.loss, m.weights, 10), want, 1e-12)
				})
			})
		}
		wg.Wait()
	})
}
