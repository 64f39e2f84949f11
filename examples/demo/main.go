// Demo runs a transformer layer of stock Gorgonia ops on the TapeMachine and on
// fusegraph, and prints the fusions, the device, the error and the speed-up.
package main

import (
	"errors"
	"fmt"
	"log"
	"math"
	"slices"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	fmt.Printf("A transformer layer in float32: batch %d, length %d, width %d, window %d\n\n", batch, length, width, window)

	g, exact := newLayer(tensor.Float64)
	if _, err := timed(G.NewTapeMachine(g, G.EvalMode()), 1); err != nil {
		return err
	}
	g, stock := newLayer(tensor.Float32)
	stockTime, err := timed(G.NewTapeMachine(g, G.EvalMode()), 3)
	if err != nil {
		return err
	}
	g, fused := newLayer(tensor.Float32)
	m, err := fusegraph.NewMachine(g, fusegraph.EvalMode())
	if err != nil {
		return err
	}
	fusedTime, err := timed(m, 21)
	if err != nil {
		return err
	}

	fmt.Println(m.Report())
	fmt.Printf("%-12s %12s  %s\n", "", "median time", "relative error against the float64 TapeMachine")
	fmt.Printf("%-12s %12v  %.1e\n", "TapeMachine", stockTime.Round(time.Microsecond), distance(stock, exact))
	fmt.Printf("%-12s %12v  %.1e\n", "fusegraph", fusedTime.Round(time.Microsecond), distance(fused, exact))
	fmt.Printf("\nspeed-up: %.1fx\n", stockTime.Seconds()/fusedTime.Seconds())
	return nil
}

// timed runs a machine, closes it, and returns the median time of a run.
func timed(vm G.VM, runs int) (median time.Duration, err error) {
	defer func() { err = errors.Join(err, vm.Close()) }()
	times := make([]time.Duration, runs)
	for i := range times {
		vm.Reset()
		start := time.Now()
		if err := vm.RunAll(); err != nil {
			return 0, err
		}
		times[i] = time.Since(start)
	}
	slices.Sort(times)
	return times[runs/2], nil
}

// distance is the error of a float32 result in the 2-norm, relative to a float64 one.
func distance(got, want *G.Node) float64 {
	var diff, size float64
	exact := want.Value().Data().([]float64)
	for i, x := range got.Value().Data().([]float32) {
		diff += math.Pow(float64(x)-exact[i], 2)
		size += exact[i] * exact[i]
	}
	return math.Sqrt(diff / size)
}
