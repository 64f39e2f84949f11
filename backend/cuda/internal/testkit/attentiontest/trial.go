// Package attentiontest checks attention kernels on a GPU against the float64 reference.
package attentiontest

import (
	"bytes"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

// Trial is a forward or backward step with its inputs, and the recipes that must all compute it.
type Trial struct {
	Name    string
	Step    *plan.Attention
	Recipes map[string]kernel.Recipe
	// Grad, if set, is what the recipes compute instead, from the Out and LSE that Forward gives.
	Grad    *plan.AttentionGrad
	Forward kernel.Recipe

	Rows      int                        // how many are checked
	Tolerance func(*plan.Buffer) float64 // of a result, relative to its largest element
	Inputs    func(plantest.Memory)      // changes the random inputs; may be nil
	Unread    func(plantest.Memory)      // spoils, after the reference, what must not be read; may be nil
}

// LaunchNames lists a recipe's kernels.
func LaunchNames(r kernel.Recipe) string {
	var names []string
	for _, l := range r.Launches {
		names = append(names, strings.TrimPrefix(l.Name, "attention_"))
	}
	return strings.Join(names, " ")
}

// BothPaths gives the recipe that gpu gets and the portable one, by LaunchNames.
func BothPaths(gpu arch.Arch, recipe func(arch.Arch) kernel.Recipe) map[string]kernel.Recipe {
	recipes := map[string]kernel.Recipe{}
	for _, gpu.Features = range []arch.Features{gpu.Features, {}} {
		r := recipe(gpu)
		recipes[LaunchNames(r)] = r
	}
	return recipes
}

func (tr Trial) work() plan.Work {
	if tr.Grad != nil {
		return tr.Grad
	}
	return tr.Step
}

// Prepare uploads the inputs, and returns what the sampled rows must come to.
func (tr Trial) Prepare(t testing.TB, rig *kerneltest.Rig) plantest.Result {
	t.Helper()
	a, m := tr.Step, plantest.Random(tr.work(), 1)
	m.Fill(a.Q.Buffer, 2, -3, 3) // so that the weights are far from even
	if a.ScaleAt.Buffer != nil {
		m.Tensor(a.ScaleAt.Buffer).Set(a.ScaleAt.Offset, a.Scale)
	}
	if tr.Inputs != nil {
		tr.Inputs(m)
	}
	upload := func() {
		reads, _ := tr.work().Buffers()
		for _, b := range reads {
			rig.Upload(b, m[b])
		}
	}
	if upload(); tr.Grad != nil {
		rig.Run(tr.Forward)
		m[a.Out.Buffer], m[a.LSE] = rig.Read(a.Out.Buffer).Bytes, rig.Read(a.LSE).Bytes
	}
	want, err := plantest.Eval(tr.work(), m, rig.State, plantest.Some(tr.Rows))
	if err != nil {
		t.Fatal(err)
	}
	if tr.Unread != nil {
		tr.Unread(m)
		upload()
	}
	return want
}

// Check runs every recipe, and compares its results with the reference.
func (tr Trial) Check(t testing.TB, rig *kerneltest.Rig) {
	t.Helper()
	want := tr.Prepare(t, rig)
	_, writes := tr.work().Buffers()
	for name, recipe := range tr.Recipes {
		run := func() (got [][]byte) {
			rig.Poison(writes...)
			rig.Run(recipe)
			for _, b := range writes {
				got = append(got, rig.Read(b).Bytes)
			}
			return got
		}
		got := run()
		if index, faulted := rig.Fault(); faulted {
			t.Errorf("%s, %s: the bound %d is refused", tr.Name, name, index)
		}
		for i, b := range writes {
			if e, bound := want.BufferError(b, got[i]), tr.Tolerance(b); !(e <= bound) {
				t.Errorf("%s, %s: result %d is off by %.3g, want at most %.3g", tr.Name, name, i, e, bound)
			}
		}
		// Few rows are compared with the reference, so a race in the others shows only here.
		if (tr.Grad == nil || tr.Grad.Deterministic) && !slices.EqualFunc(got, run(), bytes.Equal) {
			t.Errorf("%s, %s: two deterministic runs differ", tr.Name, name)
		}
	}
}

// Run compiles the kernels of all trials at once, and checks each trial.
func Run(t testing.TB, rig *kerneltest.Rig, trials []Trial) {
	t.Helper()
	var all []kernel.Recipe
	for _, tr := range trials {
		all = slices.AppendSeq(append(all, tr.Forward), maps.Values(tr.Recipes))
	}
	rig.Precompile(all...)
	for _, tr := range trials {
		tr.Check(t, rig)
		reads, writes := tr.work().Buffers()
		for _, b := range slices.Compact(append(reads, writes...)) {
			rig.Free(b)
		}
	}
}

// Benchmark checks a trial of one recipe on few rows, and reports its median time with a
// cold L2. The rate counts the given operations for each visible pair.
func (tr Trial) Benchmark(b *testing.B, rig *kerneltest.Rig, operations int) {
	b.Helper()
	tr.Rows = 32
	tr.Check(b, rig)
	for _, recipe := range tr.Recipes {
		took := rig.Time(recipe)
		b.ReportMetric(float64(took.Nanoseconds()), "ns/op")
		b.ReportMetric(float64(Pairs(tr.Step)*operations)/took.Seconds()/1e12, "TFLOP/s")
	}
}
