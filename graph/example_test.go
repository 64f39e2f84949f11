package graph_test

import (
	"fmt"
	"log"

	"github.com/fusegraph/fusegraph/graph"
)

func ExampleParse() {
	g, err := graph.Parse(`fusegraph 1
		x = input() type=f64[2] "x"
		return add(mul(x, x), x)`)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(g)
	fmt.Println(graph.Eval(g, [][]float64{{2, 3}}, 0, 0))
	// Output:
	// fusegraph 1
	// v0 = input() type=f64[2] "x"
	// v1 = mul(v0, v0) // f64[2]
	// v2 = add(v1, v0) // f64[2]
	// return v2
	// [[6 12]] <nil>
}
