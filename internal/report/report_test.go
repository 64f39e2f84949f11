package report

import (
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/passes"
)

func TestRegionsHoldWhatWasSimplifiedAway(t *testing.T) {
	g, err := graph.Parse(`fusegraph 1
x = input() type=f32[8,8] "x"
w = input() type=f32[8,8] "w"
u = input() type=f32[8,8] "u"
e = exp(x) "e"
z = matmul(e, w) "z"
a = mul(z, sigmoid(z)) "a"
there = transpose(a) axes=(1,0) "there"
back = transpose(there) axes=(1,0) "back"
up = matmul(e, u) "up"
y = mul(back, up) "y"
out = tanh(y) "out"
return out`)
	if err != nil {
		t.Fatal(err)
	}
	c, err := engine.Compile(g, &engine.Settings{Target: cpu.Open().Target()}, passes.Signature{}, nil)
	if err != nil {
		t.Fatal(err)
	}
	s := Of(c, nil, Summary{})
	d := s.graphs()
	var outside []string
	for _, n := range d.Before {
		if d.fusion(n) < 0 {
			outside = append(outside, n.Names...)
		}
	}
	if want := []string{"x", "e", "w", "u", "out"}; !slices.Equal(outside, want) {
		t.Errorf("%q are outside the fusion, want %q", outside, want)
	}
}
