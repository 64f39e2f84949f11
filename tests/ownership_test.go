package tests

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
)

// descent has a 2 × 2 weight that starts at 0. Its gradient is x, and each step has rate 1.
type descent struct {
	*net
	own        *tensor.Dense
	w, x, loss *G.Node
	solver     *fusegraph.Solver
}

func newDescent(t *testing.T, own *tensor.Dense) descent {
	d := descent{net: newNet(tensor.Float32), own: own, solver: fusegraph.NewVanillaSolver(G.WithLearnRate(1))}
	if own == nil {
		d.own = d.value(list{0}, 2, 2)
	}
	d.w, d.x = G.NodeFromAny(d.ExprGraph, d.own, G.WithName("w")), d.input(list{1}, 2, 2)
	d.loss = must(G.Sum(must(G.HadamardProd(d.w, d.x))))
	differentiate(t, d.loss, d.w)
	return d
}

func (d descent) train(t *testing.T, m *fusegraph.Machine, steps int) {
	t.Helper()
	train(t, m, d.solver, d.loss, G.Nodes{d.w}, steps)
}

func eachDescent(t *testing.T, f func(t *testing.T, d descent, open func(...fusegraph.Option) *fusegraph.Machine)) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		d := newDescent(t, nil)
		f(t, d, func(more ...fusegraph.Option) *fusegraph.Machine {
			return machine(t, d.ExprGraph, append(placed(d.w, d.x), more...)...)
		})
	})
}

func TestValidationIsNotTrainedOn(t *testing.T) {
	eachDescent(t, func(t *testing.T, d descent, open func(...fusegraph.Option) *fusegraph.Machine) {
		trainer, eval := open(fusegraph.BindDualValues()), open(fusegraph.EvalMode())
		validate := func() {
			check(t, G.Let(d.x, d.value(list{100}, 2, 2)))
			check(t, eval.RunAll())
			wantAll(t, "the validation's own gradient", floats(t, d.w.Deriv().Value()), 100, 0)
			check(t, G.Let(d.x, d.value(list{1}, 2, 2)))
		}
		for validate(); floats(t, d.w.Value())[0] > -3; validate() {
			d.train(t, trainer, 1)
		}
		wantAll(t, "w", floats(t, d.w.Value()), -3, 0)
	})
}

func TestAWriteToAWeightIsNeverOverwritten(t *testing.T) {
	for name, restore := range map[string]func(d descent, saved *bytes.Buffer) error{
		"decoded into Value":    func(d descent, saved *bytes.Buffer) error { return gob.NewDecoder(saved).Decode(d.w.Value()) },
		"decoded into a tensor": func(d descent, saved *bytes.Buffer) error { return gob.NewDecoder(saved).Decode(d.own) },
		"through Value":         func(d descent, _ *bytes.Buffer) error { return d.w.Value().(tensor.Tensor).Memset(float32(-2)) },
		"through a tensor":      func(d descent, _ *bytes.Buffer) error { return d.own.Memset(float32(-2)) },
	} {
		t.Run(name, func(t *testing.T) {
			eachDescent(t, func(t *testing.T, d descent, open func(...fusegraph.Option) *fusegraph.Machine) {
				m, saved := open(), new(bytes.Buffer)
				d.train(t, m, 2)
				check(t, gob.NewEncoder(saved).Encode(d.w.Value()))
				checkpoint := bytes.Clone(saved.Bytes())
				d.train(t, m, 3)
				check(t, restore(d, saved))
				check(t, m.Close())
				if d.w.Value() != d.own {
					t.Errorf("after Close the value is a %T", d.w.Value())
				}
				wantAll(t, "w", floats(t, d.own), -2, 0)

				m = open()
				d.train(t, m, 3)
				check(t, restore(d, bytes.NewBuffer(checkpoint)))
				d.train(t, m, 1)
				wantAll(t, "w after a step from the checkpoint", floats(t, d.w.Value()), -3, 0)
			})
		})
	}
}

func TestAHandleIsCurrentAndNamesTheRemedy(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		d := newDescent(t, nil)
		o, err := fusegraph.Optimize(d.ExprGraph, onCPU)
		check(t, err)
		defer o.Close()
		m, tape := machine(t, d.ExprGraph, device, fusegraph.WithResident(d.w)), G.NewTapeMachine(o.Graph)
		defer tape.Close()
		d.train(t, m, 3)
		if name := fmt.Sprintf("%T", d.w.Value()); !strings.Contains(name, "Download") || !math.IsNaN(floats(t, d.own)[0]) {
			t.Errorf("the value is a %s, and its tensor holds %v", name, d.own)
		}
		check(t, tape.RunAll())
		wantAll(t, "the loss of the optimized graph", floats(t, o.Node(d.loss).Value()), -12, 0)
		d.train(t, m, 1)
		doubled, err := tensor.Add(d.w.Value(), d.w.Value())
		check(t, err)
		wantAll(t, "twice w", floats(t, doubled), -8, 0)
	})
}

func TestUploadKeepsTraining(t *testing.T) {
	eachDescent(t, func(t *testing.T, d descent, open func(...fusegraph.Option) *fusegraph.Machine) {
		m := open()
		for step := range 5 {
			check(t, d.x.Value().(*tensor.Dense).Memset(float32(step)))
			check(t, m.Upload())
			d.train(t, m, 1)
		}
		wantAll(t, "w", floats(t, d.w.Value()), -10, 0)
	})
}

