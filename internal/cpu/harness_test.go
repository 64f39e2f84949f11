package cpu

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

var random = philox.State{Seed: 0x123456789abcdef, Run: 5<<32 + 7}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// execute runs p on copies of its buffers, and returns those.
func execute(t *testing.T, isa simd.ISA, threads int, p *plan.Plan, in plantest.Memory) plantest.Memory {
	t.Helper()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(threads))
	e, err := (&device{isa}).Compile(p)
	must(t, err)
	out := plantest.Memory{}
	var args []target.Arg
	for _, b := range p.Params {
		out[b] = fenced(t, b.Bytes(), threads == 1)
		copy(out[b], in[b])
		args = append(args, target.Arg{Host: out[b]})
		if b.Resident {
			args[len(args)-1] = target.Arg{Memory: uploaded(t, in[b])}
		}
	}
	must(t, e.Run(args, random))
	must(t, e.Close())
	return out
}

// tolerances are relative to the largest value in a buffer.
var tolerances = map[graph.DType]float64{graph.F64: 1e-13, graph.F32: 1e-5, graph.F16: 1e-3, graph.BF16: 4e-3, graph.E4M3: 0x1p-4, graph.E5M2: 0x1p-3}

// check compares a step with the reference on every instruction set. The step
// must store nothing else, and give the same bits on any number of threads.
func check(t *testing.T, w plan.Work, compute graph.DType, in plantest.Memory) {
	t.Helper()
	p := plantest.PlanOf(w)
	want, err := plantest.Eval(w, in, random, plantest.All)
	must(t, err)
	for _, isa := range simd.Supported() {
		got, threaded := execute(t, isa, 1, p, in), execute(t, isa, 5, p, in)
		for _, b := range p.Buffers {
			if !bytes.Equal(got[b], threaded[b]) {
				t.Fatalf("%s: b%d depends on the number of threads in\n%v", isa.Name, b.ID, w)
			}
			if e := want.BufferError(b, got[b]); e > max(tolerances[compute], tolerances[b.DType]) {
				t.Fatalf("%s: b%d (%v) has error %g in\n%v", isa.Name, b.ID, b.DType, e, w)
			}
			for _, e := range want[b] {
				copy(got[b][e.Index*b.DType.Size():][:b.DType.Size()], in[b][e.Index*b.DType.Size():])
			}
			if !bytes.Equal(got[b], in[b]) {
				t.Fatalf("%s: b%d changed outside the stores of\n%v", isa.Name, b.ID, w)
			}
		}
	}
}

// dice draws test cases.
type dice struct{ *rand.Rand }

// eachCase runs a number of seeded cases, or a quarter of them with -short.
func eachCase(t *testing.T, count int, run func(t *testing.T, d dice)) {
	if testing.Short() {
		count /= 4
	}
	for seed := range count {
		t.Run("", func(t *testing.T) { run(t, dice{rand.New(rand.NewPCG(uint64(seed), 1))}) })
	}
}

func pick[T any](d dice, options ...T) T { return options[d.IntN(len(options))] }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d dice) compute() graph.DType { return pick(d, graph.F32, graph.F32, graph.F64) }

// storage is usually the compute type.
func (d dice) storage(compute graph.DType) graph.DType {
	if d.oneIn(5) {
		return pick(d, graph.F32, graph.BF16, graph.F16)
	}
	return compute
}

// factors splits n in a random way.
func (d dice) factors(n int) []int {
	for f := 2 + d.IntN(8); f < n && f < 40; f++ {
		if n%f == 0 && d.oneIn(2) {
			return append(d.factors(n/f), f)
		}
	}
	return []int{n}
}

// layout returns a buffer, and where axes of the given sizes lie in it. They are
// often row-major, and otherwise cut, permuted, spaced, reversed or, in an input, broadcast.
func (d dice) layout(dtype graph.DType, input bool, sizes ...int) (b *plan.Buffer, offset int, axes []layout.Layout) {
	odd, axes := d.oneIn(2), make([]layout.Layout, len(sizes))
	var all []*layout.Mode
	for i, n := range sizes {
		factors := []int{n}
		if odd && d.oneIn(2) {
			factors = d.factors(n)
		}
		axes[i] = make(layout.Layout, len(factors))
		for j, size := range factors {
			axes[i][j].Size = size
			all = append(all, &axes[i][j])
		}
	}
	if odd && d.oneIn(2) {
		d.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	}
	stride, last := 1, 0
	for _, dim := range slices.Backward(all) {
		if odd && input && d.oneIn(5) {
			continue
		}
		if odd && d.oneIn(4) {
			stride++
		}
		dim.Stride, last = stride, last+(dim.Size-1)*stride
		if odd && d.oneIn(10) {
			dim.Stride, offset = -stride, offset+(dim.Size-1)*stride
		}
		stride *= dim.Size
	}
	for i := range axes {
		axes[i] = axes[i].Coalesce()
	}
	return plantest.Buffer(dtype, last+1), offset, axes
}

func (d dice) view(dtype graph.DType, input bool, rows, cols int) plan.View {
	b, offset, axes := d.layout(dtype, input, rows, cols)
	return plan.View{Buffer: b, Offset: offset, Rows: axes[0], Cols: axes[1]}
}
