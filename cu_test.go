//go:build cu

package fusegraph_test

import (
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"gorgonia.org/cu"
	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph"
)

// Importing cu ends the process where there is no GPU, so these tests never skip.
func TestDevicePtrs(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	refused := func(err error, want string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	ctx, err := cu.Device(0).RetainPrimaryCtx()
	check(err)
	check(cu.SetCurrentContext(ctx))

	for _, precision := range []fusegraph.Precision{fusegraph.Native, fusegraph.BF16} {
		g := G.NewGraph()
		x := G.NewVector(g, G.Float32, G.WithShape(4), G.WithName("x"))
		y := G.Must(G.Square(x))
		m, err := fusegraph.NewMachine(g, fusegraph.WithDevice("cuda"), fusegraph.WithPrecision(precision), fusegraph.WithDevicePtrs(x, y))
		check(err)
		in, err := cu.MemAlloc(16)
		check(err)

		refused(m.RunAll(), "LetDevicePtr")
		refused(m.LetDevicePtr(x, in+4), "aligned")
		refused(m.LetDevicePtr(y, in), "only inputs")
		_, err = m.DevicePtr(y)
		refused(err, "RunAll first")
		_, err = m.DevicePtr(x)
		refused(err, "is an input")

		check(m.LetDevicePtr(x, in))
		for _, v := range []float32{3, -5} { // refilled in place, with no word to the machine
			values, got := []float32{1, 2, v, 2 * v}, make([]float32, 4)
			check(cu.MemcpyHtoD(in, unsafe.Pointer(&values[0]), 16))
			check(m.RunAll())
			out, err := m.DevicePtr(y)
			check(err)
			check(cu.MemcpyDtoH(unsafe.Pointer(&got[0]), out, 16))
			if want := []float32{1, 4, v * v, 4 * v * v}; !slices.Equal(got, want) {
				t.Errorf("%v: got %v, want %v", precision, got, want)
			}
		}
		check(m.Close())
		check(cu.MemFree(in))
	}
}
