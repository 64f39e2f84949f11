package ranks_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// operand is element i on a rank. Its sums are exact in every type.
func operand(rank, i, run int) float64 { return float64((i*7+rank*13+run*5)%31 - 15) }

// result is element i of what c gives a rank.
func result(m mesh.Mesh, c *plan.Collective, rank, i, run int) float64 {
	group := m.Group(rank, c.Axes)
	member := slices.Index(group, rank)
	switch c.Op {
	case graph.AllGather:
		return operand(group[i/c.In.Len], i%c.In.Len, run)
	case graph.Exchange:
		if from := member - c.Comm.Shift; from >= 0 && from < len(group) {
			return operand(group[from], i, run)
		}
		return 0
	case graph.ReduceScatter:
		i += member * c.Out.Len
	}
	sum, largest := 0.0, operand(rank, i, run)
	for _, r := range group {
		sum, largest = sum+operand(r, i, run), max(largest, operand(r, i, run))
	}
	if c.Comm.Max {
		return largest
	}
	return sum
}

// collectivesOver lists each kind of collective, in small and large sizes and in several types.
func collectivesOver(axes []int, members int) (all []*plan.Collective) {
	add := func(op graph.Op, comm graph.Comm, d graph.DType, in, out int) {
		comm.Ranks = members
		all = append(all, &plan.Collective{
			Op: op, Axes: axes, Comm: comm,
			In:  &plan.Buffer{DType: d, Len: in, Class: plan.Input},
			Out: &plan.Buffer{DType: d, Len: out, Class: plan.Output, Resident: true},
		})
	}
	for _, d := range []graph.DType{graph.F32, graph.F64, graph.BF16, graph.F16, graph.I64} {
		add(graph.AllReduce, graph.Comm{}, d, 37, 37)
	}
	add(graph.AllReduce, graph.Comm{}, graph.F32, 20001, 20001)
	add(graph.AllReduce, graph.Comm{Max: true}, graph.F32, 5, 5)
	add(graph.AllGather, graph.Comm{}, graph.E4M3, 33, 33*members)
	add(graph.ReduceScatter, graph.Comm{}, graph.BF16, 9*members, 9)
	for _, shift := range []int{1, -1, members - 1} {
		add(graph.Exchange, graph.Comm{Shift: shift}, graph.BF16, 1001, 1001)
	}
	return all
}

// checkCollectives runs the collectives as one plan, twice, and downloads every rank's results.
func checkCollectives(t *testing.T, w *ranks.World, m mesh.Mesh, all []*plan.Collective) {
	program := ranks.Program{Mesh: m}
	var work []plan.Work
	args := make([]target.Arg, 2*len(all))
	for i, c := range all {
		c.In.Index, c.Out.Index, work, program.Inputs = i, i, append(work, c), append(program.Inputs, byRank(m, c.In.Len))
		memory, err := ranks.Alloc(w.Device(m, byRank(m, c.Out.Len)), c.Out.DType, c.Out.Len*m.Size())
		check(t, err)
		defer func() { check(t, memory.Free()) }()
		args[2*i+1].Memory = memory
	}
	p := planOf(work...)
	e := load(t, w, program, func(int) *plan.Plan { return p })
	defer e.Close()
	whole := func(b *plan.Buffer, element func(rank, i int) float64) graph.Tensor {
		values := make([]float64, b.Len*m.Size())
		for i := range values {
			values[i] = element(i/b.Len, i%b.Len)
		}
		return vector(b.DType, values...)
	}
	for run := range 2 {
		for i, c := range all {
			args[2*i].Host = whole(c.In, func(rank, i int) float64 { return operand(rank, i, run) }).Bytes
		}
		check(t, e.Run(args, philox.State{}))
	}
	for i, c := range all {
		want := whole(c.Out, func(rank, i int) float64 { return result(m, c, rank, i, 1) })
		got := graph.NewTensor(want.Type, nil)
		check(t, args[2*i+1].Memory.Download(got.Bytes))
		for k := range want.Len() {
			if got.At(k) != want.At(k) {
				t.Errorf("%s: rank %d has %v as element %d, want %v", c.Terms(), k/c.Out.Len, got.At(k), k%c.Out.Len, want.At(k))
				break
			}
		}
	}
}

func TestCollectives(t *testing.T) {
	for _, c := range []struct {
		mesh   mesh.Mesh
		groups [][]int
	}{
		{pair, [][]int{{0}}},
		{mesh.Mesh{{Name: "x", Size: 2}, {Name: "y", Size: 2}}, [][]int{{0}, {1}, {0, 1}}},
	} {
		each := process(func(t *testing.T, w *ranks.World) {
			var all []*plan.Collective
			for _, axes := range c.groups {
				all = append(all, collectivesOver(axes, len(c.mesh.Group(0, axes)))...)
			}
			checkCollectives(t, w, c.mesh, all)
		})
		t.Run(fmt.Sprint(c.mesh.Size(), "_ranks"), func(t *testing.T) {
			t.Run("in_process", func(t *testing.T) { each.run(t, ranks.InProcess(cpu.Open(), c.mesh.Size())) })
			asProcesses(t, c.mesh, each)
		})
	}
}
