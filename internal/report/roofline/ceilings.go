// Package roofline bounds a step's time from below, by the work that it must
// do and the rates that its device can reach.
package roofline

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/plan/cost"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// Ceilings are the rates that a device reaches on work that suits it best.
type Ceilings struct {
	Memory float64                     // bytes a second
	GEMM   map[cost.Arithmetic]float64 // operations a second
}

// Least returns the shortest time that some work can take, and whether memory
// sets it. Otherwise arithmetic does.
func (c *Ceilings) Least(work cost.Cost) (seconds float64, memory bool) {
	if work.Operations > 0 {
		seconds = work.Operations / c.GEMM[work.Arithmetic]
	}
	moving := work.Bytes / c.Memory
	return max(seconds, moving), moving >= seconds
}

// probeSide makes the probes fill a large card many times over, in at most 512 MiB.
const probeSide = 4096

// Measure returns the ceilings that p's steps need. Each is measured once in a process.
func Measure(d target.Device, p *plan.Plan) (*Ceilings, error) { return measure(d, p, probeSide) }

func measure(d target.Device, p *plan.Plan, side int) (_ *Ceilings, err error) {
	c := &Ceilings{GEMM: map[cost.Arithmetic]float64{}}
	if c.Memory, err = (probe{device: d, side: side}).rate(); err != nil {
		return nil, fmt.Errorf("measuring the memory bandwidth of %s: %w", d.Name(), err)
	}
	for _, s := range p.Steps {
		if work := cost.Of(s); work.Operations > 0 {
			if c.GEMM[work.Arithmetic], err = (probe{d, work.Arithmetic, side}).rate(); err != nil {
				return nil, fmt.Errorf("measuring the rate of %v GEMMs on %s: %w", work.Arithmetic, d.Name(), err)
			}
		}
	}
	return c, nil
}

// probe is one large plain GEMM or, with no arithmetic, one pass over memory.
type probe struct {
	device target.Device
	cost.Arithmetic
	side int
}

var (
	measuring sync.Mutex
	rates     = map[probe]float64{}
)

func (p probe) rate() (float64, error) {
	measuring.Lock()
	defer measuring.Unlock()
	if rates[p] > 0 {
		return rates[p], nil
	}
	c, err := p.compile()
	if err != nil {
		return 0, err
	}
	step := probed(c.Plan)
	best, err := p.fastest(c, step)
	if err != nil {
		return 0, err
	}
	work := cost.Of(c.Plan.Steps[step])
	if rates[p] = work.Operations / best.Seconds(); work.Operations == 0 {
		rates[p] = work.Bytes / best.Seconds()
	}
	return rates[p], nil
}

func (p probe) compile() (*engine.Compiled, error) {
	s, dtype := &engine.Settings{Device: p.device, Target: p.device.Target(), TF32: p.TF32}, graph.F32
	switch p.Operands {
	case graph.BF16, graph.F16:
		s.Storage = p.Operands
	case graph.E4M3, graph.E5M2: // tensor cores multiply both at one rate
		s.Storage, s.FP8 = graph.BF16, &passes.FP8{Force: true}
	case graph.F64:
		dtype = graph.F64
	}
	g, err := graph.Build(func(b *graph.Builder) []*graph.Value {
		matrix := func(rows int) *graph.Value { return b.Input(graph.Type{DType: dtype, Shape: []int{rows, p.side}}) }
		if p.Operands == 0 {
			return []*graph.Value{b.Op(graph.Neg, matrix(4*p.side))}
		}
		return []*graph.Value{b.Op(graph.MatMul, matrix(p.side), matrix(p.side))}
	})
	if err != nil {
		return nil, err
	}
	resident := []plan.Param{{Resident: true}, {Resident: true}}
	return engine.Compile(g, s, passes.Signature{Inputs: resident[:len(g.Inputs)], Outputs: resident[:1]}, nil)
}

// probed returns the step that is the probe itself: the GEMM, if there is one. In FP8, others cast its operands.
func probed(p *plan.Plan) int {
	return max(0, slices.IndexFunc(p.Steps, func(s *plan.Step) bool { return cost.Of(s).Operations > 0 }))
}

// fastest times a step in a few runs on zeros, in the way that a profile does, and closes c.
func (p probe) fastest(c *engine.Compiled, step int) (best time.Duration, err error) {
	memory := map[*plan.Buffer]target.Memory{}
	defer func() {
		err = errors.Join(err, c.Close())
		for _, m := range memory {
			err = errors.Join(err, m.Free())
		}
	}()
	for _, b := range c.Plan.Params {
		m, err := p.device.Alloc(b.Bytes())
		if err != nil {
			return 0, err
		}
		memory[b] = m
	}
	bind := func(_ engine.Role, b *plan.Buffer) ([]byte, target.Memory, error) { return nil, memory[b], nil }
	const runs = 8
	best = math.MaxInt64
	for range runs {
		laps, err := c.Profile(bind, philox.State{})
		if err != nil {
			return 0, err
		}
		best = min(best, max(laps[step], time.Nanosecond))
	}
	return best, nil
}
