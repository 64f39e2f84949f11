package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
)

// simulated gives the times of a card at 1.7 GHz that follows its cost model exactly.
func simulated(m model, gpu arch.Arch) map[string]map[string]float64 {
	seconds := map[string]map[string]float64{}
	for _, s := range m.samples {
		seconds[s.name] = map[string]float64{}
		for _, c := range estimated(s, gpu) {
			seconds[s.name][c.String()] = c.Cycles / 1.7e9
		}
	}
	return seconds
}

func TestEverySampleHasEstimatesAndRecipes(t *testing.T) {
	for _, m := range models() {
		for _, s := range m.samples {
			choices := estimated(s, kerneltest.H100)
			if len(choices) == 0 {
				t.Errorf("%s has no estimate", s.name)
			}
			for _, c := range choices {
				if _, err := c.Recipe("fg_timed"); err != nil {
					t.Errorf("%s: %v: %v", s.name, c, err)
				}
			}
		}
	}
}

func TestFitFindsAChangedConstant(t *testing.T) {
	m := model{"GEMM", slices.DeleteFunc(gemms(), func(s sample) bool { return !strings.HasSuffix(s.name, "bf16") })}
	truth, gpu := kerneltest.H100, kerneltest.H100
	truth.GEMM.LaunchCycles *= 1.5
	before := timed(m, gpu, simulated(m, truth))
	after := fit(m, &gpu, before)
	if got, want := gpu.GEMM.LaunchCycles, truth.GEMM.LaunchCycles; math.Abs(got/want-1) > 0.1 || after.squares() > before.squares()/10 {
		t.Errorf("the launch takes %v cycles, want %v; before, %v; after, %v", got, want, before, after)
	}
	if gpu.GEMM.PromoteCycles != truth.GEMM.PromoteCycles || gpu.GEMM.StreamBytes != truth.GEMM.StreamBytes {
		t.Errorf("a threshold has moved, or a constant that no sample depends on: %+v", gpu.GEMM)
	}
}

func TestStoredTimesNeedNoCard(t *testing.T) {
	gpu, path := kerneltest.H100, filepath.Join(t.TempDir(), "times.json")
	good, err := json.Marshal(timings{"a card", gpu.Name, gpu.SMs, gpu.SharedBytes, simulated(model{"GEMM", gemms()[:1]}, gpu)})
	if err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]string{
		string(good):        "refitted, estimates are off by 0.0%, and choices lose 0.0%\nAttention on a card: no candidate",
		string(good[:40]):   "times.json: unexpected end",
		`{"Arch": "sm_12"}`: `times.json: unknown GPU target "sm_12"`,
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		var out strings.Builder
		err := run(path, nil, &out)
		if got := fmt.Sprint(&out, err); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestMeasuresACard(t *testing.T) {
	kerneltest.OpenHopper(t)
	var out strings.Builder
	err := run(filepath.Join(t.TempDir(), "times.json"), regexp.MustCompile("^gemm 256x256x256 bf16$"), &out)
	if err != nil || !strings.Contains(out.String(), "refitted") {
		t.Errorf("error %v:\n%s", err, &out)
	}
}
