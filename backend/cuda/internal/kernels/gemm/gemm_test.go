package gemm

import (
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestChosenKernelsCompile(t *testing.T) {
	var trials []trial
	for _, s := range workloads {
		trials = append(trials, newTrial(t, s, kerneltest.H100))
	}
	binaries := kerneltest.Compile(t, kerneltest.H100, recipes(trials)...)
	sass := kerneltest.SASS(t, binaries[0])
	for _, instruction := range []string{"HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG"} {
		if !strings.Contains(sass, instruction) {
			t.Errorf("%v has no %s", workloads[0], instruction)
		}
	}
}

func TestEveryTileAndClusterCompiles(t *testing.T) {
	trials, seen := awkwardTrials(t, awkward, kerneltest.H100, 1), map[config]bool{}
	for _, tr := range trials {
		seen[tr.configs[0].tileOnly()], seen[tr.configs[0].clusterOnly()] = true, true
	}
	for _, c := range slices.Concat(tiles, clusters) {
		if !seen[c] {
			t.Errorf("no product takes %v", c)
		}
	}
	kerneltest.Compile(t, kerneltest.H100, recipes(trials)...)
}

func TestChoicesFillTheCard(t *testing.T) {
	gpu := kerneltest.H100
	for _, s := range workloads {
		// A neighbouring size must do about as well.
		for _, s.m = range []int{s.m, s.m * 125 / 128} {
			tr := newTrial(t, s, gpu)
			c := tr.best()
			busy := float64(tr.clusterTiles(c)*c.cluster()) / float64(tr.waves(c)*gpu.SMs)
			large := s.m*s.n*s.k > 1<<35
			if busy < 0.45 || large && busy < 0.9 {
				t.Errorf("%v as %v keeps %.0f%% of the SMs busy", s, c, 100*busy)
			}
			if large && (c.tileM*c.width < 128*128 || c.stages < 4) {
				t.Errorf("%v gets the small tile or short ring of %v", s, c)
			}
			if tr.B2 != nil && !Preferred(tr.GEMM, gpu) {
				t.Errorf("%v is left to the library", s)
			}
		}
	}
}

func TestDualGEMMNeverSplitsK(t *testing.T) {
	splits := func(tail string) bool {
		tr := newTrial(t, spec{m: 64, n: 64, k: 8192, tail: tail}, kerneltest.H100)
		return slices.ContainsFunc(tr.problem.configs(), func(c config) bool { return c.splitK > 1 })
	}
	if !splits("plain") || splits("geglu") {
		t.Errorf("split-K is offered to a plain product: %t, to a dual one: %t", splits("plain"), splits("geglu"))
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for want, spoil := range map[string]func(p *plan.GEMM){
		"bf16 or f16":        func(p *plan.GEMM) { p.A.Buffer.DType = graph.F32 },
		"is odd":             func(p *plan.GEMM) { p.N-- },
		"empty or too large": func(p *plan.GEMM) { p.K = 0 },
		"16-byte":            func(p *plan.GEMM) { p.B.Offset = 4 },
		"contiguous":         func(p *plan.GEMM) { p.A.Rows = layout.Layout{{Size: 8, Stride: 64}, {Size: 8, Stride: 512}} },
		"is transposed":      func(p *plan.GEMM) { p.B2.Rows, p.B2.Cols = p.B2.Cols, p.B2.Rows },
		"second product":     func(p *plan.GEMM) { p.B2 = nil },
		"reduces":            func(p *plan.GEMM) { p.Epilogue.Stores[0].Kind = plan.ColumnSum },
	} {
		p := spec{m: 64, n: 64, k: 64, tail: "geglu"}.product()
		spoil(p)
		_, err := Recipe(p, kerneltest.H100)
		if err == nil || !strings.Contains(err.Error(), want) || Supports(p, kerneltest.H100) || Preferred(p, kerneltest.H100) {
			t.Errorf("got %v, want a refusal with %q", err, want)
		}
	}
	if Supports(workloads[0].product(), kerneltest.A100) {
		t.Error("an A100 is supported")
	}
}
