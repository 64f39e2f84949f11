// Steps the run number, once every kernel that draws from it has finished.
#pragma once
#include "philox.cuh"

extern "C" __global__ void advance_run(RandomState* state) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  ++state->run;
}
