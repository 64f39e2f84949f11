package main

import (
	"math"
	"testing"
)

func TestItLearnsAsOneRankDoes(t *testing.T) {
	_, want, err := train("cpu", 1, 1, 100)
	if err != nil {
		t.Fatal(err)
	}
	first, last, err := train("cpu", 2, 2, 100)
	if err != nil || !(last < first/4) || math.Abs(float64(last/want-1)) > 1e-3 {
		t.Errorf("the loss fell from %v to %v, and on one rank to %v; error %v", first, last, want, err)
	}
}
