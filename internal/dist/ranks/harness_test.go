package ranks_test

import (
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/devices"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/rankstest"
)

var pair = mesh.Mesh{{Name: "x", Size: 2}}

// process is what one process of a job does.
type process func(t *testing.T, w *ranks.World)

func (p process) run(t *testing.T, w *ranks.World) {
	w.Hold()
	defer func() { check(t, w.Release()) }()
	w.SetTimeout(time.Minute)
	p(t, w)
}

// launchedWorld is this process's, in a test that rankstest has started.
func launchedWorld(t *testing.T, m mesh.Mesh) *ranks.World {
	c, err := devices.ChooseOnMesh("cuda", "", m, true)
	check(t, err)
	return c.World
}

// asProcesses runs p once for each rank: as goroutines on the CPU, and as processes on a GPU.
func asProcesses(t *testing.T, m mesh.Mesh, p process) {
	t.Run("simulated", func(t *testing.T) {
		var all sync.WaitGroup
		for _, w := range ranks.Simulated(cpu.Open(), m.Size()) {
			all.Go(func() { t.Run("rank", func(t *testing.T) { p.run(t, w) }) })
		}
		all.Wait()
	})
	t.Run("nccl", func(t *testing.T) {
		rankstest.Run(t, m.Size(), func(int) { p.run(t, launchedWorld(t, m)) })
	})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got the error %v, want one that mentions %q", err, part)
	}
}

func die(t *testing.T) {
	self, err := os.FindProcess(os.Getpid())
	check(t, err)
	check(t, self.Kill())
}

// planOf returns a plan of the given work, whose temporaries each have memory of their own.
func planOf(work ...plan.Work) *plan.Plan {
	p := &plan.Plan{}
	seen := map[*plan.Buffer]bool{}
	for _, w := range work {
		p.Steps = append(p.Steps, &plan.Step{Name: "step", Work: w})
		reads, writes := w.Buffers()
		for _, b := range append(reads, writes...) {
			if seen[b] {
				continue
			}
			seen[b], b.ID, p.Buffers = true, len(p.Buffers), append(p.Buffers, b)
			if b.Class != plan.Arena {
				p.Params = append(p.Params, b)
				continue
			}
			b.Offset, p.ArenaBytes = p.ArenaBytes, p.ArenaBytes+(b.Bytes()/plan.Align+1)*plan.Align
		}
	}
	return p
}

// load readies the plan that planFor gives each of the process's ranks, until the process ends.
func load(t *testing.T, w *ranks.World, p ranks.Program, planFor func(rank int) *plan.Plan) target.Executable {
	t.Helper()
	for _, rank := range w.Ranks() {
		p.Plans = append(p.Plans, planFor(rank))
	}
	e, err := w.Load(&p)
	check(t, err)
	return e
}

// byRank is the spec that gives each rank n elements in a row.
func byRank(m mesh.Mesh, n int) mesh.Spec {
	spec, err := m.Spec([]int{m.Size(), n}, []string{m.Names([]int{0, 1}[:len(m)])})
	if err != nil {
		panic(err)
	}
	return spec
}

func vector(d graph.DType, values ...float64) graph.Tensor {
	return graph.NewTensor(graph.Type{DType: d, Shape: graph.Shape{len(values)}}, values)
}

// sumThrough is the sum over a pair of ranks of a sum over them, with an op on the host between the two.
func sumThrough(between func() error) *plan.Plan {
	var b [4]*plan.Buffer
	for i, home := range []plan.StorageClass{plan.Input, plan.Arena, plan.Arena, plan.Output} {
		b[i] = &plan.Buffer{DType: graph.F32, Len: 1, Class: home}
	}
	sum := func(in, out *plan.Buffer) plan.Work {
		return &plan.Collective{Op: graph.AllReduce, Axes: []int{0}, Comm: graph.Comm{Ranks: 2}, In: in, Out: out}
	}
	host := &plan.Host{In: b[1:2], Out: b[2:3], Do: func(in, out [][]byte) error {
		copy(out[0], in[0])
		return between()
	}}
	return planOf(sum(b[0], b[1]), host, sum(b[2], b[3]))
}
