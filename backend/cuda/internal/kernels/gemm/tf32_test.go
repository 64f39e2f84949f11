package gemm

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
)

// inFloat32 gives those of the GEMMs that the TF32 kernel takes.
func inFloat32(specs []spec) []spec {
	all := slices.DeleteFunc(slices.Clone(specs), func(s spec) bool { return s.transposeA && s.m > s.n })
	for i := range all {
		all[i].f16, all[i].tf32 = false, true
	}
	return all
}

func workloadsTF32() []spec { return inFloat32(workloads) }

func awkwardTF32() []spec {
	return inFloat32(append([]spec{
		{m: 301, n: 517, k: 75, tail: "dropout", transposeB: true},
		{batch: 2, m: 260, n: 201, k: 200, tail: "geglu_saving"},
		{batch: 3, m: 130, n: 200, k: 201, tail: "residual", transposeA: true},
		{m: 200, n: 264, k: 1000, tail: "plain", transposeA: true},
	}, awkward...))
}

// toTF32 rounds to 10 fraction bits.
func toTF32(x float64) float64 {
	fraction, exponent := math.Frexp(x)
	return math.Ldexp(math.RoundToEven(fraction*0x1p11), exponent-11)
}

func TestEveryTF32TileCompiles(t *testing.T) {
	trials, seen := awkwardTrials(t, awkwardTF32(), kerneltest.H100, 1), map[config]bool{}
	for _, tr := range trials {
		seen[tr.configs[0].tileOnly()] = true
	}
	for _, c := range transposedTiles {
		if !seen[c] {
			t.Errorf("no GEMM takes %v", c)
		}
	}
	for _, s := range workloadsTF32()[5:13] {
		trials = append(trials, newTrial(t, s, kerneltest.H100))
	}
	binaries := kerneltest.Compile(t, kerneltest.H100, recipes(trials)...)
	if !strings.Contains(kerneltest.SASS(t, binaries[len(binaries)-1]), ".F32.TF32") {
		t.Error("the kernel has no TF32 wgmma")
	}
}

func TestTF32TakesOnlyWhatAllowsIt(t *testing.T) {
	s := spec{m: 4096, n: 4096, k: 4096, tail: "geglu", tf32: true}
	if !beatsLibrary(s.gemm(), kerneltest.H100) {
		t.Error("a dual GEMM in TF32 is left to the library")
	}
	if all, err := Candidates(s.native(), kerneltest.H100); err != nil || !strings.HasPrefix(all[0].Variant, "bf16x6") {
		t.Errorf("without TF32 it gets %v, %v", all, err)
	}
	s.transposeA, s.m = true, 2*s.n
	wantRefusal(t, s.gemm(), kerneltest.H100, "along K")
}

func TestAwkwardTF32GEMMs(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	checkWhole(t, rig, awkwardTrials(t, awkwardTF32(), rig.GPU, 3))
}

// The tensor cores alone would truncate, which makes every sum too small.
func TestTF32RoundsBothOperandsToNearest(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	edges := []float64{0x1.0027p0, 0x1.0019p0, -0x1.ffffp100, 0x1.0030p-100, math.Inf(1), math.NaN()}
	for _, transposeB := range []bool{false, true} {
		const size = 64
		tr := newTrial(t, spec{m: size, n: size, k: 1, tail: "plain", tf32: true, transposeB: transposeB}, rig.GPU)
		value := func(seed uint64, i int) float64 {
			if i < len(edges) {
				return edges[i]
			}
			return float64(float32(kerneltest.Normal(seed, i)))
		}
		rig.Fill(tr.A.Buffer, func(i int) float64 { return value(1, i/tr.A.Rows[0].Stride) })
		rig.Fill(tr.B.Buffer, func(i int) float64 { return value(2, len(edges)+i/tr.B.Cols[0].Stride) })
		rig.Run(tr.recipe(tr.best()))
		for i, got := range rig.Read(tr.Epilogue.Stores[0].View.Buffer).Float64s() {
			want := toTF32(value(1, i/size)) * toTF32(value(2, len(edges)+i%size))
			if got != want && !(math.IsNaN(got) && math.IsNaN(want)) {
				t.Fatalf("%v: element %d is %x, want %x", tr.spec, i, got, want)
			}
		}
	}
}
