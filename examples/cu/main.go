//go:build cu

// Command cu runs a dense layer on memory that belongs to a gorgonia.org/cu
// pipeline, and reads the result where the machine left it.
package main

import (
	"errors"
	"fmt"
	"log"
	"runtime"
	"unsafe"

	"gorgonia.org/cu"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	// The first machine on a card shares the context that is current on its thread.
	runtime.LockOSThread()
	ctx, err := cu.Device(0).MakeContext(cu.SchedAuto)
	if err != nil {
		return err
	}
	if err := cu.SetCurrentContext(ctx); err != nil {
		return err
	}

	// This stands for an earlier stage of the pipeline.
	input := [2][3]float32{{1, 2, 3}, {-4, 5, -6}}
	in, err := cu.MemAlloc(int64(unsafe.Sizeof(input)))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cu.MemFree(in)) }()
	if err := cu.MemcpyHtoD(in, unsafe.Pointer(&input), int64(unsafe.Sizeof(input))); err != nil {
		return err
	}

	g := G.NewGraph()
	x := G.NewMatrix(g, G.Float32, G.WithShape(2, 3), G.WithName("x"))
	weights := tensor.New(tensor.WithShape(3, 2), tensor.WithBacking([]float32{1, 0, 0, 1, 1, 1}))
	w := G.NewMatrix(g, G.Float32, G.WithValue(weights), G.WithName("w"))
	y := G.Must(G.Square(G.Must(G.Mul(x, w))))

	m, err := fusegraph.NewMachine(g, fusegraph.WithDevice("cuda"), fusegraph.WithResident(w), fusegraph.WithDevicePtrs(x, y))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	if err := m.LetDevicePtr(x, in); err != nil {
		return err
	}
	if err := m.RunAll(); err != nil {
		return err
	}
	out, err := m.DevicePtr(y)
	if err != nil {
		return err
	}

	// And this for a later stage. It needs no wait: runs are ordered with the default stream.
	var output [2][2]float32
	if err := cu.MemcpyDtoH(unsafe.Pointer(&output), out, int64(unsafe.Sizeof(output))); err != nil {
		return err
	}
	fmt.Printf("square(%v · w) = %v, at device address %v\n", input, output, out)
	return nil
}
