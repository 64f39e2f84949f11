package frontend_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

func TestBadGraphs(t *testing.T) {
	_, err := frontend.Open(nil, frontend.Options{})
	wantError(t, err, "nil")
	_, err = frontend.Open(G.NewGraph(), frontend.Options{})
	wantError(t, err, "empty")

	k := optest.NewKit(G.Float32)
	x := k.Data(2, 3)
	_, err = frontend.Open(k.Graph, frontend.Options{Outputs: G.Nodes{optest.NewKit(G.Float32).Data(2)}})
	wantError(t, err, "not in the machine's graph")
	_, err = frontend.Open(k.Graph, frontend.Options{AccumulateOnly: G.Nodes{nil}})
	wantError(t, err, "<nil>")

	G.WithName("my dropout")(must(G.Dropout(x, 1.5)))
	_, err = optest.Interpret(k.Graph, frontend.Options{Eval: true})
	wantError(t, err, "my dropout", "[0, 1]")
}

func TestBadInputs(t *testing.T) {
	g := G.NewGraph()
	x := G.NewMatrix(g, G.Float64, G.WithShape(2, 3), G.WithName("pixels"))
	must(G.Exp(x))
	m := interpret(t, g, frontend.Options{})
	wantError(t, m.RunAll(), "pixels", "gorgonia.Let")
	optest.Must(t, G.Let(x, float32(1))) // Let does not check a Go scalar
	wantError(t, m.RunAll(), "pixels", "float32")
	value := tensor.New(tensor.Of(G.Float64), tensor.WithShape(2, 3))
	optest.Must(t, G.Let(x, value))
	optest.Must(t, value.Reshape(3, 2))
	wantError(t, m.RunAll(), "pixels", "(3, 2)")
}

func TestInputViews(t *testing.T) {
	whole := func() *tensor.Dense {
		return tensor.New(tensor.WithShape(3, 4), tensor.WithBacking(tensor.Range(G.Float64, 0, 12)))
	}
	view := func(s ...tensor.Slice) tensor.Tensor {
		v, err := whole().Slice(s...)
		optest.Must(t, err)
		return v
	}
	transposed := whole()
	optest.Must(t, transposed.T())
	for _, c := range []struct {
		value tensor.Tensor
		want  []float64
	}{
		{view(G.S(1, 3)), []float64{4, 5, 6, 7, 8, 9, 10, 11}},
		{view(nil, G.S(1, 3)), []float64{1, 2, 5, 6, 9, 10}},
		{view(nil, G.S(2)), []float64{2, 6, 10}},
		{transposed, []float64{0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11}},
		{tensor.New(tensor.WithShape(2, 3), tensor.AsFortran([]float64{1, 2, 3, 4, 5, 6})), []float64{1, 2, 3, 4, 5, 6}},
	} {
		g := G.NewGraph()
		y := must(G.Abs(G.NodeFromAny(g, c.value, G.WithName("x"))))
		optest.Run(t, interpret(t, g, frontend.Options{}))
		optest.Same(t, fmt.Sprint(c.value.Shape()), optest.Floats(t, y.Value()), c.want, 0)
	}
}

func TestOutputsAreFreshAndReadsAreReused(t *testing.T) {
	k := optest.NewKit(G.Float64)
	x := k.Given([]float64{1, 2}, 2)
	y := must(G.Square(x))
	var read, input G.Value
	G.Read(y, &read)
	G.Read(x, &input)
	m := interpret(t, k.Graph, frontend.Options{})
	optest.Run(t, m)
	first, clone := y.Value(), read
	x.Value().Data().([]float64)[0] = 3
	optest.Run(t, m)
	optest.Same(t, "the first value", optest.Floats(t, first), []float64{1, 4}, 0)
	optest.Same(t, "the first clone", optest.Floats(t, clone), []float64{9, 4}, 0)
	optest.Same(t, "the input", optest.Floats(t, input), []float64{3, 2}, 0)
	if read == y.Value() || input == x.Value() {
		t.Error("Read shares a node's tensor")
	}
}

func TestSetAssignsAfterTheRun(t *testing.T) {
	k := optest.NewKit(G.Float64)
	x := k.Given([]float64{2, 3}, 2)
	G.Set(x, must(G.Square(x)))
	m := interpret(t, k.Graph, frontend.Options{})
	optest.Run(t, m)
	optest.Run(t, m)
	optest.Same(t, "x", optest.Floats(t, x.Value()), []float64{16, 81}, 0)
}

