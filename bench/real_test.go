package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func tinyRealCases() []realCase {
	cases := realCases()
	for i := range cases {
		cases[i].size = size{
			"batch": 2, "length": 8, "position": 5, "positions": 12, "vocabulary": 51,
			"width": 32, "ffn": 48, "heads": 2, "kv_heads": 1, "dim": 16, "layers": 2,
		}
	}
	return cases
}

func TestRealModelsRunAtATinySize(t *testing.T) {
	s, err := parse([]string{"-device", "cpu", "-time", "1ms", "-peers", "none", "-cases", "T[246]", "-profiles", t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	err = run(s, suite{real: tinyRealCases()}, &out)
	if text := out.String(); err != nil || strings.Count(text, `"us":`) != 3 || !strings.Contains(text, "| T6 |") {
		t.Errorf("got %v; want three times:\n%s", err, text)
	}
	table, err := os.ReadFile(filepath.Join(s.profiles, "T2-train-fusegraph.txt"))
	if err != nil || !strings.Contains(string(table), "attention") || !strings.Contains(string(table), "for the solver") {
		t.Errorf("got %v; want the steps and the solver's time:\n%s", err, table)
	}
	t.Logf("%s", table)
}
