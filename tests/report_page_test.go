package tests

import (
	"encoding/json"
	"html"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/internal/report"
	"github.com/fusegraph/fusegraph/internal/testkit/optest"
	"github.com/fusegraph/fusegraph/nn"
	"github.com/fusegraph/fusegraph/passes"
)

func wantText(t *testing.T, markup string, parts ...string) {
	t.Helper()
	text := html.UnescapeString(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(markup, ""))
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("the page lacks %q:\n%.2000s", part, text)
		}
	}
}

func withName(name string, n *G.Node) *G.Node {
	G.WithName(name)(n)
	return n
}

func TestPageShowsAStoredProfile(t *testing.T) {
	text, err := os.ReadFile("testdata/gpu_profile.json")
	check(t, err)
	var doc report.Document
	check(t, json.Unmarshal(text, &doc))
	wantText(t, browsed(t, &doc, "Steps"), "on NVIDIA H200", "Share of ceiling", "TFLOP/s", "% of memory")
	wantText(t, browsed(t, &doc, "Memory"), "The peak is 142 MiB", "at step 13 ")
}

func TestStepsOfTheBackwardPassAreMarked(t *testing.T) {
	k := optest.NewKit(tensor.Float32)
	x := k.Data(2, 8, 8, 8)
	for _, name := range []string{"first filter", "second filter"} {
		x = must(G.Conv2d(x, withName(name, k.Var(8, 8, 3, 3)), tensor.Shape{3, 3}, []int{1, 1}, []int{1, 1}, []int{1, 1}))
		x = must(G.Tanh(withName("image", x)))
	}
	_, err := G.Grad(must(G.Mean(x)), k.Variables...)
	check(t, err)
	onCPU, err := fusegraph.Explain(k.Graph, fusegraph.WithDevice("cpu"))
	check(t, err)
	for _, r := range []*fusegraph.Report{onCPU, explainOnHopper(t, k.Graph)} {
		doc := documentOf(t, r)
		for _, filter := range []string{"first filter", "second filter"} {
			reads := func(s report.Step) bool {
				return slices.ContainsFunc(s.Reads, func(b int) bool { return doc.Buffers[b].Name == filter })
			}
			if first := doc.Steps[slices.IndexFunc(doc.Steps, reads)]; first.Gradient != nil {
				t.Errorf("%s: the first step that reads the %s is marked %+v", r.Device, filter, first.Gradient)
			}
			if !slices.ContainsFunc(doc.Steps, func(s report.Step) bool {
				return s.Gradient != nil && s.Gradient.Of == "conv2d" && slices.Equal(s.Gradient.For, []string{filter})
			}) {
				t.Errorf("%s: no step is the gradient of conv2d for the %s", r.Device, filter)
			}
		}
	}
	wantText(t, browsed(t, onCPU, "Steps"), "gradient of conv2d, for second filter")
}

func TestLayersThatReuseNamesKeepTheirOwnRemarks(t *testing.T) {
	k := optest.NewKit(tensor.Float32)
	x, gate := k.Data(8, 8), (*G.Node)(nil)
	for range 2 {
		gate = withName("gate", must(G.Mul(x, k.Var(8, 8))))
		x = withName("out", must(G.HadamardProd(must(nn.SiLU(gate)), withName("up", must(G.Mul(x, k.Var(8, 8)))))))
	}
	r, err := fusegraph.Explain(k.Graph, fusegraph.WithDevice("cpu"), fusegraph.WithOutputs(x, gate))
	check(t, err)
	doc, kinds := documentOf(t, r), []passes.RemarkKind(nil)
	for _, n := range slices.Concat(doc.Before, doc.After) {
		for i := 0; i < len(n.Remarks) && slices.Contains(n.Names, "gate"); i++ {
			kinds = append(kinds, doc.Remarks[n.Remarks[i]].Kind)
		}
	}
	if want := []passes.RemarkKind{passes.Fused, passes.Declined, passes.Fused, passes.Declined}; !slices.Equal(kinds, want) {
		t.Errorf("the gates of both graphs are %q, want %q", kinds, want)
	}
}
