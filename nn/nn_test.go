package nn_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
)

var must = G.Must

func TestOnTheTapeMachine(t *testing.T) {
	for _, c := range optest.Cases() {
		if strings.HasPrefix(c.Name, "nn.") {
			t.Run(c.Name, func(t *testing.T) { c.Check(t, optest.Stock) })
		}
	}
}

func TestOnTheLispMachine(t *testing.T) {
	gradients := func(lisp bool) []float64 {
		k := optest.NewKit(G.Float64)
		x := must(nn.GELU(must(nn.LayerNorm(k.Var(1, 2, 3, 4), k.Var(4), k.Var(4), 1e-5))))
		y := must(nn.Attention(x, x, k.Var(1, 2, 3, 2), nn.AttentionOptions{Window: &nn.Window{Left: nn.Unbounded}}))
		cost := k.Cost(y)
		if lisp {
			optest.Must(t, G.NewLispMachine(k.Graph).RunAll())
		} else {
			_, err := G.Grad(cost, k.Variables...)
			optest.Must(t, err)
			optest.Run(t, G.NewTapeMachine(k.Graph))
		}
		return (&optest.Trial{Kit: k}).Gradients(t)
	}
	optest.Same(t, "gradients", gradients(true), gradients(false), 1e-12)
}

func TestDropoutOnTheTapeMachine(t *testing.T) {
	const n, p = 4096, 0.25
	for _, c := range []struct {
		dropout        func(*G.Node, float64) (*G.Node, error)
		kept, evaluate float64
	}{{nn.Dropout, 1 / (1 - p), 1}, {nn.DropoutDowngrade, 1, 1 - p}} {
		k := optest.NewKit(G.Float64)
		x := k.Given(slices.Repeat([]float64{1}, n), n)
		y := must(c.dropout(x, p))
		var value G.Value
		G.Read(y, &value)
		_, err := G.Grad(must(G.Sum(y)), x)
		optest.Must(t, err)

		m := G.NewTapeMachine(k.Graph)
		optest.Run(t, m)
		first := optest.Floats(t, value)
		optest.Same(t, "gradient", optest.Grad(t, x), first, 0)
		kept := slices.DeleteFunc(slices.Clone(first), func(v float64) bool { return v == 0 })
		optest.Same(t, "kept values", kept, slices.Repeat([]float64{c.kept}, len(kept)), 1e-15)
		optest.Same(t, "kept share", []float64{float64(len(kept)) / n}, []float64{1 - p}, 0.03) // 7 standard deviations
		if optest.Run(t, m); slices.Equal(first, optest.Floats(t, value)) {
			t.Error("two runs drew one mask")
		}

		optest.Run(t, G.NewTapeMachine(k.Graph, G.EvalMode()))
		optest.Same(t, "in evaluation", optest.Floats(t, value), slices.Repeat([]float64{c.evaluate}, n), 0)
		optest.Same(t, "gradient in evaluation", optest.Grad(t, x), optest.Floats(t, value), 0)
	}
}

func TestDistinctCallsStayDistinct(t *testing.T) {
	x := optest.NewKit(G.Float32).Data(2, 768)
	nodes, err := nn.Split(x, 1, 256, 256, 256)
	optest.Must(t, err)
	nodes = append(nodes, must(nn.Dropout(x, 0.1)), must(nn.Dropout(x, 0.1)), must(G.SoftMax(x)), must(nn.LogSoftMax(x, -1)),
		must(nn.RMSNorm(x, nil, 1e-5)), must(nn.RMSNorm(x, nil, 1e-6)),
		must(nn.WindowMask(x.Graph(), G.Float32, nn.Window{Left: 16}, 128, 128)),
		must(nn.WindowMask(x.Graph(), G.Float32, nn.Window{Left: 64}, 128, 128)))
	if count := len(nodes); len(nodes.Set()) != count {
		t.Errorf("%d calls made %d nodes", count, len(nodes.Set()))
	}
}

func TestAttentionWindows(t *testing.T) {
	for _, c := range []struct {
		queries int
		window  *nn.Window
		want    []float64
	}{
		{2, nil, []float64{2.5, 2.5}},
		{2, &nn.Window{Left: nn.Unbounded, BottomRight: true}, []float64{2, 2.5}},
		{4, &nn.Window{Left: 1}, []float64{1, 1.5, 2.5, 3.5}},
		{6, &nn.Window{Left: nn.Unbounded, BottomRight: true}, []float64{0, 0, 1, 1.5, 2, 2.5}},
	} {
		k := optest.NewKit(G.Float64)
		q, v := k.Given(make([]float64, c.queries), 1, 1, c.queries, 1), k.Given([]float64{1, 2, 3, 4}, 1, 1, 4, 1)
		y := must(nn.Attention(q, k.Data(1, 1, 4, 1), v, nn.AttentionOptions{Window: c.window}))
		optest.Run(t, G.NewTapeMachine(k.Graph))
		optest.Same(t, "result", optest.Floats(t, y.Value()), c.want, 1e-15)
	}
}

