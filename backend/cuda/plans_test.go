package cuda

import (
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func open(t testing.TB) gpu.Device {
	t.Helper()
	d, err := Open(0)
	kerneltest.Need(t, "FUSEGRAPH_REQUIRE_GPU", err)
	return d.(gpu.Device)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// draft is a plan that a test writes by hand.
type draft struct{ plantest.Draft }

// pointwise appends a step that stores the last instruction's value.
func (d *draft) pointwise(out *plan.Buffer, instrs ...plan.Instr) {
	d.Step(&plan.Loop{
		Rows: 1, Cols: out.Len, Compute: graph.F32, Instrs: instrs,
		Stores: []plan.Store{{Value: len(instrs) - 1, View: plan.Dense(out, 1, out.Len)}},
	})
}

func (d *draft) add(out, a, b *plan.Buffer) {
	d.pointwise(out, load(a), load(b), plan.Instr{Kind: plan.Apply, Op: graph.Add, Args: []int{0, 1}})
}

func load(b *plan.Buffer) plan.Instr {
	return plan.Instr{Kind: plan.Load, View: plan.Dense(b, 1, b.Len)}
}

// selected has a target choose the steps' kernels, and leaves the other buffers where the test put them.
func (d *draft) selected(t testing.TB, on plan.Target) *plan.Plan {
	t.Helper()
	must(t, on.Select(d.Steps))
	for _, s := range d.Steps {
		if s.Scratch != nil {
			s.Scratch = d.Buffer(plan.Arena, s.Scratch.DType, s.Scratch.Len)
		}
	}
	return &d.Plan
}

func (d *draft) compile(t testing.TB) target.Executable {
	t.Helper()
	device := open(t)
	e, err := device.Compile(d.selected(t, device.Target()))
	must(t, err)
	t.Cleanup(func() { must(t, e.Close()) })
	return e
}

// ramp counts up from start, wrapping so that sums stay exact.
func ramp(n int, start float32) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = start + float32(i%100003)
	}
	return values
}

func host[T mem.Elem](values []T) target.Arg { return target.Arg{Host: mem.Bytes(values)} }

func upload(t testing.TB, values []float32) target.Arg {
	t.Helper()
	m, err := open(t).Alloc(4 * len(values))
	must(t, err)
	t.Cleanup(func() { must(t, m.Free()) })
	must(t, m.Upload(mem.Bytes(values)))
	return target.Arg{Memory: m}
}

func download(t testing.TB, arg target.Arg, n int) []float32 {
	t.Helper()
	values := make([]float32, n)
	must(t, arg.Memory.Download(mem.Bytes(values)))
	return values
}

func expect(t testing.TB, got []float32, want func(i int) float32) {
	t.Helper()
	for i, v := range got {
		if v != want(i) {
			t.Fatalf("element %d is %v, want %v", i, v, want(i))
		}
	}
}