func TestSliceBoundsChangeBetweenRuns(t *testing.T) {
	k := optest.NewKit(G.Float64)
	x := k.Given([]float64{1, 2, 3, 4, 5}, 5)
	part := must(G.Slice(x, G.S(0, 2)))
	cost := must(G.Mean(must(G.Square(part))))
	grad(t, cost, x)
	m := interpret(t, k.Graph, frontend.Options{})
	first := m.Source.State()
	if allocations := testing.AllocsPerRun(10, func() { m.Source.State() }); allocations > 0 {
		t.Errorf("State allocates %v times", allocations)
	}

	optest.Must(t, G.UnsafeLet(part, G.S(1, 5)))
	optest.Run(t, m)
	optest.Same(t, "cost", optest.Floats(t, cost.Value()), []float64{13.5}, 1e-12)
	optest.Same(t, "gradient", optest.Grad(t, x), []float64{0, 1, 1.5, 2, 2.5}, 1e-12)

	optest.Must(t, G.UnsafeLet(part, G.S(7, 9)))
	wantError(t, m.RunAll(), "7:9")
	optest.Must(t, G.UnsafeLet(part, G.S(0, 2)))
	if m.Source.State() != first {
		t.Error("the first bounds give another state")
	}
}

func TestModeBelongsToTheMachine(t *testing.T) {
	for name, dropout := range map[string]func(*G.Node, float64) (*G.Node, error){"stock": G.Dropout, "nn": nn.Dropout} {
		k := optest.NewKit(G.Float64)
		y := must(dropout(k.Given(slices.Repeat([]float64{1}, 64), 64), 0.5))
		train, eval := interpret(t, k.Graph, frontend.Options{}), interpret(t, k.Graph, frontend.Options{Eval: true})
		drops := func(m G.VM) bool {
			optest.Run(t, m)
			return slices.Contains(optest.Floats(t, y.Value()), 0)
		}
		set := func(training bool) { optest.Must(t, y.Op().(G.TrainModeOp).SetTraining(training)) }
		got := []bool{drops(train), drops(eval), drops(train)}
		set(false)
		got = append(got, drops(train))
		set(true)
		if got = append(got, drops(train), drops(eval)); !slices.Equal(got, []bool{true, false, true, false, true, false}) {
			t.Errorf("%s: the runs dropped: %v", name, got)
		}
	}
}

func TestBatchNormStatistics(t *testing.T) {
	results := func(open func(g *G.ExprGraph, eval bool) G.VM) []float64 {
		k := optest.NewKit(G.Float64)
		y, _, _, op, err := G.BatchNorm(k.Data(3, 2, 2, 2), k.Data(1, 2, 1, 1), k.Data(1, 2, 1, 1), 0.2, 1e-3)
		optest.Must(t, err)
		train := open(k.Graph, false)
		optest.Run(t, train)
		optest.Run(t, train)
		eval := open(k.Graph, true)
		optest.Run(t, eval)
		mean, variance := op.Stats()
		all := slices.Concat(optest.Floats(t, mean), optest.Floats(t, variance), optest.Floats(t, y.Value()))
		optest.Must(t, op.SetStats(k.Data(2).Value().(tensor.Tensor), k.Positive(2).Value().(tensor.Tensor)))
		optest.Run(t, eval)
		return append(all, optest.Floats(t, y.Value())...)
	}
	got := results(func(g *G.ExprGraph, eval bool) G.VM { return interpret(t, g, frontend.Options{Eval: eval}) })
	optest.Same(t, "statistics and values", got, results(func(g *G.ExprGraph, eval bool) G.VM {
		if eval {
			return G.NewTapeMachine(g, G.EvalMode())
		}
		return G.NewTapeMachine(g)
	}), 1e-12)
}

func TestRandomNodes(t *testing.T) {
	const n = 20000
	g := G.NewGraph()
	nodes := G.Nodes{ // sizes differ, or Gorgonia would merge them
		G.UniformRandomNode(g, G.Float64, -1, 3, n), G.GaussianRandomNode(g, G.Float64, 2, 3, n+1),
		G.BinomialRandomNode(g, G.Float32, 10, 0.3, n+2),
	}
	optest.Run(t, interpret(t, g, frontend.Options{}))
	for i, want := range [][]float64{{1, 4 / math.Sqrt(12)}, {2, 3}, {3, math.Sqrt(2.1)}} {
		var mean, square float64
		for _, x := range optest.Floats(t, nodes[i].Value())[:n] {
			mean, square = mean+x/n, square+x*x/n
		}
		optest.Same(t, frontend.Name(nodes[i]), []float64{mean, math.Sqrt(square - mean*mean)}, want, 0.02)
	}
}

