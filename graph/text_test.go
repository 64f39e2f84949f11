package graph_test

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/testkit/randgraph"
)

func checkRoundTrip(t *testing.T, g *graph.Graph) {
	t.Helper()
	again, err := graph.Parse(g.String())
	if err != nil {
		t.Fatalf("%v in\n%v", err, g)
	}
	if err := graph.Verify(again); err != nil || again.String() != g.String() {
		t.Fatalf("error %v; printed\n%v\nand read back\n%v", err, g, again)
	}
}

func TestRandomGraphsRoundTrip(t *testing.T) {
	for seed := range uint64(200) {
		c, err := randgraph.New(seed, randgraph.Options{DType: graph.F32, Sizes: []int{1, 2, 3}})
		if err != nil {
			t.Fatal(err)
		}
		checkRoundTrip(t, c.Graph)
	}
}

func TestParseAcceptsWhatEditorsSave(t *testing.T) {
	text := "\ufeff// a comment\r\n\r\nfusegraph 1\r\n\tgröße = input() type=f32[2]  \"重み \\\"a\\\"\\n\" // why\r\n\r\nreturn exp(größe)"
	g, err := graph.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	if got := g.Inputs[0].Node.Names[0]; got != "重み \"a\"\n" || len(g.Nodes) != 1 {
		t.Fatalf("got the name %q in\n%v", got, g)
	}
	checkRoundTrip(t, g)
}

func TestParseErrorsSayWhere(t *testing.T) {
	const head = "fusegraph 1\nx = input() type=f32[2]\n"
	for text, want := range map[string]string{
		"":                                                "line 1, column 1: want fusegraph",
		"fusegraph 2\nreturn":                             "line 1, column 11: the text has format version 2",
		head:                                              "line 3, column 1: want a name, got the end of the text",
		head + "return y":                                 "line 3, column 8: y is not defined",
		head + "x = exp(x)\nreturn":                       "line 3, column 1: x is defined twice",
		head + "y = frob(x)\nreturn":                      `line 3, column 5: there is no op "frob"`,
		head + "y = add(x)\nreturn":                       "line 3, column 5: add: want 2 operands",
		head + "y = dropout(x) p=2\nreturn":               "must lie in [0, 1]",
		head + "y = exp(x) colour=1\nreturn":              `line 3, column 12: want an attribute, got "colour"`,
		head + "y = const() data=(1)\nreturn":             "want a type of 1 elements",
		head + "y = input() type=f32[0]\nreturn":          "empty or too large",
		head + "return fill(type=bool[] value=3)":         "bool cannot hold 3",
		head + "return const(type=i32[2] data=(1,0.5))":   "i32 cannot hold 0.5",
		head + "y = exp(x)\nreturn grad(y, x, y count=1)": "line 4, column 8: grad: want gradients of inputs only",
		head + "return x\nx":                              "line 4, column 1: want the end of the text",
	} {
		if _, err := graph.Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", text, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for seed := range uint64(20) {
		c, err := randgraph.New(seed, randgraph.Options{DType: graph.F64, Sizes: []int{1, 2}})
		if err != nil {
			f.Fatal(err)
		}
		f.Add(c.Graph.String())
	}
	f.Fuzz(func(t *testing.T, text string) {
		if g, err := graph.Parse(text); err == nil {
			checkRoundTrip(t, g)
		}
	})
}

func TestLimits(t *testing.T) {
	for want, text := range map[string]string{
		"at most 64 axes, got 65": "fusegraph 1\nx = input() type=f32[1" + strings.Repeat(",1", 64) + "]\nreturn x",
		"empty or too large":      "fusegraph 1\nx = input() type=f32[1073741824,1073741824]\nreturn x",
		"longer than 256 MiB":     string(make([]byte, graph.MaxText+1)),
	} {
		if _, err := graph.Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v, want one with %q", err, want)
		}
	}
}
