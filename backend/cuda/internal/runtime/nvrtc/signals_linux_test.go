package nvrtc

import (
	"os"
	"os/signal"
	"syscall"
	"testing"
)

// A program that saves its weights on Ctrl-C must get that far.
func TestSignalsStillArriveAfterCompiling(t *testing.T) {
	needCompiler(t)
	arrived := make(chan os.Signal, 1)
	signal.Notify(arrived, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(arrived)
	if _, err := compileCached(cache{}, "sm_80", `extern "C" __global__ void k(int* p) { *p = 2; }`); err != nil {
		t.Fatal(err)
	}
	for _, sent := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		// To this thread, which is on a goroutine's stack.
		if err := syscall.Tgkill(os.Getpid(), syscall.Gettid(), sent); err != nil {
			t.Fatal(err)
		}
		if got := <-arrived; got != sent {
			t.Errorf("got %v, want %v", got, sent)
		}
	}
}
