package tests

import (
	"cmp"
	"math"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/nn"
)

func TestBadOptions(t *testing.T) {
	n := newNet(tensor.Float64)
	must(G.Exp(n.input(list{1}, 2)))
	stranger := newNet(tensor.Float64).unbound("stranger", 2)
	for want, opt := range map[string]fusegraph.Option{
		`unknown device "gpu"`:           fusegraph.WithDevice("gpu"),
		`unknown device "cuda:-1"`:       fusegraph.WithDevice("cuda:-1"),
		`device "cuda:99"`:               fusegraph.WithDevice("cuda:99"),
		"WithTarget means nothing":       fusegraph.WithTarget("sm_90a"),
		"Precision(9)":                   fusegraph.WithPrecision(9),
		"build it in float32":            fusegraph.WithPrecision(fusegraph.BF16),
		"dual_gemm_glu":                  fusegraph.WithoutRule("no such rule"),
		"WithOutputs: node 0 is nil":     fusegraph.WithOutputs(nil),
		`"stranger" belongs to another`:  fusegraph.WithResident(stranger),
		"make options with the With fun": {},
	} {
		_, err := fusegraph.NewMachine(n.ExprGraph, opt)
		wantError(t, err, want)
	}
	_, err := fusegraph.NewMachine(nil)
	wantError(t, err, "the graph is nil")
	_, err = fusegraph.Explain(n.ExprGraph, fusegraph.WithTarget("sm_35"))
	wantError(t, err, "sm_")
}

func TestAutoSaysWhyItTookTheCPU(t *testing.T) {
	n := newNet(tensor.Float32)
	must(G.Exp(n.input(list{1}, 2)))
	r := runOnce(t, n.ExprGraph).Report()
	if _, err := cuda.Open(0); err == nil && r.Device != "cuda:0" || err != nil && (r.Device != "cpu" || !strings.Contains(r.String(), err.Error())) {
		t.Errorf("opening the GPU gives %v, and the report says\n%v", err, r)
	}
}

func TestDropoutOutsideItsRange(t *testing.T) {
	for _, p := range []float64{-0.1, 1.5, math.NaN()} {
		n := newNet(tensor.Float32)
		must(G.Dropout(n.unbound("x", 2), p))
		_, err := fusegraph.NewMachine(n.ExprGraph)
		wantError(t, err, "Dropout", "[0, 1]")
	}
}

func TestBadInputsFailTheRunAndChangeNothing(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		for _, resident := range []int{0, 1} {
			n := newNet(tensor.Float32)
			x := n.unbound("pixels", 2, 3)
			y := must(G.Neg(x))
			m := machine(t, n.ExprGraph, device, fusegraph.WithResident(G.Nodes{x}[:resident]...))
			wantError(t, m.RunAll(), "pixels", "Let")
			good := n.value(list{1}, 2, 3)
			check(t, m.Let(x, good))
			check(t, m.RunAll())
			check(t, good.Reshape(3, 2))
			wantError(t, cmp.Or(m.Upload(), m.RunAll()), "pixels", "shape")
			*good = *newNet(tensor.Float64).value(list{2}, 2, 3) // Let itself would refuse it
			wantError(t, cmp.Or(m.Upload(), m.RunAll()), "pixels", "float32")
			wantClose(t, "y after the failures", floats(t, y.Value()), list{-1, -1, -1, -1, -1, -1}, 0)
		}
	})
}

func TestIndexOutOfRange(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n, ids := newNet(tensor.Float32), []int{0, 7}
		y := must(G.ByIndices(n.input(list{1, 2, 3, 4, 5, 6}, 3, 2), G.NodeFromAny(n.ExprGraph, tensor.New(tensor.WithBacking(ids))), 0))
		m := machine(t, n.ExprGraph, device)
		wantError(t, m.RunAll(), "ByIndices", "index 7 is outside [0, 3)")
		ids[1] = 2
		check(t, m.RunAll())
		wantClose(t, "y", floats(t, y.Value()), list{1, 2, 5, 6}, 0)
	})
}

func TestModelTooLargeForTheDevice(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		outer := must(G.Mul(n.input(list{1}, 1<<20, 2), n.input(list{1}, 2, 1<<20))) // 4 TiB
		must(G.Mul(outer, n.input(list{1}, 1<<20, 2)))
		_, err := fusegraph.NewMachine(n.ExprGraph, device)
		wantError(t, err, "smaller batch or model")
	})
}

