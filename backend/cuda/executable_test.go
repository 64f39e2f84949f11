package cuda

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// The larger size spans more chunks than there are pinned buffers.
func TestHostParameters(t *testing.T) {
	open(t)
	for _, n := range []int{3, 5<<20 + 1} {
		var d draft
		out, total, in := d.Buffer(plan.Output, graph.F32, n), d.Buffer(plan.InOut, graph.F32, n), d.Buffer(plan.Input, graph.F32, n)
		constant, sum := d.Buffer(plan.Constant, graph.F32, n), d.Buffer(plan.Arena, graph.F32, n)
		c := ramp(n, 7)
		constant.Data = mem.Bytes(c)
		d.add(sum, in, constant)
		d.add(total, total, sum)
		d.add(out, sum, sum)
		e := d.compile(t)
		for run := range 2 {
			x, y, z := ramp(n, float32(run)), make([]float32, n), ramp(n, 1000)
			before := slices.Clone(z)
			must(t, e.Run([]target.Arg{host(y), host(z), host(x)}, philox.State{}))
			expect(t, y, func(i int) float32 { return 2 * (x[i] + c[i]) })
			expect(t, z, func(i int) float32 { return before[i] + x[i] + c[i] })
		}
	}
}

// Runs are queued without waiting, on more sets of addresses than there are recordings.
func TestResidentAddressesMayChange(t *testing.T) {
	const n, sets = 1 << 20, maxRecordings + 2
	var d draft
	in, total := d.Resident(plan.Input, n), d.Resident(plan.InOut, n)
	d.add(total, total, in)
	e := d.compile(t)
	var args [sets][]target.Arg
	var runs [sets]float32
	for s := range args {
		args[s] = []target.Arg{upload(t, ramp(n, float32(s))), upload(t, make([]float32, n))}
	}
	for _, s := range []int{0, 0, 1, 0, 2, 3, 4, 5, 0, 1, 5, 5, 2, 3, 4} {
		must(t, e.Run(args[s], philox.State{}))
		runs[s]++
	}
	for s := range args {
		x := ramp(n, float32(s))
		expect(t, download(t, args[s][1], n), func(i int) float32 { return runs[s] * x[i] })
	}
}

// No run waits, and each reads its input many times, so an upload that came early would change the sum.
func TestLargeUploadsWaitForTheRunBefore(t *testing.T) {
	const n, reads, runs = overlappedBytes, 64, 8
	var d draft
	in, total := d.Buffer(plan.Input, graph.F32, n), d.Resident(plan.InOut, n)
	for range reads {
		d.add(total, total, in)
	}
	e, sum := d.compile(t), upload(t, make([]float32, n))
	for run := range runs {
		must(t, e.Run([]target.Arg{host(slices.Repeat([]float32{float32(run)}, n)), sum}, philox.State{}))
	}
	expect(t, download(t, sum, n), func(int) float32 { return reads * runs * (runs - 1) / 2 })
}

// A host step lies between two draws, and fails once, so that the run stops early.
func TestRandomStateFollowsTheCaller(t *testing.T) {
	const n = 512
	var d draft
	fail := errors.New("the op failed")
	var outcome error
	for ordinal := range 2 {
		d.pointwise(d.Buffer(plan.Output, graph.F32, n), plan.Instr{Kind: plan.Uniform, Ordinal: ordinal, View: plan.Dense(nil, 1, n)})
		if ordinal == 0 {
			d.Step(&plan.Host{Do: func(_, _ [][]byte) error { return outcome }})
		}
	}
	e := d.compile(t)
	for k, s := range [][2]uint64{{0, 0}, {0, 1}, {0, 2}, {0, 2}, {5, 3}, {5, 4}, {5, 5}, {5, 1<<32 - 1}, {5, 1 << 32}} {
		state, draws := philox.State{Seed: s[0], Run: s[1]}, [2][]float32{make([]float32, n), make([]float32, n)}
		if outcome = nil; k == 5 {
			outcome = fail
		}
		if err := e.Run([]target.Arg{host(draws[0]), host(draws[1])}, state); !errors.Is(err, outcome) {
			t.Fatalf("run %d: got %v, want %v", k, err, outcome)
		} else if err != nil {
			continue
		}
		for ordinal, got := range draws {
			expect(t, got, func(i int) float32 { return float32(state.Uniform(ordinal, uint64(i))) })
		}
	}
}

func TestHostStepBetweenKernels(t *testing.T) {
	const n = 1000
	var d draft
	in, out := d.Resident(plan.Input, n), d.Buffer(plan.Output, graph.F32, n)
	twice, reversed := d.Buffer(plan.Arena, graph.F32, n), d.Buffer(plan.Arena, graph.F32, n)
	d.add(twice, in, in)
	d.Step(&plan.Host{In: []*plan.Buffer{twice}, Out: []*plan.Buffer{reversed}, Do: func(in, out [][]byte) error {
		copy(out[0], in[0])
		slices.Reverse(mem.As[float32](out[0]))
		return nil
	}})
	d.add(out, reversed, in)
	y := make([]float32, n)
	must(t, d.compile(t).Run([]target.Arg{upload(t, ramp(n, 0)), host(y)}, philox.State{}))
	expect(t, y, func(i int) float32 { return float32(2*(n-1-i) + i) })
}

