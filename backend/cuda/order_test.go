package cuda

import (
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func TestDependenciesAreFewest(t *testing.T) {
	at := func(from, to int) []span { return []span{{from: from, to: to}} }
	got := dependencies([]footprint{
		{writes: at(0, 10)},
		{reads: at(0, 10), writes: at(10, 20)},
		{reads: at(0, 10), writes: at(20, 30)},
		{writes: at(5, 6)}, // reuses memory that both of those read
		{reads: []span{{new(plan.Buffer), 0, 10}}},
		{barrier: true},
		{},
	})
	if want := [][]int{nil, {0}, {0}, {2, 1}, nil, {4, 3}, {5}}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAFewTinyTasksMakeNoBranch(t *testing.T) {
	tiny := footprint{tiny: true}
	for _, c := range []struct {
		tasks []footprint
		want  [][]int
	}{
		{[]footprint{{}, tiny, tiny, {barrier: true}}, [][]int{nil, {0}, {1}, {2}}},
		{[]footprint{tiny, {}, {barrier: true}}, [][]int{nil, nil, {1, 0}}},
		{[]footprint{tiny, tiny, tiny, tiny, tiny}, make([][]int, 5)},
	} {
		if got := beside(c.tasks); !reflect.DeepEqual(got, c.want) {
			t.Errorf("got %v, want %v", got, c.want)
		}
	}
}

func TestDependenciesOrderEveryConflict(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	somewhere := func() []span {
		from := r.IntN(200)
		return []span{{from: from, to: from + 1 + r.IntN(5)}}
	}
	tasks := make([]footprint, 5*window)
	for i := range tasks {
		tasks[i] = footprint{reads: somewhere(), writes: somewhere(), barrier: r.IntN(200) == 0}
	}
	for i, follows := range ancestry(dependencies(tasks)) {
		for j := range i {
			if tasks[i].conflicts(tasks[j]) && !follows[j] {
				t.Fatalf("task %d does not wait for task %d", i, j)
			}
		}
	}
}

// Random steps read and overwrite a few temporaries, some of which share memory.
// GEMMs go to the library, which cannot overlap its launch as our kernels do.
func TestBranchesGiveTheResultOfRunningInOrder(t *testing.T) {
	open(t)
	const side, places, modulus = 256, 12, 1021
	const n = side * side
	r := rand.New(rand.NewPCG(3, 4))
	var d draft
	in, identity := d.Resident(plan.Input, n), d.Resident(plan.Input, n)
	ones := make([]float32, n)
	for i := range side {
		ones[i*side+i] = 1
	}
	x := make([]float32, n)
	for i := range x {
		x[i] = float32(i % modulus)
	}
	args := []target.Arg{upload(t, x), upload(t, ones)}

	// Each place holds a multiple of the input.
	var held [places]*plan.Buffer
	var multiple [places]float32
	for i := range held {
		held[i], multiple[i] = d.Buffer(plan.Arena, graph.F32, n), 2
		d.add(held[i], in, in)
	}
	var want []float32
	for range 3 * window {
		order := r.Perm(places)
		to, a, b := order[0], order[1], order[2]
		reused := d.Buffer(plan.Arena, graph.F32, n)
		reused.Offset = held[to].Offset
		switch r.IntN(4) {
		case 0:
			d.add(d.Resident(plan.Output, n), held[a], held[b])
			args, want = append(args, upload(t, x)), append(want, multiple[a]+multiple[b])
			continue
		case 1:
			p := plantest.DenseMatMul(graph.F32, side, side, side)
			p.A.Buffer, p.B.Buffer, p.Epilogue.Stores[0].View.Buffer = held[a], identity, reused
			d.Step(p)
			multiple[to] = multiple[a]
		default:
			d.add(reused, held[a], in)
			multiple[to] = multiple[a] + 1
		}
		held[to] = reused
	}
	e := d.compile(t)
	for range 5 {
		must(t, e.Run(args, philox.State{}))
		for k, m := range want {
			expect(t, download(t, args[2+k], n), func(i int) float32 { return m * x[i] })
		}
	}
}

func TestUpdatesShareLaunches(t *testing.T) {
	const n, weights = 1000, 5
	var d draft
	var args []target.Arg
	for w := range weights {
		total := d.Resident(plan.InOut, n)
		d.add(total, total, d.Resident(plan.Input, n))
		args = append(args, upload(t, ramp(n, 0)), upload(t, ramp(n, float32(w))))
	}
	var updates plan.Horizontal
	for _, s := range d.Steps {
		updates.Loops = append(updates.Loops, s.Work.(*plan.Loop))
	}
	d.Steps = nil
	d.Step(&updates)
	e := d.compile(t)
	if tasks := e.(*executable).segments[0].tasks; len(tasks) != 1 || len(tasks[0].recipe.Launches) != 1 {
		t.Errorf("%d tasks, want one of one launch", len(tasks))
	}
	must(t, e.Run(args, philox.State{}))
	for w := range weights {
		expect(t, download(t, args[2*w], n), func(i int) float32 { return float32(2*i + w) })
	}
}
