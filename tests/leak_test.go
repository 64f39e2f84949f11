package tests

import (
	"flag"
	"fmt"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"testing"
	"time"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

var (
	lifetimes = flag.Int("lifetimes", 40, "the machines that TestMachinesLeaveNothingBehind opens and closes")
	longRun   = flag.Int("steps", 1000, "the steps that TestStepsLeaveNothingBehind takes")
)

// usage is what the process holds. Pages counts the C libraries' memory too, and
// is 0 where there is no /proc. Device counts every process on the card.
type usage struct{ Goroutines, Heap, Pages, Device int }

// measure takes the least of a few readings, since workers and finalizers take a moment to end.
func measure(t *testing.T, onGPU bool) usage {
	u := usage{math.MaxInt, math.MaxInt, 0, 0}
	for range 3 {
		var stats runtime.MemStats
		time.Sleep(20 * time.Millisecond)
		debug.FreeOSMemory()
		runtime.ReadMemStats(&stats)
		u.Goroutines, u.Heap = min(u.Goroutines, runtime.NumGoroutine()), min(u.Heap, int(stats.HeapAlloc))
	}
	if statm, err := os.ReadFile("/proc/self/statm"); err == nil {
		_, err = fmt.Sscan(string(statm), new(int), &u.Pages)
		check(t, err)
	}
	if onGPU {
		card, err := cuda.Open(0)
		check(t, err)
		u.Device, err = card.(gpu.Device).MemoryInUse()
		check(t, err)
	}
	return u
}

// wantFlat fails if memory grows between a short and a long spell of work.
func wantFlat(t *testing.T, count int, work func() *fusegraph.Machine) {
	t.Helper()
	onGPU := work().Report().Device != "cpu"
	spell := func(count int) usage {
		for range count {
			work()
		}
		return measure(t, onGPU)
	}
	before, after := spell(2+count/20), spell(count)
	t.Logf("%d times: from %+v to %+v", count, before, after)
	if after.Goroutines > before.Goroutines || after.Heap > before.Heap+1<<19 || after.Device > before.Device ||
		(after.Pages-before.Pages)*os.Getpagesize() > 32<<20 {
		t.Errorf("memory grew from %+v to %+v", before, after)
	}
}

func leakModel() *transformer {
	d := tiny
	d.layers, d.dropout = 1, 0.1
	return newTransformer(tensor.Float32, d, true)
}

func TestMachinesLeaveNothingBehind(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		large, small, count := leakModel(), newRegression(t), 0
		wantFlat(t, *lifetimes, func() *fusegraph.Machine {
			m := small
			if count++; count%3 == 1 {
				m = regression{net: large.net, loss: large.loss, weights: large.weights}
			}
			vm, err := fusegraph.NewMachine(m.ExprGraph, device, fusegraph.WithResident(m.weights...))
			check(t, err)
			solver := fusegraph.NewAdamSolver()
			train(t, vm, solver, m.loss, m.weights, 2)
			check(t, solver.Close())
			check(t, vm.Close())
			return vm
		})
	})
}

// Each step binds a new batch, as a training loop does.
func TestStepsLeaveNothingBehind(t *testing.T) {
	eachDevice(t, func(t *testing.T, device fusegraph.Option) {
		m, solver := leakModel(), fusegraph.NewAdamSolver()
		vm := machine(t, m.ExprGraph, device, fusegraph.WithResident(append(G.Nodes{m.x}, m.weights...)...))
		wantFlat(t, *longRun, func() *fusegraph.Machine {
			check(t, vm.Let(m.x, m.value(list{0.5, -1, 2}, m.x.Shape()...)))
			train(t, vm, solver, m.loss, m.weights, 1)
			return vm
		})
		check(t, solver.Close())
	})
}
