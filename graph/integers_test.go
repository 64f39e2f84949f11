package graph_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

func TestIntegersSurviveTheTextFormAndTheInterpreter(t *testing.T) {
	g, err := graph.Parse(`fusegraph 1
a = const() type=i64[2] data=(9223372036854775807,9007199254740993)
b = fill() type=i64[2] value=9007199254740993
c = fill() type=i64[2] value=1.152921504606847e+18
small = fill() type=i32[1] value=2147483647
wrapped = convert(div(add(small, small), fill(type=i32[1] value=2)) type=i64[1])
y = concat(a, sub(a, b), add(a, c), reduce_max(neg(a) axes=(0)), wrapped) axes=(0)
return y`)
	if err == nil {
		g, err = graph.Parse(g.String())
	}
	if err != nil {
		t.Fatal(err)
	}
	out, err := graph.Interpret(g, nil, 0, 0)
	if err != nil {
		t.Fatal(err)
	}
	const big = 1<<53 + 1
	want := []int64{math.MaxInt64, big, math.MaxInt64 - big, 0, math.MinInt64 + 1<<60 - 1, big + 1<<60, -big, -1}
	if got := mem.As[int64](out[0].Bytes); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestIntegersThatDoNotFitAreRefused(t *testing.T) {
	for _, node := range []string{
		"fill() type=i64[1] value=9223372036854775808", "fill() type=i64[1] value=-9223372036854775809",
		"const() type=i32[1] data=(2147483648)", "pad(fill(type=i64[1])) type=i64[2] start=(0) step=(1) value=9007199254740993",
	} {
		if _, err := graph.Parse("fusegraph 1\ny = " + node + "\nreturn y"); err == nil {
			t.Errorf("%s was accepted", node)
		}
	}
}

func TestInterpreterRefusesToDivideAnIntegerByZero(t *testing.T) {
	g, err := graph.Parse("fusegraph 1\nx = iota() type=i32[2] axes=(0)\nreturn div(x, x)")
	if err == nil {
		_, err = graph.Interpret(g, nil, 0, 0)
	}
	if !errors.Is(err, graph.ErrDivisionByZero) {
		t.Errorf("got %v", err)
	}
}
