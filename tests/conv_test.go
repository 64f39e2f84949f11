package tests

import (
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

// Gorgonia's Conv2d builds these without complaint.
func TestConvolutionThatDoesNotFit(t *testing.T) {
	for name, c := range map[string]struct{ height, width, stride, dilation int }{
		"rounded up to one window": {2, 2, 2, 1},
		"no window":                {2, 2, 1, 1},
		"one side too short":       {1, 5, 1, 1},
		"dilated":                  {6, 6, 1, 3},
	} {
		t.Run(name, func(t *testing.T) {
			g := G.NewGraph()
			x := G.NewTensor(g, G.Float32, 4, G.WithShape(2, 8, c.height, c.width), G.WithName("photos"))
			w := G.NewTensor(g, G.Float32, 4, G.WithShape(8, 8, 3, 3), G.WithName("filters"))
			y := must(G.Conv2d(x, w, tensor.Shape{3, 3}, nil, []int{c.stride, c.stride}, []int{c.dilation, c.dilation}))
			G.WithName("edges")(y)
			_, err := fusegraph.Explain(g, fusegraph.WithTarget("sm_90a"))
			if err == nil || !strings.Contains(err.Error(), "edges") || !strings.Contains(err.Error(), "does not fit") {
				t.Errorf("got %v, want an error that names the node and the cause", err)
			}
		})
	}
}

func TestConvolutionsAlternateDirections(t *testing.T) {
	g := G.NewGraph()
	x := G.NewTensor(g, G.Float32, 4, G.WithShape(2, 64, 9, 9), G.WithName("x"))
	w := G.NewTensor(g, G.Float32, 4, G.WithShape(64, 64, 3, 3), G.WithName("w"))
	for range 3 {
		x = must(G.Rectify(must(G.Conv2d(x, w, tensor.Shape{3, 3}, nil, []int{1, 1}, nil))))
	}
	r, err := fusegraph.Explain(g, fusegraph.WithTarget("sm_90a"), fusegraph.WithPrecision(fusegraph.BF16))
	check(t, err)
	var backwards []bool
	for line := range strings.Lines(r.Plan()) {
		if strings.Contains(line, "conv forward") {
			backwards = append(backwards, strings.Contains(line, " backwards"))
		}
	}
	if !slices.Equal(backwards, []bool{true, false, true}) {
		t.Errorf("the convolutions go backwards as %v, want every other one:\n%s", backwards, r.Plan())
	}
}
