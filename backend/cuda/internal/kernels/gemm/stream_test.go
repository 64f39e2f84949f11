package gemm

import (
	"bytes"
	"regexp"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// pinned is a GEMM, and the variant, less its stages, that runs it on a card with some SMs.
type pinned struct {
	spec
	sms     int
	variant string
}

var stageCount = regexp.MustCompile(`-stages\d+`)

func pinnedTrials(t testing.TB, gpu arch.Arch, all []pinned) (trials []trial) {
	t.Helper()
	for _, p := range all {
		gpu.SMs = p.sms
		tr := newTrial(t, p.spec, gpu)
		configs := tr.problem.configs()
		i := slices.IndexFunc(configs, func(c config) bool { return stageCount.ReplaceAllString(c.String(), "") == p.variant })
		if i < 0 {
			t.Errorf("%v has no variant %s; the last are %v", p.spec, p.variant, configs[max(0, len(configs)-10):])
			continue
		}
		tr.configs = configs[i : i+1]
		trials = append(trials, tr)
	}
	return trials
}

// divided GEMMs take stream-K with and without helpers and clusters, and sum an operand with each way to divide K.
var divided = []pinned{
	{spec{m: 300, n: 264, k: 2500, tail: "wide", transposeA: true, sum: "B"}, 8, "128x192-together-cluster1x1x1-streamk1+2"},
	{spec{m: 250, n: 394, k: 5200, tail: "wide", transposeA: true, sum: "A"}, 14, "128x192-together-cluster2x1x1-streamk2+1"},
	{spec{m: 200, n: 264, k: 2300, tail: "residual", f16: true, sum: "B"}, 14, "128x128-together-cluster1x2x1-streamk1+2"},
	{spec{m: 250, n: 120, k: 3100, tail: "dropout", transposeB: true}, 7, "256x128-together-cluster1x1x1-streamk7+0"},
	{spec{m: 200, n: 208, k: 1100, tail: "amax_twice"}, 12, "128x128-together-cluster1x2x1-streamk3+0"},
	{spec{m: 120, n: 122, k: 600, tail: "wide", transposeA: true, sum: "B"}, 8, "64x128-alone-cluster1x1x2"},
	{spec{m: 700, n: 520, k: 200, tail: "residual", sum: "B"}, 4, "128x128-turns-cluster2x1x1"},
}

func TestDividedGEMMsCompile(t *testing.T) {
	kerneltest.Compile(t, kerneltest.H100, recipes(pinnedTrials(t, kerneltest.H100, divided[:3]))...)
}

func TestDividedGEMMs(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	checkWhole(t, rig, pinnedTrials(t, rig.GPU, divided))
}

func TestStreamKRepeatsExactly(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	tr := pinnedTrials(t, rig.GPU, divided[1:2])[0]
	tr.prepare(t, rig, plantest.Some(2))
	run := func() []byte {
		rig.Run(tr.recipe(tr.configs[0]))
		return slices.Concat(rig.Read(tr.Epilogue.Stores[0].View.Buffer).Bytes, rig.Read(tr.Sum.Buffer).Bytes)
	}
	for first, i := run(), 0; i < 10; i++ {
		if !bytes.Equal(run(), first) {
			t.Fatalf("run %d differs from the first", i+2)
		}
	}
}

func TestFewRowsTakeNoStreamK(t *testing.T) {
	for m, want := range map[int]bool{64: false, 65: true} {
		tr := newTrial(t, spec{m: m, n: 4096, k: 14336, tail: "plain"}, kerneltest.H100)
		if got := slices.ContainsFunc(tr.problem.configs(), config.streams); got != want {
			t.Errorf("stream-K is offered to %d rows: %t", m, got)
		}
	}
}

func TestStreamKCoversKAndFitsTheCard(t *testing.T) {
	tr := newTrial(t, spec{m: 64, n: 64, k: 64, tail: "plain"}, kerneltest.H100)
	for _, steps := range []int{1, 5, 6, 12, 13, 47, 256, 785} {
		tr.K = steps*tr.depth - 8
		for tiles := 1; tiles <= 140; tiles++ {
			s := tr.divideK(tiles, 132)
			left := steps - s.parts*s.steps
			if s.parts > 0 && (s.parts*tiles+s.helpers > 132 || s.helpers > tiles || (left > 0) != (s.helpers > 0)) {
				t.Errorf("%d tiles of %d steps are divided as %+v", tiles, steps, s)
			}
		}
	}
}
