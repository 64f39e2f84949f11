package main

import (
	"strings"
	"testing"
)

func TestHostCasesTrainAlikeInEveryPlacement(t *testing.T) {
	cases := hostCases()
	for i := range cases {
		cases[i].size = size{"batch": 2, "length": 4, "width": 8, "heads": 2, "layers": 2, "vocabulary": 11, "positions": 6, "side": 8, "channels": 2, "hidden": 5}
	}
	s, err := parse([]string{"-device", "cpu", "-time", "1ms"})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	err = run(s, suite{hosted: cases}, &out)
	if text := out.String(); err != nil || strings.Count(text, `"us":`) != len(cases)*len(placements) || !strings.Contains(text, "| H2 | no option |") {
		t.Errorf("got %v; want each case in each placement:\n%s", err, text)
	}
}
