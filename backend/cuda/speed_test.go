package cuda

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

func BenchmarkTransfer(b *testing.B) {
	device, values := open(b), ramp(64<<20, 0)
	m := upload(b, values).Memory
	for name, move := range map[string]func([]byte) error{"upload": m.Upload, "download": m.Download} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(4 * len(values)))
			for b.Loop() {
				must(b, move(mem.Bytes(values)))
				must(b, device.Synchronize())
			}
		})
	}
}

// BenchmarkOverhead times a plan with next to no work.
func BenchmarkOverhead(b *testing.B) {
	const n = 256
	var resident, onHost draft
	resident.pointwise(resident.Resident(plan.Output, n), plan.Instr{Kind: plan.Uniform, View: plan.Dense(nil, 1, n)})
	onHost.pointwise(onHost.Buffer(plan.Output, graph.F32, n), load(onHost.Buffer(plan.Input, graph.F32, n)))
	runs := func(e target.Executable, args ...target.Arg) func(*testing.B) {
		return func(b *testing.B) {
			b.ReportAllocs()
			for run := uint64(0); b.Loop(); run++ {
				if err := e.Run(args, philox.State{Run: run}); err != nil {
					b.Fatal(err)
				}
			}
		}
	}
	args := []target.Arg{host(ramp(n, 0)), host(ramp(n, 0))}
	b.Run("resident", runs(resident.compile(b), upload(b, ramp(n, 0))))
	b.Run("host", runs(onHost.compile(b), args...))
	b.Run("compile, run and close", func(b *testing.B) {
		for b.Loop() {
			e := onHost.compile(b)
			must(b, e.Run(args, philox.State{}))
			must(b, e.Close())
		}
	})
}
