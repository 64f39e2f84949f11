package nvrtc

import "testing"

func TestLogsNameTheKernel(t *testing.T) {
	source := kernelName(`struct Body { f32* p; };
extern "C" __global__ void __launch_bounds__((1 + kConsumers) * 128, 1) attention_hopper(
    const __grid_constant__ TensorMap q, f32* out) {
  attend (q, out);
}`)
	if got := source.LogValue().String(); got != "attention_hopper" {
		t.Errorf("got %q", got)
	}
}
