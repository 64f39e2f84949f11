package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph"
)

func tinyRealCases() []realCase {
	cases := realCases()
	for i, c := range cases {
		cases[i].size = size{
			"batch": min(c.size["batch"], 2), "length": 8, "position": 5, "positions": 12, "vocabulary": 51,
			"width": 32, "ffn": 48, "heads": 2, "kv_heads": 1, "dim": 16, "layers": 2,
			"side": 40, "channels": 2, "blocks1": 2, "blocks2": 1, "blocks3": 1, "blocks4": 1, "hidden": 12, "classes": 5,
		}
	}
	return cases
}

func TestRealModelsRunAtATinySize(t *testing.T) {
	s, err := parse([]string{"-device", "cpu", "-time", "1ms", "-peers", "none", "-cases", "T[24-7]|V|L1", "-profiles", t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	err = run(s, suite{real: tinyRealCases()}, &out)
	if text := out.String(); err != nil || strings.Count(text, `"us":`) != 9 || !strings.Contains(text, "| T6 |") {
		t.Errorf("got %v; want nine times:\n%s", err, text)
	}
	table, err := os.ReadFile(filepath.Join(s.profiles, "T2-train-fusegraph.txt"))
	if err != nil || !strings.Contains(string(table), "attention") || !strings.Contains(string(table), "for the solver") {
		t.Errorf("got %v; want the steps and the solver's time:\n%s", err, table)
	}
}

func TestFewerActivationsTakeMoreStepsToTheSameLosses(t *testing.T) {
	c := tinyRealCases()[0]
	c.size["layers"], c.size["length"], c.size["positions"] = 4, 32, 32
	var found [2]measurement
	for i, saving := range []float64{0, 0.25} {
		one := (&stand{device: "cpu", saving: saving}).prepareReal(c)
		one.close()
		found[i] = one.measurement
	}
	if whole, less := found[0], found[1]; less.Failure != "" || less.Launches <= whole.Launches || gpt2.disagreement(whole, less) > 1e-6 {
		t.Errorf("got %+v, and with no limit %+v", less, whole)
	}
}

func TestRealModelsAgreeWithPyTorch(t *testing.T) {
	python := os.Getenv("FUSEGRAPH_PYTHON")
	if python == "" {
		t.Skip("FUSEGRAPH_PYTHON names no interpreter with PyTorch")
	}
	s, err := parse([]string{"-device", "cpu", "-time", "1ms", "-cases", "T[24-7]|V|L1", "-python", python})
	if err != nil {
		t.Fatal(err)
	}
	cases := tinyRealCases()
	for i := range cases {
		cases[i].peers = bar{"eager"}
	}
	var out strings.Builder
	err = run(s, suite{real: cases}, &out)
	if text := out.String(); err != nil || strings.Count(text, `"by":"eager","us":`) != 9 {
		t.Errorf("got %v; want nine times of PyTorch:\n%s", err, text)
	}
}

func TestDisagreementSeesWrongResults(t *testing.T) {
	likely := measurement{Shortfalls: []map[int]float64{{7: 0, 9: 0.25}, {3: 0}}}
	for _, c := range []struct {
		model *architecture
		own   []float64
		peer  measurement
		want  float64
	}{
		{&gpt2, []float64{8, 5}, measurement{Results: []float64{8, 4}}, 0.25},
		{&gpt2, []float64{8, 4}, measurement{Results: []float64{8}}, 1},
		{&bert, []float64{3, 6.5}, measurement{Results: []float64{3, 4}}, 0.5},
		{&llama, []float64{7, 3}, likely, 0},
		{&llama, []float64{9, 3}, likely, 0.25},
		{&llama, []float64{7, 7}, likely, 1},
	} {
		own := &contender{measurement: measurement{Results: c.own}}
		peer := &contender{measurement: c.peer}
		if c.model.judge(fusegraph.BF16)(own, peer); peer.Error != c.want || (own.Failure != "") != (c.want > 0) {
			t.Errorf("%s, %v: got %g and the failure %q, want %g", c.model.name, c.own, peer.Error, own.Failure, c.want)
		}
	}
}
