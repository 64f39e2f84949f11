package passes

import (
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
)

const twoLayers = `fusegraph 1
x = input() type=f32[32,32] "x"
w = input() type=f32[32,32] "w"
return matmul(tanh(matmul(x, w)), w)
`

// everyPass asks for watches on a mesh that splits the rows of twoLayers.
func everyPass(t *testing.T) (*graph.Graph, Options) {
	return parse(t, twoLayers, "").withGradients(t).Graph, Options{
		Verify: true, WatchNaN: true,
		Mesh: mesh.Mesh{{Name: "dp", Size: 2}}, Ranks: []int{0, 1},
		Signature: Signature{Specs: map[int]mesh.Spec{0: {{Stride: 16 * 32}}}},
	}
}

func TestPrecisionWatchesAndShardingCompose(t *testing.T) {
	for _, fp16 := range []bool{false, true} {
		g, opts := everyPass(t)
		if opts.FP16 = fp16; !fp16 {
			opts.FP8 = &FP8{Force: true}
		}
		r, err := Run(g, opts)
		if err != nil {
			t.Fatal(err)
		}
		if r.Watches == nil || (r.LossScale != nil) != fp16 || (r.Counts[graph.Quantize] == 0) != fp16 || len(r.Sharding.Programs) != 2 {
			t.Fatalf("FP16 %v: a pass has not run: %+v", fp16, r)
		}
		for rank, p := range r.Sharding.Programs {
			if len(p.Inputs) != len(r.Signature.Inputs) || len(p.Outputs) != len(r.Signature.Outputs) || p.Inputs[0].Dim(0) != 16 {
				t.Errorf("FP16 %v: rank %d does not have the signature %+v, with half of the rows:\n%v", fp16, rank, r.Signature, p)
			}
		}
		if !fp16 {
			continue
		}
		unscaled, err := r.Unscaled()
		if err != nil {
			t.Fatal(err)
		}
		if want := r.Sharding.Inputs[:len(g.Inputs)]; !slices.Equal(unscaled.Sharding.Inputs, want) {
			t.Errorf("without the scale the inputs are split as %v, want %v", unscaled.Sharding.Inputs, want)
		}
	}
}

func TestVerifyNamesThePassThatBrokeARanksGraph(t *testing.T) {
	defer func(whole []pass) { pipeline = whole }(pipeline)
	pipeline = append(slices.Clip(pipeline), pass{name: "forget inputs", step: func(c *compilation) error {
		c.Sharding.Programs[1].Inputs = nil
		return nil
	}})
	if _, err := Run(everyPass(t)); err == nil || !strings.Contains(err.Error(), `pass "forget inputs"`) {
		t.Errorf("got the error %v", err)
	}
}