func TestBadIndexFailsOneRun(t *testing.T) {
	var d draft
	d.Step(&plan.Gather{Indexed: plan.Indexed{
		Outer: 1, Size: 4, Count: 2, Inner: 1,
		Table: d.Buffer(plan.Input, graph.F32, 4), Indices: d.Buffer(plan.Input, graph.I64, 2), Selection: d.Buffer(plan.Output, graph.F32, 2),
	}})
	e, y := d.compile(t), []float32{-1, -1}
	err := e.Run([]target.Arg{host(ramp(4, 10)), host([]int64{1, 9}), host(y)}, philox.State{})
	if fault, ok := errors.AsType[*plan.IndexError](err); !ok || *fault != (plan.IndexError{Step: d.Steps[0], Index: 9, Size: 4, Row: 1}) {
		t.Fatalf("got %v, want index 9 outside a table of 4", err)
	}
	expect(t, y, func(int) float32 { return -1 })
	must(t, e.Run([]target.Arg{host(ramp(4, 10)), host([]int64{2, 3}), host(y)}, philox.State{}))
	expect(t, y, func(i int) float32 { return float32(12 + i) })
}

// Each goroutine compiles, records, runs and frees while the others do, through the library and our own kernels.
func TestManyGoroutines(t *testing.T) {
	open(t)
	const m, n, k = 48, 40, 300
	for g := range 8 {
		t.Run(fmt.Sprint(g), func(t *testing.T) {
			t.Parallel()
			for round := range 10 {
				var d draft
				d.Step(plantest.DenseMatMul(graph.F32, m, n, k, []graph.Op{graph.Neg, graph.Neg}[:g%2*2]...))
				a, b, y := make([]float32, m*k), ramp(k*n, float32(g+round)), make([]float32, m*n)
				for i := range m {
					a[i*k+i] = 1
				}
				e := d.compile(t)
				must(t, errors.Join(e.Run([]target.Arg{host(a), host(b), host(y)}, philox.State{}), e.Close()))
				expect(t, y, func(i int) float32 { return b[i] })
			}
		})
	}
}

func TestCloseReturnsMemory(t *testing.T) {
	const n = 1 << 24
	var d draft
	d.pointwise(d.Buffer(plan.Arena, graph.F32, n), plan.Instr{Kind: plan.Const, Value: 1})
	cycle := func() int {
		e := d.compile(t)
		must(t, errors.Join(e.Run(nil, philox.State{}), e.Close()))
		used, err := open(t).MemoryInUse()
		must(t, err)
		return used
	}
	// Other processes share the card, so only growth on every cycle is a leak.
	before := cycle()
	for range 20 {
		after := cycle()
		if after <= before {
			return
		}
		before = after
	}
	t.Error("memory in use grows with every executable")
}

func TestErrorsNameTheCause(t *testing.T) {
	device := open(t)
	var d, huge, broken draft
	d.add(d.Resident(plan.Output, 4), d.Buffer(plan.Input, graph.F32, 4), d.Params[1])
	huge.Buffer(plan.Arena, graph.F32, 1<<40)
	broken.pointwise(broken.Buffer(plan.Arena, graph.F32, 4), plan.Instr{Kind: plan.Const})
	broken.Steps[0].Name = "not an identifier"
	e, closed, good, freed := d.compile(t), d.compile(t), upload(t, ramp(4, 0)), upload(t, ramp(4, 0))
	must(t, errors.Join(closed.Close(), freed.Memory.Free()))
	run := func(e target.Executable, args ...target.Arg) error { return e.Run(args, philox.State{}) }
	address := good.Memory.(*memory).Address()
	for want, err := range map[string]error{
		"no GPU 999":                  second(Open(999)),
		"4096.00 GiB of temporaries":  second(device.Compile(&huge.Plan)),
		"smaller batch":               second(device.Alloc(1 << 42)),
		`["node"]: compiling kernel`:  second(device.Compile(broken.selected(t, device.Target()))),
		"2 parameters":                run(e, good),
		"want 16 bytes, got 12":       run(e, good, host(ramp(3, 0))),
		"needs memory on cuda:0":      run(e, host(ramp(4, 0)), host(ramp(4, 0))),
		"was freed":                   run(e, freed, host(ramp(4, 0))),
		"is closed":                   run(closed, good, host(ramp(4, 0))),
		"the host's holds 3":          good.Memory.Upload(make([]byte, 3)),
		"not aligned":                 second(device.Borrow(address+4, 4)),
		"but the value has 268435456": second(device.Borrow(address, 1<<28)),
		"not an address":              second(device.Borrow(plan.Align, 4)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	must(t, run(e, good, host(ramp(4, 0))))
	expect(t, download(t, good, 4), func(i int) float32 { return float32(2 * i) })
}

func second[T any](_ T, err error) error { return err }

func TestAllocZeroes(t *testing.T) {
	const n = 1 << 16
	must(t, upload(t, ramp(n, 1)).Memory.Free())
	m, err := open(t).Alloc(4 * n)
	must(t, err)
	expect(t, download(t, target.Arg{Memory: m}, n), func(int) float32 { return 0 })
	must(t, m.Free())
}