func TestAttentionDropoutDifferentiates(t *testing.T) {
	k := optest.NewKit(G.Float64)
	cost := k.Cost(must(nn.Attention(k.Var(1, 2, 5, 3), k.Var(1, 1, 5, 3), k.Var(1, 1, 5, 3), nn.AttentionOptions{Dropout: 0.3})))
	_, err := G.Grad(cost, k.Variables...)
	optest.Must(t, err)
	m, err := optest.Interpret(k.Graph, frontend.Options{})
	optest.Must(t, err)
	optest.Run(t, m)
	optest.Differences(t, m, cost, k.Variables...)
	first := optest.Floats(t, cost.Value())
	m.Run++
	if optest.Run(t, m); slices.Equal(first, optest.Floats(t, cost.Value())) || m.Count(graph.Attention) != 1 {
		t.Errorf("want one attention with a new mask on each run, got\n%v", m.Program.Graph)
	}
}

func second(_ *G.Node, err error) error { return err }

// wantErrors wants each error to name its function, and to contain its key.
func wantErrors(t *testing.T, errs map[string]error) {
	t.Helper()
	for want, err := range errs {
		if err == nil || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "nn.") {
			t.Errorf("want an error with %q, got %v", want, err)
		}
	}
}

func TestBadArguments(t *testing.T) {
	k := optest.NewKit(G.Float32)
	x, q := k.Data(2, 6), k.Data(1, 3, 2, 4)
	split := func(axis int, sizes ...int) error { _, err := nn.Split(x, axis, sizes...); return err }
	attend := func(kv *G.Node, opts nn.AttentionOptions) error { return second(nn.Attention(q, kv, kv, opts)) }
	other := optest.NewKit(G.Float32).Data(6)
	labels := k.Ints([]float64{1, 2}, 2)
	loss := func(labels *G.Node, opts nn.CrossEntropyOptions) error {
		return second(nn.CrossEntropy(x, labels, opts))
	}
	top := func(k int) error { _, _, err := nn.TopK(x, k); return err }
	count := len(k.Graph.AllNodes())
	wantErrors(t, map[string]error{
		"2 integer labels": loss(x, nn.CrossEntropyOptions{}),
		"2 weights":        loss(labels, nn.CrossEntropyOptions{Weights: x}),
		"label smoothing":  loss(labels, nn.CrossEntropyOptions{Smoothing: 1.5}),
		"no reduction 3":   loss(labels, nn.CrossEntropyOptions{Reduction: 3}),
		"7 largest of 6":   top(7),
		"0 largest":        top(0),
		"no axis -3":       second(nn.ArgMax(x, -3)),
		"is nil":           second(nn.GELU(nil)),
		"floating-point":   second(nn.SiLU(k.Ints([]float64{1, 2}, 2))),
		"no axis 2":        second(nn.LogSoftMax(x, 2)),
		"[0, 1]":           second(nn.Dropout(x, math.NaN())),
		"eps":              second(nn.RMSNorm(x, nil, -1)),
		"needs 6 elements": second(nn.LayerNorm(x, nil, x, 1e-5)),
		"same graph":       second(nn.RMSNorm(x, other, 1e-5)),
		"add up to 5":      split(1, 2, 3),
		"positive":         split(1, 7, -1),
		"no sizes":         split(1),
		"graph is nil":     second(nn.WindowMask(nil, G.Float32, nn.Window{}, 2, 2)),
		"use float32":      second(nn.WindowMask(k.Graph, G.Int, nn.Window{}, 2, 2)),
		"queries and keys": second(nn.WindowMask(k.Graph, G.Float32, nn.Window{}, 2)),
		"four axes":        attend(x, nn.AttentionOptions{}),
		"dividing":         attend(k.Data(1, 2, 2, 4), nn.AttentionOptions{}),
		"or Unbounded":     attend(q, nn.AttentionOptions{Window: &nn.Window{Left: -2}}),
		"cannot repeat":    attend(q, nn.AttentionOptions{Mask: x}),
		"finite":           attend(q, nn.AttentionOptions{Scale: math.Inf(1)}),
	})
	if added := len(k.Graph.AllNodes()) - count; added != 2 { // the two inputs made above
		t.Errorf("failed calls added %d nodes", added-2)
	}
}
