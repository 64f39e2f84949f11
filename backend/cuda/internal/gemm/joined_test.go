package gemm

import (
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kerneltest"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/plantest"
)

func projections(m, k int, widths []int, tails ...string) *plan.Joined {
	j := &plan.Joined{}
	for i, n := range widths {
		j.Products = append(j.Products, spec{m: m, k: k, n: n, tail: tails[i]}.product())
		j.Products[i].A = j.Products[0].A
	}
	return j
}

// joinings are a large and a small layer's projections, a decoding step's, and a ragged mixture.
func joinings() []*plan.Joined {
	return []*plan.Joined{
		projections(8192, 2048, []int{2048, 512, 512}, "rope", "rope", "plain"),
		projections(2048, 256, []int{256, 256, 256}, "plain", "plain", "plain"),
		projections(16, 4096, []int{2048, 512, 512}, "plain", "plain", "plain"),
		projections(1001, 300, []int{1000, 70, 328, 8}, "dropout", "wide", "residual", "dropout"),
	}
}

func joinedRecipes(t *testing.T, all []*plan.Joined, gpu kernel.GPU) []kernel.Recipe {
	t.Helper()
	var recipes []kernel.Recipe
	for _, j := range all {
		r, err := JoinedRecipe(j, gpu)
		if err != nil {
			t.Fatal(err)
		}
		recipes = append(recipes, r)
	}
	return recipes
}

func TestProjectionsAreJoined(t *testing.T) {
	gpu := kerneltest.H100
	for _, j := range joinings()[:3] {
		if !Joins(j, gpu) || Joins(j, kerneltest.A100) {
			t.Errorf("want it joined on an H100 only: %v", j)
		}
	}
	if Joins(projections(64, 64, slices.Repeat([]int{64}, 5), slices.Repeat([]string{"plain"}, 5)...), gpu) {
		t.Error("five products are joined")
	}
	recipes := joinedRecipes(t, joinings(), gpu)
	for _, r := range recipes {
		if blocks := r.Launches[0].Grid[0]; blocks > gpu.SMs {
			t.Errorf("%d blocks cannot run at once", blocks)
		}
	}
	kerneltest.Compile(t, gpu, recipes...)
}

func TestJoinedProducts(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	all := joinings()
	recipes := joinedRecipes(t, all, rig.GPU)
	rig.Precompile(recipes...)
	for i, j := range all {
		// Members check one at a time, each with fresh operands.
		for _, p := range j.Products {
			tr := trial{spec: spec{m: p.M, n: p.N, k: p.K, tail: "joined"}, problem: &problem{Product: p}}
			_, want := tr.prepare(t, rig, plantest.Some(64))
			tr.checkRows(t, rig, recipes[i], want)
		}
	}
}
