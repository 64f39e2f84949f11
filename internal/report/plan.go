package report

import (
	"slices"
	"time"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/plan/cost"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// Step is a step of the plan.
type Step struct {
	Name     string    `json:"name"`
	Names    []string  `json:"names,omitempty"`
	Work     string    `json:"work"`
	Launches int       `json:"launches"`
	Reads    []int     `json:"reads,omitempty"`
	Writes   []int     `json:"writes,omitempty"`
	Kernels  []int     `json:"kernels,omitempty"`
	Library  string    `json:"library,omitempty"` // the family, if it launches no kernel of ours
	Family   string    `json:"family,omitempty"`
	Variant  string    `json:"variant,omitempty"`
	Tuned    bool      `json:"tuned,omitempty"`
	Declined []Refusal `json:"declined,omitempty"`
	Gradient *Gradient `json:"gradient,omitempty"`
	Timing   *Timing   `json:"timing,omitempty"`
}

// Refusal is a larger step that the target would not run in a step's place.
type Refusal struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

// Kernel is generated CUDA, which any number of steps may launch.
type Kernel struct {
	Name   string `json:"name"`
	Source string `json:"source"`
}

// Buffer is memory, with the first and last steps that use it.
type Buffer struct {
	Name     string `json:"name"`
	DType    string `json:"dtype"`
	Bytes    int    `json:"bytes"`
	Class    string `json:"home"`
	Resident bool   `json:"resident,omitempty"`
	Offset   int    `json:"offset"`
	First    int    `json:"first"`
	Last     int    `json:"last"`
}

// Run sums up a profile.
type Run struct {
	Micros              float64            `json:"micros"`
	Card                string             `json:"card,omitempty"`
	BytesPerSecond      float64            `json:"bytesPerSecond,omitempty"`
	OperationsPerSecond map[string]float64 `json:"operationsPerSecond,omitempty"`
}

// Timing is what a profile found for a step.
type Timing struct {
	Steps      int     `json:"steps"` // how many it covers: 1
	Micros     float64 `json:"micros"`
	Bytes      float64 `json:"bytes,omitempty"`
	Operations float64 `json:"operations,omitempty"`
	Share      float64 `json:"share,omitempty"`
	Bound      string  `json:"bound,omitempty"`
}

var classNames = [...]string{plan.Arena: "arena", plan.Constant: "constant", plan.Input: "input", plan.Output: "output", plan.InOut: "updated"}

func (d *Document) addPlan(p *plan.Plan) {
	d.ArenaBytes = p.ArenaBytes
	for _, b := range p.Buffers {
		d.Buffers = append(d.Buffers, Buffer{
			Name: b.Name, DType: b.DType.String(), Bytes: b.Bytes(), Class: classNames[b.Class], Resident: b.Resident, Offset: b.Offset, First: len(p.Steps),
		})
		if b.Within != nil {
			d.Buffers[b.ID].Class = "borrowed"
		}
	}
	for i, s := range p.Steps {
		use := func(buffers []*plan.Buffer) (ids []int) {
			for _, b := range buffers {
				ids = append(ids, b.ID)
				d.Buffers[b.ID].First, d.Buffers[b.ID].Last = min(d.Buffers[b.ID].First, i), i
			}
			slices.Sort(ids)
			return slices.Compact(ids)
		}
		reads, writes := s.Work.Buffers()
		if s.Scratch != nil {
			writes = slices.Concat(writes, []*plan.Buffer{s.Scratch})
		}
		step := Step{
			Name: s.Name, Names: s.Sources, Work: s.Work.String(), Reads: use(reads), Writes: use(writes),
			Launches: s.Launches, Family: s.Family, Variant: s.Variant, Tuned: s.Tuned,
		}
		step.Declined = lists.Map(s.Declined, func(r plan.Refusal) Refusal { return Refusal{r.Name, r.Reason} })
		d.Steps = append(d.Steps, step)
	}
}

func (d *Document) addKernels(p *plan.Plan, target gpu.Target) error {
	kernels, err := target.Kernels(p)
	if err != nil {
		return err
	}
	places := map[Kernel]int{}
	for _, k := range kernels {
		kernel := Kernel{k.Name, k.Source}
		if _, ok := places[kernel]; !ok {
			places[kernel], d.Kernels = len(d.Kernels), append(d.Kernels, kernel)
		}
		d.Steps[k.Step].Kernels = append(d.Steps[k.Step].Kernels, places[kernel])
	}
	for i, s := range d.Steps {
		if s.Launches > 0 && len(s.Kernels) == 0 {
			d.Steps[i].Library = s.Family
		}
	}
	return nil
}

func (d *Document) addProfile(p *plan.Plan, profile *Profile) {
	d.Run = &Run{Card: profile.Card}
	ceilings := profile.Ceilings
	if ceilings != nil {
		d.Run.BytesPerSecond, d.Run.OperationsPerSecond = ceilings.Memory, map[string]float64{}
		for arithmetic, rate := range ceilings.GEMM {
			d.Run.OperationsPerSecond[arithmetic.String()] = rate
		}
	}
	for i, lap := range profile.Laps {
		work := cost.Of(p.Steps[i])
		t := &Timing{Steps: 1, Micros: float64(lap) / float64(time.Microsecond), Bytes: work.Bytes, Operations: work.Operations}
		if ceilings != nil && work.Bytes > 0 && lap > 0 {
			least, memory := ceilings.Least(work)
			if t.Share, t.Bound = least/lap.Seconds(), work.Arithmetic.String(); memory {
				t.Bound = "memory"
			}
		}
		d.Steps[i].Timing = t
		d.Run.Micros += t.Micros
	}
}