// Sequences of unequal lengths must add up to the same sequences taken alone.
func TestCTCWithUnequalLengths(t *testing.T) {
	loss := func(open optest.Opener, first, count int, targets, inputLengths, targetLengths []float64) *optest.Trial {
		return optest.Start(t, func(k *optest.Kit) (*G.Node, error) {
			x := must(G.Slice(must(G.LogSoftMax(k.Var(5, 3, 4))), nil, G.S(first, first+count)))
			return G.CTCLoss(must(G.Reshape(x, tensor.Shape{5, count, 4})), k.Ints(targets, len(targets)),
				k.Ints(inputLengths, count), k.Ints(targetLengths, count), G.ReductionSum)
		}, G.Float64, false, open)
	}
	type s = []float64
	first, second := loss(optest.Stock, 0, 1, s{2, 2}, s{4}, s{2}), loss(optest.Stock, 1, 1, s{1, 3, 1}, s{5}, s{3})
	blanks := -loss(optest.Stock, 2, 1, s{1}, s{3}, s{0}).Value(t)[0] // Gorgonia has the sign wrong for an empty target
	optest.Same(t, "loss", loss(interpreter, 0, 3, s{2, 2, 1, 3, 1}, s{4, 5, 3}, s{2, 3, 0}).Value(t),
		s{first.Value(t)[0] + second.Value(t)[0] + blanks}, 1e-12)
	optest.Same(t, "no alignment", loss(interpreter, 0, 1, s{2, 2}, s{2}, s{2}).Value(t), s{math.Inf(1)}, 0)
}

func TestConvolutionIsOneNode(t *testing.T) {
	k := optest.NewKit(G.Float32)
	y := must(G.Conv2d(k.Var(2, 3, 8, 8), k.Var(4, 3, 3, 3), tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, nil))
	grad(t, k.Cost(y), k.Variables...)
	if m := interpret(t, k.Graph, frontend.Options{}); m.Count(graph.Conv2D) != 1 || m.Count(graph.Unfold)+m.Count(graph.MatMul) > 0 {
		t.Errorf("got\n%v", m.Program.Graph)
	}
}

func TestSolverSettings(t *testing.T) {
	opts := []G.SolverOpt{G.WithLearnRate(1), G.WithEps(2), G.WithL1Reg(3), G.WithL2Reg(4), G.WithClip(5), G.WithBatchSize(6)}
	for s, want := range map[G.Solver]method.Settings{
		G.NewVanillaSolver(opts...): {Method: method.Vanilla, Rate: 1, L1: 3, L2: 4, Clip: 5, Batch: 6},
		G.NewMomentum(opts...):      {Method: method.Momentum, Rate: 1, Beta1: 0.9, L1: 3, L2: 4, Clip: 5, Batch: 6},
		G.NewRMSPropSolver(opts...): {Method: method.RMSProp, Rate: 1, Eps: 2, Beta2: 0.999, L2: 4, Clip: 5},
		G.NewAdamSolver(opts...):    {Method: method.Adam, Rate: 1, Eps: 2, Beta1: 0.9, Beta2: 0.999, L1: 3, L2: 4, Clip: 5, Batch: 6},
		G.NewAdamW(opts...): {
			Method: method.AdamW, Rate: 1, Eps: 2, Beta1: 0.9, Beta2: 0.999, WeightDecay: 0.01, L1: 3, L2: 4, Clip: 5, Batch: 6,
		},
	} {
		if got, err := frontend.SolverSettings(s); err != nil || got != want {
			t.Errorf("%T: got %+v, %v", s, got, err)
		}
	}
	_, err := frontend.SolverSettings(G.NewAdaGradSolver())
	wantError(t, err, "AdaGradSolver")
}

func BenchmarkImport(b *testing.B) {
	for _, layers := range []int{10, 100, 1000} {
		k := optest.NewKit(G.Float32)
		x := k.Data(1, 32)
		for range layers {
			x = must(G.Tanh(must(G.Mul(x, k.Var(32, 32)))))
		}
		_, err := G.Grad(k.Cost(x), k.Variables...)
		optest.Must(b, err)
		b.Run(fmt.Sprint(len(k.Graph.AllNodes()), " nodes"), func(b *testing.B) {
			for b.Loop() {
				_, err := optest.Interpret(k.Graph, frontend.Options{})
				optest.Must(b, err)
			}
		})
	}
}
