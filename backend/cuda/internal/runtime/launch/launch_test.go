package launch_test

import (
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Each block of fetch loads one row by TMA, and stores the row that its partner
// in the cluster loaded. Then shift adds the run number.
const hopperSource = `
#include "common/philox.cuh"
struct alignas(64) Map { u64 words[16]; };
extern "C" __global__ void fetch(const __grid_constant__ Map in, float* out) {
  extern __shared__ __align__(128) float tile[];
  const u32 row = __cvta_generic_to_shared(tile + 32768), barrier = row + 256;
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 256;" ::"r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2}], [%3];"
                 ::"r"(row), "l"(&in), "r"(blockIdx.x), "r"(barrier) : "memory");
    asm volatile("{.reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra L;}" ::"r"(barrier) : "memory");
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait; griddepcontrol.launch_dependents;" ::: "memory");
  float x;
  asm volatile("{.reg .u32 a; mapa.shared::cluster.u32 a, %1, %2; ld.shared::cluster.f32 %0, [a];}"
               : "=f"(x) : "r"(row + 4 * threadIdx.x), "r"(~blockIdx.x & 1) : "memory");
  out[blockIdx.x * 64 + threadIdx.x] = x;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
extern "C" __global__ void shift(const float* in, float* out, const RandomState* state, i64* fault) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  const int i = blockIdx.x * 64 + threadIdx.x;
  out[i] = in[i] + state->run;
  if (i == 0) fault[0] = 1, fault[1] = -7;
}`

const rows, cols = 512, 64

func hopperRecipe(in, out *plan.Buffer) kernel.Recipe {
	grid, block := [3]int{rows}, [3]int{cols}
	source := kernel.TensorMap{Base: kernel.At(in, 0), Elem: kernel.F32, Sizes: []int{cols, rows}, Strides: []int{4 * cols}, Box: []int{cols, 1}}
	return kernel.Recipe{Scratch: in.Bytes(), Launches: []kernel.Launch{
		{Name: "fetch", Source: hopperSource, Grid: grid, Block: block, Cluster: 2, SharedBytes: 129 << 10, Dependent: true,
			Args: []kernel.Arg{source, kernel.Pointer{}}},
		{Name: "shift", Source: hopperSource, Grid: grid, Block: block, Dependent: true,
			Args: []kernel.Arg{kernel.Pointer{}, kernel.At(out, 0), kernel.State{}, kernel.Fault{}}},
	}}
}

func matrix() *plan.Buffer { return &plan.Buffer{DType: graph.F32, Len: rows * cols} }

func TestCompileNeedsNoGPU(t *testing.T) {
	b := kerneltest.Compile(t, kerneltest.H100, hopperRecipe(matrix(), matrix()))[0]
	if b.Registers() == 0 {
		t.Errorf("no register count in the log:\n%s", b.Log)
	}
	if !strings.Contains(kerneltest.SASS(t, b), "UTMALDG") {
		t.Error("the machine code has no TMA load")
	}
}

func TestHopperLaunch(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	in, out := matrix(), matrix()
	x := rig.Random(in, 1, 1)
	check := func(how string) {
		got := rig.Read(out)
		for i := range out.Len {
			if want := float32(x.At(i^cols)) + float32(rig.State.Run); got.At(i) != float64(want) {
				t.Fatalf("%s: element %d is %v, want %v", how, i, got.At(i), want)
			}
		}
		if index, faulted := rig.Fault(); !faulted || index != -7 {
			t.Errorf("%s: fault is %d, %v; want -7, true", how, index, faulted)
		}
	}
	rig.Run(hopperRecipe(in, out))
	check("launched")
	rig.Poison(out)
	t.Log(rig.Time(hopperRecipe(in, out)))
	check("replayed")
}