func TestAPredictionFollowsTheMachineThatRanLast(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		x, w := n.input(list{1}, 2, 2), n.input(list{1}, 2, 2)
		prediction := must(G.Mul(x, w))
		differentiate(t, must(G.Sum(must(G.Square(prediction)))), w)
		trainer := machine(t, n.ExprGraph, device)
		runOnce(t, n.SubgraphRoots(prediction), device)
		for _, v := range (list{2, 3}) {
			check(t, G.Let(x, n.value(list{v}, 2, 2)))
			check(t, trainer.RunAll())
			check(t, G.Let(x, n.value(list{9}, 2, 2)))
			wantAll(t, "the prediction", floats(t, prediction.Value()), 2*v, 0)
		}
		check(t, trainer.Close())
		wantAll(t, "the prediction after Close", floats(t, prediction.Value().(*tensor.Dense)), 6, 0)
	})
}

func TestAValueInsideAFusionIsNotLeftStale(t *testing.T) {
	n := newNet(tensor.Float32)
	x := n.input(list{1}, 4, 8)
	gate := must(G.Mul(x, n.input(list{1}, 8, 8)))
	must(G.HadamardProd(must(G.Rectify(gate)), must(G.Mul(x, n.random(1, 8, 8)))))
	runOnce(t, n.ExprGraph, onCPU, fusegraph.WithOutputs(gate))
	m := machine(t, n.ExprGraph, onCPU)
	for run, v := range (list{2, 3, 4}) {
		check(t, G.Let(x, n.value(list{v}, 4, 8)))
		check(t, m.RunAll())
		if _, plain := gate.Value().(*tensor.Dense); plain != (run > 0) || m.Report().Count("dual_gemm_glu") != 1 {
			t.Errorf("in run %d the gate is a %T after\n%v", run, gate.Value(), m.Report())
		}
		wantAll(t, "the gate", floats(t, gate.Value()), 8*v, 0)
	}
}

func TestResultsThatAreFedBackReachAResidentInput(t *testing.T) {
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		for _, byRead := range []bool{true, false} {
			n := newNet(tensor.Float32)
			h := n.input(list{1}, 2)
			next, kept := must(G.Add(h, h)), G.Nodes{h}
			var read G.Value
			if G.Read(next, &read); !byRead {
				kept = append(kept, next)
			}
			m := machine(t, n.ExprGraph, placed(kept...)...)
			for range 4 {
				check(t, m.RunAll())
				check(t, G.Let(h, read))
			}
			wantAll(t, "the state", floats(t, next.Value()), 16, 0)
		}
	})
}

func TestCloseBesideStepLosesNoStep(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for try := range 40 {
			d, steps := newDescent(t, nil), 0.0
			m := runOnce(t, d.ExprGraph, device, fusegraph.WithResident(d.w))
			var wg sync.WaitGroup
			wg.Go(func() {
				for ; m.RunAll() == nil && d.solver.Step(G.NodesToValueGrads(G.Nodes{d.w})) == nil; steps++ {
				}
			})
			time.Sleep(time.Duration(try) * 25 * time.Microsecond)
			check(t, m.Close())
			wg.Wait()
			wantAll(t, "w", floats(t, d.own), -steps, 0)
		}
	})
}

func TestTiedWeightsStepAsInGorgonia(t *testing.T) {
	trained := func(t *testing.T, solver G.Solver, header func(*tensor.Dense) *tensor.Dense, placed func(...*G.Node) []fusegraph.Option) list {
		n := newNet(tensor.Float64)
		own := n.value(list{1, 2, 3, 4}, 2, 2)
		tied := G.Nodes{G.NodeFromAny(n.ExprGraph, own, G.WithName("a")), G.NodeFromAny(n.ExprGraph, header(own), G.WithName("b"))}
		loss := must(G.Sum(must(G.Sin(must(G.Mul(must(G.Mul(n.random(1, 3, 2), tied[0])), tied[1]))))))
		differentiate(t, loss, tied...)
		m := machine(t, n.ExprGraph, placed(tied...)...)
		train(t, m, solver, loss, tied, 4)
		check(t, m.Close())
		return floats(t, own)
	}
	eachPlacement(t, func(t *testing.T, placed func(...*G.Node) []fusegraph.Option) {
		for name, header := range map[string]func(*tensor.Dense) *tensor.Dense{
			"one tensor":  func(d *tensor.Dense) *tensor.Dense { return d },
			"two headers": (*tensor.Dense).ShallowClone,
			"transposed":  func(d *tensor.Dense) *tensor.Dense { d = d.ShallowClone(); check(t, d.T()); return d },
		} {
			opts := []G.SolverOpt{G.WithLearnRate(0.1), G.WithL2Reg(0.1)}
			want := trained(t, G.NewVanillaSolver(opts...), header, func(...*G.Node) []fusegraph.Option { return []fusegraph.Option{onCPU} })
			wantClose(t, name, trained(t, fusegraph.NewVanillaSolver(opts...), header, placed), want, 1e-12)
		}
	})
}

// The last machine is collected between its run and the step.
func TestDroppedMachinesBringTheirValuesHome(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		d := newDescent(t, nil)
		for steps := range 4 {
			m, err := fusegraph.NewMachine(d.ExprGraph, device, fusegraph.WithResident(d.w))
			check(t, err)
			d.train(t, m, steps)
			check(t, m.RunAll())
		}
		for deadline := time.Now().Add(time.Minute); resident.Find(d.own) != nil; time.Sleep(time.Millisecond) {
			if runtime.GC(); time.Now().After(deadline) {
				t.Fatal("the weight is still resident")
			}
		}
		wantAll(t, "w", floats(t, d.w.Value()), -6, 0)
		check(t, d.solver.Step(G.NodesToValueGrads(G.Nodes{d.w})))
		wantClose(t, "w's tensor", floats(t, d.own), slices.Repeat(list{-7}, 4), 0)
	})
}
