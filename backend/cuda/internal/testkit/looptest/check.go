// Package looptest checks generated kernels against the float64 reference.
package looptest

import (
	"bytes"
	"maps"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// tolerance bounds the largest error in a buffer, relative to its largest
// value. For 16 bits that is one rounding, and an approximation of the same size;
// for FP8 it is one rounding.
var tolerance = map[graph.DType]float64{
	graph.F64: 1e-13, graph.F32: 1e-5, graph.F16: 0x1p-10, graph.BF16: 0x1p-7, graph.E4M3: 0x1p-4, graph.E5M2: 0x1p-3,
}

// Cases is a set of named steps, and the way to turn them into launches.
type Cases[W plan.Work] struct {
	Steps  map[string]W
	Recipe func(W, arch.Arch) (kernel.Recipe, error)
}

func (c Cases[W]) names() []string { return slices.Sorted(maps.Keys(c.Steps)) }

// Recipes plans every step, in order of name.
func (c Cases[W]) Recipes(t testing.TB, gpu arch.Arch) []kernel.Recipe {
	t.Helper()
	var recipes []kernel.Recipe
	for _, name := range c.names() {
		r, err := c.Recipe(c.Steps[name], gpu)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		recipes = append(recipes, r)
	}
	return recipes
}

// Check runs every step on random inputs, and compares all its results with the reference.
func (c Cases[W]) Check(t *testing.T) {
	t.Helper()
	c.each(t, func(name string, recipe kernel.Recipe) {
		t.Run(name, func(t *testing.T) {
			Check(t, kerneltest.Open(t), c.Steps[name], recipe, plantest.Random(c.Steps[name], 1), plantest.All)
		})
	})
}

// Benchmark checks every step on sampled rows and times it. rate turns a step
// and its time in seconds into a figure in the given unit.
func (c Cases[W]) Benchmark(b *testing.B, unit string, rate func(W, float64) float64) {
	b.Helper()
	c.each(b, func(name string, recipe kernel.Recipe) {
		b.Run(name, func(b *testing.B) {
			rig, w := kerneltest.Open(b), c.Steps[name]
			Check(b, rig, w, recipe, plantest.Random(w, 1), plantest.Some(8))
			took := rig.Time(recipe)
			b.ReportMetric(float64(took), "ns/op")
			b.ReportMetric(rate(w, took.Seconds()), unit)
		})
	})
}

func (c Cases[W]) each(t testing.TB, do func(name string, recipe kernel.Recipe)) {
	t.Helper()
	rig := kerneltest.Open(t)
	recipes := c.Recipes(t, rig.GPU)
	rig.Precompile(recipes...)
	for i, name := range c.names() {
		do(name, recipes[i])
	}
}

// Check runs one step on the given inputs, and returns what it wrote.
func Check(t testing.TB, rig *kerneltest.Rig, w plan.Work, recipe kernel.Recipe, in plantest.Memory, sample plantest.Sample) plantest.Memory {
	t.Helper()
	want, err := plantest.Eval(w, in, rig.State, sample)
	if err != nil {
		t.Fatal(err)
	}
	reads, _ := w.Buffers()
	for _, b := range reads {
		rig.Upload(b, in[b])
	}
	rig.Run(recipe)
	return Compare(t, rig, want)
}

// Compare checks the buffers that a run wrote, and returns them.
func Compare(t testing.TB, rig *kerneltest.Rig, want plantest.Result) plantest.Memory {
	t.Helper()
	got := plantest.Memory{}
	for b := range want {
		got[b] = rig.Read(b).Bytes
		if e := want.BufferError(b, got[b]); !(e <= tolerance[b.DType]) {
			t.Errorf("a result in %v is off by %.3g of its largest value, over %.3g", b.DType, e, tolerance[b.DType])
		}
	}
	return got
}

// Repeats checks a step, and that further runs give the very same bits.
func Repeats(t testing.TB, w plan.Work, recipe kernel.Recipe) {
	t.Helper()
	rig := kerneltest.Open(t)
	first := Check(t, rig, w, recipe, plantest.Random(w, 2), plantest.Some(8))
	for range 3 {
		rig.Run(recipe)
		for b, want := range first {
			if !bytes.Equal(rig.Read(b).Bytes, want) {
				t.Fatalf("two runs differ\n%v", w)
			}
		}
	}
}
