package shard_test

import (
	"math/rand/v2"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/mesh"
	"github.com/fusegraph/fusegraph/internal/randgraph"
	"github.com/fusegraph/fusegraph/internal/shard"
	"github.com/fusegraph/fusegraph/passes"
)

var meshes = []string{"a=2", "a=2", "a=3", "a=4", "a=2 b=2", "a=2 b=3", "a=2 one=1 b=2 c=2"}

// randomSpec also draws strides that no user can spell, but that propagation can reach.
func randomSpec(random *rand.Rand, m mesh.Mesh, shape graph.Shape) (spec mesh.Spec) {
	for _, a := range random.Perm(len(m)) {
		if len(shape) == 0 || m[a].Size == 1 || random.IntN(4) == 0 {
			continue
		}
		for range 4 {
			tried := spec
			tried[a].Stride = shape[random.IntN(len(shape)):].Len() / m[a].Size / []int{1, 1, 1, 2, 3}[random.IntN(5)]
			tried[a].Ratio = []mesh.Ratio{"", "", "", mesh.RatioOf([]int{2, 1}), mesh.RatioOf([]int{1, 2, 1})}[random.IntN(5)]
			if tried[a].Stride > 0 && m.Fits(tried, shape) {
				spec = tried
				break
			}
		}
	}
	return spec
}

func randomOptions(t *testing.T, seed uint64, g *graph.Graph) shard.Options {
	random := rand.New(rand.NewPCG(seed, 9))
	m := meshOf(t, meshes[random.IntN(len(meshes))])
	opts := shard.Options{Mesh: m, Inputs: map[int]mesh.Spec{}, Outputs: map[int]mesh.Spec{}, Like: map[int]int{}}
	rarity := 1 + random.IntN(4)
	for i, v := range g.Inputs {
		if random.IntN(rarity) == 0 || i == 0 {
			opts.Inputs[i] = randomSpec(random, m, v.Shape)
		}
	}
	for i, v := range g.Outputs {
		if random.IntN(4) == 0 {
			opts.Outputs[i] = randomSpec(random, m, v.Shape)
		}
		for k, input := range g.Inputs {
			if input.Equal(v.Type) && random.IntN(2) == 0 {
				opts.Like[i] = k
			}
		}
	}
	return opts
}

func TestRandomGraphsUnderRandomSpecs(t *testing.T) {
	seen := map[graph.Op]int{}
	for seed := range uint64(300) {
		c, err := randgraph.New(seed, randgraph.Options{DType: graph.F64, Sizes: []int{1, 2, 4, 4, 6, 8, 12}, Smooth: true})
		check(t, err)
		g, err := graph.Differentiate(c.Graph)
		check(t, err)
		if seed%2 == 0 {
			optimized, err := passes.Run(c.Graph, passes.Options{})
			check(t, err)
			g = optimized.Graph
		}
		opts := randomOptions(t, seed, g)
		r, err := verify(g, c.Inputs, opts)
		if err != nil {
			t.Fatalf("seed %d, %+v: %v\nfrom\n%v", seed, opts, err, g)
		}
		for _, c := range r.Collectives {
			seen[c.Op]++
		}
	}
	for _, op := range graph.Collective.Ops() {
		if seen[op] == 0 {
			t.Errorf("no graph needed %s", op)
		}
	}
	t.Log(seen)
}
