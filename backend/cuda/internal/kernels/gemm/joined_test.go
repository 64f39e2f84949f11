package gemm

import (
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func projections(s spec, widths []int, tails ...string) *plan.Joined {
	j := &plan.Joined{}
	for i, n := range widths {
		s.n, s.tail = n, tails[i]
		j.GEMMs = append(j.GEMMs, s.gemm())
		j.GEMMs[i].A = j.GEMMs[0].A
	}
	return j
}

// joinings are a large and a small layer's projections, a decoding step's, a ragged mixture, and one each in FP8 and TF32.
func joinings() []*plan.Joined {
	return []*plan.Joined{
		projections(spec{m: 8192, k: 2048}, []int{2048, 512, 512}, "rope", "rope", "plain"),
		projections(spec{m: 2048, k: 256}, []int{256, 256, 256}, "plain", "plain", "plain"),
		projections(spec{m: 16, k: 4096}, []int{2048, 512, 512}, "plain", "plain", "plain"),
		projections(spec{m: 1001, k: 300}, []int{1000, 70, 328, 8}, "dropout", "wide", "residual", "dropout"),
		projections(spec{m: 600, k: 400, fp8: "44", promote: 128}, []int{256, 128, 144}, "rope", "amax", "amax"),
		projections(spec{m: 600, k: 200, tf32: true}, []int{256, 128, 72}, "rope", "amax", "dropout"),
	}
}

func joinedRecipes(t *testing.T, all []*plan.Joined, gpu arch.Arch) []kernel.Recipe {
	t.Helper()
	var recipes []kernel.Recipe
	for _, j := range all {
		candidates, err := JoinedCandidates(j, gpu)
		if err != nil {
			t.Fatal(err)
		}
		r, err := candidates[0].Recipe("test")
		if err != nil {
			t.Fatal(err)
		}
		recipes = append(recipes, r)
	}
	return recipes
}

// joins reports whether j has a candidate that should be no slower than a launch for each GEMM.
func joins(j *plan.Joined, gpu arch.Arch) bool {
	joined, err := JoinedCandidates(j, gpu)
	if err != nil {
		return false
	}
	apart := 0.0
	for _, g := range j.GEMMs {
		own, _ := Candidates(g, gpu) // it has some, since j has
		apart += min(own[0].Cycles, LibraryCycles(g, gpu))
	}
	return joined[0].Cycles <= apart
}

func TestProjectionsAreJoined(t *testing.T) {
	gpu := kerneltest.H100
	for _, j := range joinings()[:3] {
		if !joins(j, gpu) || joins(j, kerneltest.A100) {
			t.Errorf("want it joined on an H100 only: %v", j)
		}
	}
	if joins(projections(spec{m: 64, k: 64}, slices.Repeat([]int{64}, 5), slices.Repeat([]string{"plain"}, 5)...), gpu) {
		t.Error("five GEMMs are joined")
	}
	recipes := joinedRecipes(t, joinings(), gpu)
	for _, r := range recipes {
		if blocks := r.Launches[0].Grid[0]; blocks > gpu.SMs {
			t.Errorf("%d blocks cannot run at once", blocks)
		}
	}
	kerneltest.Compile(t, gpu, sample(recipes)...)
}

func TestJoinedGEMMs(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	all := joinings()
	recipes := joinedRecipes(t, all, rig.GPU)
	rig.Precompile(recipes...)
	for i, j := range all {
		// Members check one at a time, each with fresh operands.
		for _, p := range j.GEMMs {
			tr := trial{spec: spec{m: p.M, n: p.N, k: p.K, tail: "joined"}, problem: &problem{GEMM: p}}
			_, want := tr.prepare(t, rig, plantest.Some(64))
			tr.checkRows(t, rig, recipes[i], want)
		}
	}
}
