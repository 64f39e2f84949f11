package shard_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/devices"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
	"github.com/fusegraph/fusegraph/passes"
	"github.com/fusegraph/fusegraph/passes/internal/shard"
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
	for seed := range uint64(240) {
		c := randomCase(t, seed)
		if seed >= 200 {
			var err error
			c, err = randgraph.Convnet(seed, randgraph.Options{DType: graph.F64, Sizes: []int{2, 3, 4}})
			check(t, err)
		}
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

// runOnCPU lowers every rank's part of a case, runs them together, and returns the outputs.
func runOnCPU(t *testing.T, c randgraph.Case, opts shard.Options, random philox.State) []graph.Tensor {
	on, err := devices.ChooseOnMesh("cpu", "", opts.Mesh, true)
	check(t, err)
	on.World.Hold()
	defer func() { check(t, on.World.Release()) }()
	settings := &engine.Settings{Device: on.Device, World: on.World, Target: on.Target, Mesh: opts.Mesh}
	compiled, err := engine.Compile(c.Graph, settings, passes.Signature{Specs: opts.Inputs}, nil)
	check(t, err)
	defer func() { check(t, compiled.Close()) }()
	var outputs []graph.Tensor
	for _, v := range c.Graph.Outputs {
		outputs = append(outputs, graph.NewTensor(v.Type, nil))
	}
	check(t, compiled.Run(func(r engine.Role, _ *plan.Buffer) ([]byte, target.Memory, error) {
		if r.Output {
			return outputs[r.Index].Bytes, nil, nil
		}
		return graph.NewTensor(c.Graph.Inputs[r.Index].Type, c.Inputs[r.Index]).Bytes, nil, nil
	}, random))
	return outputs
}

func TestRandomGraphsOnTheCPU(t *testing.T) {
	for seed := range uint64(150) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			c, random := randomCase(t, seed+1e6), philox.State{Seed: seed}
			want, err := graph.Eval(c.Graph, c.Inputs, random.Seed, random.Run)
			check(t, err)
			opts := randomOptions(t, seed, c.Graph)
			for i, got := range runOnCPU(t, c, opts, random) {
				if !slices.EqualFunc(got.Float64s(), want[i], near) {
					t.Errorf("output %d is wrong under %v in\n%v", i, opts, c.Graph)
				}
			}
		})
	}
}

func randomCase(t *testing.T, seed uint64) randgraph.Case {
	c, err := randgraph.New(seed, randgraph.Options{DType: graph.F64, Sizes: []int{1, 2, 4, 4, 6, 8, 12}, Smooth: true})
	check(t, err)
	return c
}

// Randgraph seldom cuts a tensor into parts, or joins unequal ones.
func TestRandomPartsUnderRandomSpecs(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 5))
		g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
			axis, unit := random.IntN(2), []int{2, 4, 6, 12}[random.IntN(4)]
			sizes := []int{unit * (1 + random.IntN(3)), unit, unit}[:2+random.IntN(2)]
			shape := graph.Shape{4, 6}.With(axis, sizes[0]+(len(sizes)-1)*unit)
			x, w := b.Input(graph.Type{DType: graph.F64, Shape: shape.With(1, 4)}), b.Input(graph.Type{DType: graph.F64, Shape: shape.With(0, 4)})
			z, start := b.Op(graph.MatMul, x, w), 0
			var parts []*graph.Value
			for i, size := range sizes {
				part := b.With(graph.Dropout, graph.Attrs{Drop: graph.Drop{P: 0.5, Ordinal: i, Training: true}}, b.Slice(z, axis, start, 1, size))
				parts, start = slices.Insert(parts, random.IntN(i+1), b.Op(graph.Mul, part, b.Input(part.Type))), start+size
			}
			y := b.With(graph.Dropout, graph.Attrs{Drop: graph.Drop{P: 0.5, Ordinal: 3, Training: true}}, b.Concat(axis, parts...))
			return append(b.Node(graph.Grad, graph.Attrs{Count: 1}, y, b.Input(y.Type), x, w).Out, y)
		})
		check(t, err)
		optimized, err := passes.Run(g, passes.Options{})
		check(t, err)
		opts := randomOptions(t, seed, g)
		if _, err := verify(optimized.Graph, randomInputs(g), opts); err != nil {
			t.Fatalf("seed %d, %+v: %v\nfrom\n%v", seed, opts, err, optimized.Graph)
		}
	}
}
