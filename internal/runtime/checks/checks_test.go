package checks

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
)

func TestOnlyCheapAndExactIndicesAreForecast(t *testing.T) {
	for name, c := range map[string]struct {
		by       graph.DType
		op       graph.Op
		foreseen bool
	}{
		"integers":         {graph.I64, graph.Add, true},
		"positions":        {graph.F64, graph.Add, true},
		"float32":          {graph.F32, graph.Add, false},
		"a matmul":         {graph.F64, graph.MatMul, false},
		"integer division": {graph.I64, graph.Div, false},
	} {
		g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
			table, x := b.Input(graph.Type{DType: graph.F32, Shape: graph.Shape{5, 3}}), b.Input(graph.Type{DType: c.by, Shape: graph.Shape{2, 2}})
			indices := b.Convert(b.Reshape(b.Op(c.op, x, x), 4), graph.I64)
			return []*graph.Value{b.With(graph.Gather, graph.Attrs{Axes: []int{0}}, table, indices)}
		})
		if err != nil {
			t.Fatal(err)
		}
		forecast, ranges, err := Forecast(g)
		if err != nil || (forecast != nil) != c.foreseen {
			t.Fatalf("%s: the forecast is %v, with the error %v", name, forecast, err)
		}
		if c.foreseen && (!ranges[0].Holds([]int64{0, 4}) || ranges[0].Holds([]int64{5}) || ranges[0].Holds([]int64{-1})) {
			t.Errorf("%s: the range is %+v, for 5 rows", name, ranges[0])
		}
	}
}
