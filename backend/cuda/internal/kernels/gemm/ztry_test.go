package gemm

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/testkit/plantest"
)

func TestTryDump(t *testing.T) {
	tr := newNativeTrial(t, spec{m: 1024, n: 3072, k: 768, tail: "plain"}, kerneltest.H100).as(t, os.Getenv("WAY"))
	b := kerneltest.Build(t, kerneltest.H100, tr.recipe())
	t.Log(tr, b[0].Log)
	os.WriteFile("/tmp/split.sass", []byte(kerneltest.SASS(t, b[0])), 0o644)
}

type timed struct {
	name   string
	tr     nativeTrial
	recipe kernel.Recipe
}

func timeAll(t *testing.T, rig *kerneltest.Rig, all []timed) {
	var recipes []kernel.Recipe
	filled := map[*plan.Buffer]bool{}
	for _, x := range all {
		recipes = append(recipes, x.recipe)
		reads, _ := x.tr.Buffers()
		for i, b := range reads {
			if !filled[b] {
				filled[b] = true
				rig.Fill(b, func(j int) float64 {
					return zeros * (kerneltest.Normal(uint64(i), j) + 0x1p-14*kerneltest.Normal(9, j))
				})
			}
		}
		rig.Address(x.tr.result())
	}
	rig.Precompile(recipes...)
	scratch, tally := &plan.Buffer{DType: graph.Bool, Len: 32 << 20}, &plan.Buffer{DType: graph.Bool, Len: 256}
	rig.Upload(tally, make([]byte, 256))
	at := launch.Addresses{Buffer: rig.Address, Scratch: rig.Address(scratch), Tally: rig.Address(tally), State: rig.Address(scratch)}
	var uses []func()
	for _, x := range all {
		use := func(queue func(driver.Stream) error) error {
			uses = append(uses, func() {
				rig.Do(func() error {
					d, err := rig.Card.Median(time.Millisecond, queue)
					us := d.Seconds() * 1e6
					fmt.Printf("%-70s %-10s %9.1f us %6.1f TF est %.1f\n", x.tr, x.name, us, 2*float64(x.tr.Batch*x.tr.M*x.tr.N)*float64(x.tr.K*len(x.tr.p.b))/us/1e6, x.tr.p.cycles(x.tr.way)/1750)
					return err
				})
			})
			if err := queue(rig.Card.Stream); err != nil {
				return err
			}
			return rig.Card.Stream.Synchronize()
		}
		if x.name == "library" {
			withLibrary(rig, x.tr.GEMM, use)
			continue
		}
		rig.Do(func() error {
			loaded, err := rig.Card.Load(x.recipe)
			if err != nil {
				return err
			}
			return use(func(s driver.Stream) error { return loaded.Queue(s, at) })
		})
	}
	for _, use := range uses {
		use()
	}
}

func TestTryTime(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	var all []timed
	big := newNativeTrial(t, spec{m: 4096, n: 4096, k: 4096, tail: "plain"}, rig.GPU)
	all = append(all, timed{name: "library", tr: big})
	var tryBits int
	add := func(way string, bits ...int) {
		for _, tryBits = range bits {
			tr := big.as(t, way)
			all = append(all, timed{fmt.Sprint("try", tryBits), tr, tr.recipe()})
		}
		tryBits = 0
	}
	add("128x128-ranges", 0, 1, 4, 160, 128, 64)
	add("128x256-ranges", 0, 4, 160, 128, 64)
	add("128x256-parts1", 0)
	add("64x128-parts1", 0, 96)
	timeAll(t, rig, all)
	add("128x128-ranges", 2, 8)
	zeros = 0
	fmt.Println("zeros")
	timeAll(t, rig, all[1:])
	zeros = 1
}

var zeros = 1.0

func TestTrySweep(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	var all []timed
	for _, s := range []spec{
		{m: 1024, n: 2304, k: 768}, {m: 768, n: 768, k: 1024, transposeA: true}, {m: 1024, n: 768, k: 3072, transposeB: true},
		{m: 1024, n: 3072, k: 768}, {m: 1024, n: 16384, k: 768, transposeB: true}, {m: 16, n: 4096, k: 4096},
	} {
		s.tail = "plain"
		tr := newNativeTrial(t, s, rig.GPU)
		seen := map[int]bool{}
		for _, tr.way = range kernel.Rank(tr.p.emulations(), tr.p.cycles) {
			if k := tr.way.accumulators(); !seen[k] {
				seen[k], all = true, append(all, timed{"", tr, tr.recipe()})
			}
		}
	}
	timeAll(t, rig, all)
}

func TestTryAwkward(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	var trials []nativeTrial
	for i, s := range awkwardTF32() {
		if s.k += 128; min(s.m, s.n) < 8 || fmt.Sprint(i%2) != os.Getenv("HALF") {
			continue
		}
		tr := newNativeTrial(t, s, fewSMs(rig.GPU))
		ways := tr.p.emulations()
		tr.way = ways[i/2%len(ways)]
		trials = append(trials, tr)
	}
	checkNative(t, rig, trials)
}

func TestTryMX(t *testing.T) {
	rig := kerneltest.OpenHopper(t)
	big := workloadsFP8[1]
	big.promote, big.blocks = 32, true
	for _, s := range []spec{big, {m: 4096, n: 4096, k: 4096, tail: "plain", fp8: "44", blocks: true}, {m: 16, n: 4096, k: 4096, tail: "plain", fp8: "44", blocks: true}, workloadsFP8[1]} {
		tr := newTrial(t, s, rig.GPU)
		tr.prepare(t, rig, plantest.Some(1))
		fmt.Println(s, rig.Time(tr.recipe(tr.best())))
	}
}
