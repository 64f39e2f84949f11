package cpu

import (
	"math"
	"os"
	"syscall"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// fenced returns n bytes that touch an unmapped page at their end, or at their
// start, so that a kernel that strays past that edge faults.
func fenced(t *testing.T, n int, atEnd bool) []byte {
	t.Helper()
	page := os.Getpagesize()
	size := (n + page - 1) / page * page
	all, err := syscall.Mmap(-1, 0, size+2*page, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	must(t, err)
	t.Cleanup(func() { must(t, syscall.Munmap(all)) })
	open := all[page : page+size]
	must(t, syscall.Mprotect(open, syscall.PROT_READ|syscall.PROT_WRITE))
	if atEnd {
		return open[size-n:]
	}
	return open[:n]
}

// The buffers are mostly untouched address space.
func TestOffsetsPast32Bits(t *testing.T) {
	if math.MaxInt == math.MaxInt32 {
		t.Skip("no such offsets on a 32-bit system")
	}
	const rows, cols = 3, 32
	stride, in := math.MaxInt32/2+100, plantest.Memory{}
	far := func() plan.View {
		b := plantest.Buffer(graph.F32, (rows-1)*stride+cols)
		data, err := syscall.Mmap(-1, 0, b.Bytes(), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE|syscall.MAP_NORESERVE)
		if err != nil {
			t.Skipf("cannot reserve %d bytes of address space: %v", b.Bytes(), err)
		}
		t.Cleanup(func() { must(t, syscall.Munmap(data)) })
		in[b] = data
		return plan.View{Buffer: b, Rows: layout.Layout{{Size: rows, Stride: stride}}, Cols: layout.Layout{{Size: cols, Stride: 1}}}
	}
	x, weights := far(), plantest.Dense(graph.F32, cols, cols)
	for i := range rows * cols {
		in.Tensor(x.Buffer).Set(x.At(i/cols, i%cols), float64(i))
	}
	in.Fill(weights.Buffer, 1, 0, 1)
	c := plantest.Loop(rows, cols, graph.F32)
	c.Store(plan.Each, far(), c.Apply(graph.Add, c.Accumulator(), c.Load(x)))
	w := plantest.GEMM(plan.Matrix{View: x}, plan.Matrix{View: weights}, &c.Loop)
	want, err := plantest.Eval(w, in, random, plantest.All)
	must(t, err)
	p := plantest.PlanOf(w)
	must(t, compiled(t, p).Run(hostArgs(p, in), random))
	if e := want.Error(in); e > tolerances[graph.F32] {
		t.Errorf("the error is %g", e)
	}
}
