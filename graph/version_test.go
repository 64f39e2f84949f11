package graph_test

import (
	"math"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/tools/txtar"

	"github.com/fusegraph/fusegraph/graph"
)

// digest weighs a graph's results on fixed inputs: floats between 0.1 and 0.9, and integers that are 1.
func digest(g *graph.Graph) (sum float64, err error) {
	count := 0.0
	next := func() float64 { count++; return 0.5 + 0.4*math.Sin(count*count) }
	inputs := make([][]float64, len(g.Inputs))
	for i, v := range g.Inputs {
		inputs[i] = slices.Repeat([]float64{1}, v.Len())
		for j := 0; v.DType.IsFloat() && j < v.Len(); j++ {
			inputs[i][j] = next()
		}
	}
	results, err := graph.Eval(g, inputs, 1, 0)
	for _, x := range slices.Concat(results...) {
		sum += next() * x
	}
	return sum, err
}

func TestVersion1KeepsItsMeaning(t *testing.T) {
	archive, err := txtar.ParseFile("testdata/version1.txtar")
	if err != nil {
		t.Fatal(err)
	}
	for _, file := range archive.Files {
		want, err := strconv.ParseFloat(file.Name, 64)
		if err != nil {
			t.Fatal(err)
		}
		g, err := graph.Parse(string(file.Data))
		if err != nil {
			t.Fatalf("%v in\n%s", err, file.Data)
		}
		if got, err := digest(g); err != nil || !(math.Abs(got-want) <= 1e-9*math.Abs(want)) {
			t.Errorf("got the digest %v and the error %v, want %v, for\n%s", got, err, want, file.Data)
		}
	}
}
