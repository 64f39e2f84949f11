package main

import (
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

func TestLayerFusesAndMatchesTheTapeMachine(t *testing.T) {
	g, exact := newLayer(tensor.Float64)
	if _, err := timed(G.NewTapeMachine(g, G.EvalMode()), 1); err != nil {
		t.Fatal(err)
	}
	g, fused := newLayer(tensor.Float32)
	m, err := fusegraph.NewMachine(g, fusegraph.EvalMode())
	if err != nil {
		t.Fatal(err)
	}
	if _, err := timed(m, 1); err != nil {
		t.Fatal(err)
	}
	r := m.Report()
	if r.Count("attention") != 1 || r.Count("dual_gemm_glu") != 1 || r.Count("residual_dropout_bias") != 2 || !strings.Contains(r.String(), "window=(63,0)") {
		t.Errorf("a fusion is missing:\n%v", r)
	}
	if e := distance(fused, exact); !(e < 1e-6) {
		t.Errorf("the error is %v", e)
	}
}
