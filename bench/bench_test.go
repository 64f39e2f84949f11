package main

import (
	"maps"
	"os"
	"strings"
	"testing"

	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/nn"
)

// tinyCases has every family, with the given peer.
func tinyCases(peer string) []benchCase {
	both := bothModes(bar{peer})
	return []benchCase{
		{"R", &residual, size{"rows": 40, "cols": 24}, both, ""},
		{"G", &gated, size{"m": 12, "k": 16, "n": 24}, forwardOnly(bar{peer}), ""},
		{"A", &attention, heads(2, 4, 2, 48, 8, 9, 3), both, ""},
		{"D", &decoding, heads(3, 4, 2, 48, 8, -1, 0), forwardOnly(nil), ""},
		{"B", &transformer, heads(2, 2, 2, 32, 16, 5, 0).withLayers(64, 96, 2), both, ""},
		{"C", &convnet, size{"batch": 16, "side": 12, "channels": 8, "hidden": 200}, both, ""},
		{"M", &perceptron, size{"batch": 1, "width": 8, "layers": 3}, both, ""},
	}
}

func TestEveryFamilyAgreesWithFloat64(t *testing.T) {
	for precision, limit := range map[fusegraph.Precision]float64{fusegraph.Native: 1e-5, fusegraph.BF16: 5e-2} {
		at := &stand{device: "cpu", precision: precision}
		for _, c := range tinyCases("") {
			for mode := range c.bars {
				if precision == fusegraph.BF16 && c.family.check == nil {
					continue // rounding flips the kinks of a tiny model
				}
				m := at.prepare(c, mode, ours)
				if race(m); m.Failure != "" || m.Error == 0 || m.Error > limit {
					t.Errorf("%v: %+v", precision, m.measurement)
				}
			}
		}
	}
}

func TestEveryFP8CaseRunsAtATinySize(t *testing.T) {
	tiny := heads(2, 2, 2, 48, 16, -1, 0).withLayers(64, 96, 1)
	maps.Copy(tiny, size{"m": 12, "k": 32, "n": 16, "rows": 64, "cols": 96})
	cases := fp8Cases()
	for i := range cases {
		cases[i].size = tiny
	}
	s, err := parse([]string{"-device", "cpu", "-precision", "fp8", "-cases", "G1|A1|B1|D1|Q", "-peers", "bf16", "-time", "1ms"})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	err = run(s, suite{cases: cases}, &out)
	if text := out.String(); err != nil || strings.Count(text, `"by":"fusegraph","us":`) != 14 || strings.Count(text, `"by":"bf16","us":`) != 4 {
		t.Errorf("got %v; want 14 times in FP8 and 4 in bf16:\n%s", err, text)
	}
}

func TestChecksSeeAWrongResult(t *testing.T) {
	for _, c := range append(tinyCases("")[:4], benchCase{name: "Q", family: quantizing(blocks, nn.Both), size: size{"rows": 32, "cols": 64}}) {
		tr, err := newTrial(c, forward, tensor.Float32, false)
		if err == nil {
			err = tr.onFusegraph("cpu", fusegraph.Native)
		}
		if err != nil {
			t.Fatal(err)
		}
		if err := tr.run(); err != nil {
			t.Fatal(err)
		}
		clear(tr.inputs[0].Value().Data().([]float32))
		if e, err := c.family.check(tr, c.size); err == nil && e < 0.1 || err != nil && !strings.Contains(err.Error(), "wrong result") {
			t.Errorf("%s: against a reference of other inputs the error is %g, %v", c.name, e, err)
		}
		if err := tr.close(); err != nil {
			t.Error(err)
		}
	}
}

func TestRunsBesideTheTapeMachine(t *testing.T) {
	s, err := parse([]string{"-device", "cpu", "-cases", "B|C|M", "-time", "1ms", "-profiles", t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := run(s, suite{cases: tinyCases(tapeMachine)}, &out); err != nil {
		t.Error(err)
	}
	if text := out.String(); strings.Count(text, `"by":"tape","us":`) != 6 || !strings.Contains(text, "| M | train |") || strings.Contains(text, "| R |") {
		t.Errorf("want three cases in two modes, each with the TapeMachine's time:\n%s", text)
	}
	if pages, err := os.ReadDir(s.profiles); len(pages) != 12 {
		t.Errorf("got %d files and %v, want 6 pages and 6 tables", len(pages), err)
	}
}

func TestFP8TableExpectsMoreErrorThanBF16Has(t *testing.T) {
	r := &report{cases: fp8Cases(), precision: fusegraph.FP8, ceilings: cards["NVIDIA H100 80GB HBM3"], found: []measurement{
		{Case: "B1", Mode: forward, By: ours, Micros: 2000, Error: 6e-2},
		{Case: "B1", Mode: forward, By: ownBF16, Micros: 2600, Error: 4e-3},
		{Case: "Q1", Mode: forward, By: ours, Micros: 250, Error: 3e-2},
		{Case: "Q6", Mode: forward, By: ours, Micros: 200, Error: 3e-2},
		{Case: "N1", Mode: forward, By: ours, Micros: 250, Error: 3e-2},
	}}
	wantCells(t, r, "| bf16 2600 | 1.30 | 6.0e-02 / 4.0e-03 |", "| - | - | 3.0e-02 | 89% (2.68 TB/s) |", "| rate against Q6 | 0.73 |")
}

func wantCells(t *testing.T, r *report, cells ...string) {
	t.Helper()
	var out strings.Builder
	if err := r.write(&out); err != nil {
		t.Fatal(err)
	}
	for _, want := range cells {
		if !strings.Contains(out.String(), want) {
			t.Errorf("the table lacks %q:\n%s", want, &out)
		}
	}
}

func TestTableJudgesByTheFastestPeer(t *testing.T) {
	r := &report{cases: gpuCases(), precision: fusegraph.BF16, ceilings: cards["NVIDIA H100 80GB HBM3"], found: []measurement{
		{Case: "R1", Mode: forward, By: ours, Micros: 150, Error: 1e-3},
		{Case: "R1", Mode: forward, By: "compile", Micros: 245, Error: 1e-3},
		{Case: "G2", Mode: forward, By: ours, Micros: 500, Error: 3e-3},
		{Case: "G2", Mode: forward, By: "compile", Micros: 600, Error: 2e-3},
		{Case: "G2", Mode: forward, By: "max-autotune", Failure: "timed out"},
		{Case: "G2", Mode: forward, By: "xla", Micros: 550, Error: 1e-3},
		{Case: "D1", Mode: forward, By: ours, Micros: 210, Error: 1e-3},
		{Case: "N2", Mode: forward, By: ours, Micros: 500, Error: 1e-3},
	}}
	wantCells(t, r,
		"| R1 | forward | 150 | compile 245 | 1.63 | 1.0e-03 / 1.0e-03 | 89% (2.68 TB/s) |",
		"| compile 600, max-autotune failed, xla 550 | 1.10 | 3.0e-03 / 1.0e-03, too inexact | 88% (696 TFLOP/s) |",
		"| rate against G2 | 0.73 | 1.0e-03 |",
		"| D1 | forward | 210 | - | - | 1.0e-03 | 85% (2.56 TB/s) |",
		"- G2 forward, max-autotune: timed out",
	)
}
