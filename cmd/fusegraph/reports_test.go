package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestExplainWritesReports(t *testing.T) {
	for form, want := range map[string]string{"html": "<!doctype html>", "json": `"precision": "BF16"`, "dot": `"z\n", fillcolor=`} {
		path := filepath.Join(t.TempDir(), "report")
		expect(t, "", "explain testdata/gate.fg -target sm_90a -precision bf16 -"+form+" "+path, 0, "dual_gemm_glu: fused")
		if text, err := os.ReadFile(path); err != nil || !strings.Contains(string(text), want) {
			t.Errorf("-%s: the file lacks %s: %v\n%s", form, want, err, text)
		}
		expect(t, "", "explain testdata/gate.fg -"+form+" "+filepath.Join(path, "below"), 1, "below")
	}
}