func TestUseAfterClose(t *testing.T) {
	m := newRegression(t)
	vm, solver := machine(t, m.ExprGraph, fusegraph.WithResident(m.weights...)), fusegraph.NewAdamSolver()
	wantError(t, solver.Step(G.NodesToValueGrads(m.weights)), "gradient")
	wantError(t, vm.Download(m.loss), "not resident")
	check(t, vm.Close())
	check(t, solver.Close())
	for _, err := range []error{vm.RunAll(), vm.Upload(), vm.Download(), solver.Step(nil), new(fusegraph.Machine).RunAll()} {
		wantError(t, err, "closed")
	}
}

func TestResidentInputsUploadOnlyWhenTold(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		x := n.input(list{1}, 2)
		y := must(G.Neg(x))
		m := machine(t, n.ExprGraph, device, fusegraph.WithResident(x, y))
		wantError(t, m.Download(y), "RunAll")
		wantError(t, m.Upload(y), "only inputs")
		check(t, m.RunAll())
		if _, plain := y.Value().(*tensor.Dense); plain {
			t.Error("a resident output reached the host without Download")
		}
		expect := func(what string, want float64) {
			t.Helper()
			check(t, m.RunAll())
			check(t, m.Download(y))
			wantClose(t, what, floats(t, y.Value()), list{want, want}, 0)
		}
		held := x.Value().(*tensor.Dense)
		check(t, held.Memset(float32(2)))
		expect("after a refill", -1)
		check(t, m.Upload(x))
		check(t, held.Memset(float32(3)))
		expect("after Upload", -2)
		check(t, G.Let(x, n.value(list{4}, 2)))
		expect("after Let of another tensor", -4)
	})
}

func TestReportMarksUnboundMasksAsPending(t *testing.T) {
	s := setup{net: newNet(tensor.Float32)}
	mask := s.unbound("mask", 1, 2, 2)
	s.attend(4, 2, list{0, 0}, list{1, 2}, nil, mask)
	m := machine(t, s.ExprGraph, fusegraph.WithResident(mask))
	if r := m.Report().String(); !strings.Contains(r, "pending") {
		t.Errorf("before the mask is bound:\n%v", r)
	}
	check(t, G.Let(mask, s.value(list{0, -1e9, 0, 0}, 1, 2, 2)))
	if check(t, m.RunAll()); !strings.Contains(m.Report().String(), "window=(-1,0)") {
		t.Errorf("after a run:\n%v", m.Report())
	}
	check(t, mask.Value().(*tensor.Dense).SetAt(float32(-1), 0, 1, 0))
	check(t, m.Upload(mask))
	if check(t, m.RunAll()); strings.Contains(m.Report().String(), "window=") {
		t.Errorf("after an upload of another mask:\n%v", m.Report())
	}
}

func TestWatchesNameTheFirstBadNode(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		n := newNet(tensor.Float32)
		x := n.input(list{1, 2}, 2)
		logs := must(G.Log(x))
		G.WithName("logs")(logs)
		must(nn.GELU(must(G.Tanh(logs))))
		m := runOnce(t, n.ExprGraph, device, fusegraph.WithNaNWatch(), fusegraph.WithInfWatch())
		for want, bad := range map[string]float64{"NaN": -1, "Inf": 0} {
			check(t, G.Let(x, n.value(list{1, bad}, 2)))
			wantError(t, m.RunAll(), want, "logs")
		}
	})
}

func TestWatchesIgnoreMasksAndPadding(t *testing.T) {
	n := newNet(tensor.Float32)
	x := n.random(1, 1, 2, 4, 4)
	mask := n.input(list{0, math.Inf(-1), 1}, 4, 4)
	y := must(nn.Attention(x, x, x, nn.AttentionOptions{Mask: mask, Softcap: 5, ALiBi: nn.ALiBiSlopes(2)}))
	_, err := G.Grad(must(G.Sum(must(G.MaxPool2D(y, tensor.Shape{3, 3}, []int{1, 1}, []int{2, 2})))), x)
	check(t, err)
	runOnce(t, n.ExprGraph, fusegraph.WithNaNWatch(), fusegraph.WithInfWatch())
}
