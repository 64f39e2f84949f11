package cpu

import (
	"errors"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func filled(n int, value float32) []byte { return mem.Bytes(slices.Repeat([]float32{value}, n)) }

func uploaded(t testing.TB, data []byte) target.Memory {
	t.Helper()
	m, err := Open().Alloc(len(data))
	must(t, err)
	must(t, m.Upload(data))
	return m
}

// side makes a square GEMM large enough to be packed, and shared among threads.
const side = 128

func square() *plan.GEMM { return plantest.DenseMatMul(graph.F32, side, side, side) }

// reader returns a function that multiplies ones by resident weights, and
// returns the mean of each of their columns.
func reader(t *testing.T) func(weights target.Memory) []float32 {
	w := square()
	w.B.Buffer.Resident = true
	e, x, y := compiled(t, plantest.PlanOf(w)), filled(side*side, 1.0/side), filled(side*side, 0)
	return func(weights target.Memory) []float32 {
		if err := e.Run([]target.Arg{{Host: x}, {Memory: weights}, {Host: y}}, random); err != nil {
			t.Error(err)
		}
		return mem.As[float32](y)
	}
}

// incrementer returns a plan that adds 1 to resident weights.
func incrementer(t *testing.T) target.Executable {
	c, w := plantest.Loop(side, side, graph.F32), plantest.Dense(graph.F32, side, side)
	w.Buffer.Resident = true
	c.Store(plan.Each, w, c.Apply(graph.Add, c.Load(w), c.Const(1)))
	return compiled(t, plantest.PlanOf(&c.Loop))
}

func TestPackedWeightsFollowTheirMemory(t *testing.T) {
	read, weights := reader(t), uploaded(t, filled(side*side, 1))
	expect := func(after string, m target.Memory, want float32) {
		t.Helper()
		if got := read(m); slices.Min(got) != want || slices.Max(got) != want {
			t.Errorf("after %s: got %v to %v, want %v", after, slices.Min(got), slices.Max(got), want)
		}
	}
	expect("the first upload", weights, 1)
	expect("no change", weights, 1)
	must(t, weights.Upload(filled(side*side, 2)))
	expect("another upload", weights, 2)
	must(t, incrementer(t).Run([]target.Arg{{Memory: weights}}, random))
	expect("an update by another plan", weights, 3)
	expect("a change of memory", uploaded(t, filled(side*side, 7)), 7)
	expect("a change back", weights, 3)
}

func TestRunsSeeWholeUpdates(t *testing.T) {
	const steps = 100
	weights, increment := uploaded(t, filled(side*side, 0)), incrementer(t)
	var wg sync.WaitGroup
	for range 2 {
		read := reader(t)
		wg.Go(func() {
			for range steps / 4 {
				if got := read(weights); slices.Min(got) != slices.Max(got) {
					t.Errorf("a run saw weights from %v to %v", slices.Min(got), slices.Max(got))
				}
			}
		})
	}
	for range steps {
		must(t, increment.Run([]target.Arg{{Memory: weights}}, random))
	}
	wg.Wait()
	got := filled(side*side, 0)
	must(t, weights.Download(got))
	if !slices.Equal(got, filled(side*side, steps)) {
		t.Errorf("the weights are not all %d", steps)
	}
}

func TestRunAllocatesNothingAndLeavesNoGoroutine(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	attention := withOperands(plan.Attention{Batch: 1, Heads: 4, KVHeads: 2, Queries: 64, Keys: 64, Dim: 16, ValueDim: 16, Lo: -63,
		Compute: graph.F32, Scale: 1, Dropout: plan.Dropout{Threshold: 1 << 15, Scale: 2}}, graph.F32, plantest.BSHD)
	c := plantest.Loop(900, 100, graph.F32)
	c.Store(plan.ColumnSum, plantest.Dense(graph.F32, 1, 100), c.Apply(graph.Sin, c.Load(plantest.Dense(graph.BF16, 900, 100))))
	before := runtime.NumGoroutine()
	for _, w := range append(indexedSteps(plantest.Indexed(2, 500, 900, 64, graph.F32, graph.F32)),
		square(), convolution(graph.F32, 2, 8, 32, 14)[0], &attention.Attention, attention, &c.Loop) {
		p := plantest.PlanOf(w)
		e, args := compiled(t, p), hostArgs(p, plantest.Random(w, 1))
		// The runtime allocates now and then, for a new thread or goroutine, so the quietest run counts.
		fewest := uint64(math.MaxUint64)
		for run := 0; run < 1000 && fewest > 0; run++ {
			var start, end runtime.MemStats
			runtime.ReadMemStats(&start)
			must(t, e.Run(args, random))
			runtime.ReadMemStats(&end)
			fewest = min(fewest, end.Mallocs-start.Mallocs)
		}
		if fewest > 0 {
			t.Errorf("%d allocations in each run of %v", fewest, w)
		}
	}
	// No plan has been closed: idle helpers leave of their own accord.
	for deadline := time.Now().Add(time.Minute); runtime.NumGoroutine() > before; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d goroutines are left of %d", runtime.NumGoroutine(), before)
		}
	}
}

func TestHostStepWorksOnCopies(t *testing.T) {
	x, y := plantest.Dense(graph.F32, 1, 2).Buffer, plantest.Dense(graph.F32, 1, 2).Buffer
	var failure error
	e := compiled(t, plantest.PlanOf(&plan.Host{In: []*plan.Buffer{x}, Out: []*plan.Buffer{y}, Do: func(in, out [][]byte) error {
		copy(out[0], in[0])
		clear(in[0])
		return failure
	}}))
	args := []target.Arg{{Host: filled(2, 3)}, {Host: filled(2, 0)}}
	must(t, e.Run(args, random))
	if !slices.Equal(args[0].Host, filled(2, 3)) || !slices.Equal(args[1].Host, filled(2, 3)) {
		t.Errorf("got input %v and output %v, want 3s in both", mem.As[float32](args[0].Host), mem.As[float32](args[1].Host))
	}
	failure = errors.New("the op failed")
	if err := e.Run(args, random); !errors.Is(err, failure) {
		t.Errorf("got error %v, want the op's", err)
	}
}

func TestMisuseIsAnError(t *testing.T) {
	expect := func(err error, text string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got error %v, want one with %q", err, text)
		}
	}
	_, err := Open().Alloc(-1)
	expect(err, "cannot allocate")
	if math.MaxInt > math.MaxInt32 {
		_, err = Open().Compile(&plan.Plan{ArenaBytes: math.MaxInt})
		expect(err, "smaller batch")
	}
	short := square()
	short.B.Buffer.Len--
	_, err = Open().Compile(plantest.PlanOf(short))
	expect(err, "outside its buffer")

	e, small, right := incrementer(t), uploaded(t, filled(1, 0)), uploaded(t, filled(side*side, 0))
	expect(e.Run(nil, random), "takes 1 arguments")
	expect(e.Run([]target.Arg{{Host: filled(side*side, 0)}}, random), "is resident")
	expect(e.Run([]target.Arg{{Memory: small}}, random), "holds 4 bytes")
	expect(small.Upload(filled(2, 0)), "holds 4 bytes")
	expect(compiled(t, plantest.PlanOf(square())).Run(make([]target.Arg, 3), random), "takes 65536 bytes")
	must(t, e.Run([]target.Arg{{Memory: right}}, random))
	must(t, right.Free())
	expect(e.Run([]target.Arg{{Memory: right}}, random), "freed")
	expect(right.Download(nil), "freed")
	must(t, e.Close())
	expect(e.Run(nil, random), "closed")
}
