// Steps the run number of one state in each block, once every kernel that draws from them has finished.
#pragma once
#include "common/philox.cuh"

extern "C" __global__ void advance_run(RandomState* state) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  ++state[blockIdx.x].run;
}
