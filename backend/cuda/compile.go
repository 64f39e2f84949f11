package cuda

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/loop"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/blas"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/staging"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/tune"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// task is work that is ready for the card.
type task struct {
	steps []*plan.Step // usually one; none for advance
	method
	work interface {
		Queue(driver.Stream, launch.Addresses) error
	}
	scratch span
	fault   int   // an offset in the executable's fault words
	tally   int   // an offset in its tallies
	state   int   // an offset in its random states
	after   []int // the tasks of its segment that it waits for
}

func (t *task) failed(err error) error {
	if len(t.steps) == 0 {
		return err
	}
	return stepError(t.steps[0], err)
}

func stepError(step *plan.Step, err error) error {
	return fmt.Errorf("step %s of nodes %q: %w", step.Name, step.Sources, err)
}

// segment is work that replays as one CUDA graph, and the host step that ends it, if any.
type segment struct {
	tasks []*task
	host  *plan.Step
	traffic
}

// advance ends a run that draws random numbers. Since the next run nearly always
// has the next number, it then needs no copy from the host, which costs several
// times as much as this kernel.
func advance(states int) kernel.Recipe {
	return kernel.Recipe{Launches: []kernel.Launch{{
		Name: "advance_run", Source: `#include "common/advance.cuh"`, Grid: [3]int{states}, Dependent: true, Args: []kernel.Arg{kernel.State{}},
	}}}
}

func (d *device) Compile(p *plan.Plan) (target.Executable, error) { return d.compile(p, nil) }

func (d *device) compile(p *plan.Plan, others *peers) (target.Executable, error) {
	e := &executable{device: d, peers: others, plan: p, layout: newAllocation(p)}
	e.transfers = transfers{device: d, layout: e.layout, params: p.Params}
	if err := d.card.Do(func() error {
		if err := e.prepareSteps(); err != nil {
			return err
		}
		if err := e.allocate(); err != nil {
			return err
		}
		return e.transfers.open(e.base)
	}); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// prepareSteps fills in the segments, and reserves the memory that they need beyond the plan's.
func (e *executable) prepareSteps() error {
	tasks, err := e.divide()
	if err != nil {
		return err
	}
	// The library looks for its algorithms while the kernels compile.
	var recipes []kernel.Recipe
	for _, t := range tasks {
		recipes = append(recipes, t.recipe)
	}
	var compiling sync.WaitGroup
	defer compiling.Wait()
	compiling.Go(func() { launch.Precompile(e.device.card.Arch, recipes...) })
	for _, library := range []bool{true, false} {
		for _, t := range tasks {
			if (t.call != nil) != library {
				continue
			}
			if err := e.prepare(t); err != nil {
				return t.failed(err)
			}
		}
	}
	e.layout.faults, e.layout.state = e.layout.reserve(faultBytes*len(e.checked)), e.layout.reserve(stateBytes*len(e.ordinals))
	e.layout.tallies = e.layout.reserve(e.layout.tallyBytes)

	e.pipeline()
	for _, s := range e.segments {
		footprints := make([]footprint, len(s.tasks))
		for i, t := range s.tasks {
			footprints[i] = e.footprint(t)
		}
		for i, after := range beside(footprints) {
			s.tasks[i].after = after
		}
	}
	return nil
}

// divide turns the steps into tasks, and puts those in segments. It returns the ones that compute.
func (e *executable) divide() (tasks []*task, err error) {
	last := new(segment)
	e.segments = []*segment{last}
	for steps := e.plan.Steps; len(steps) > 0; {
		if _, onHost := steps[0].Work.(*plan.Host); onHost {
			last.host, last, steps = steps[0], new(segment), steps[1:]
			e.segments = append(e.segments, last)
			continue
		}
		if c, ok := steps[0].Work.(*plan.Collective); ok {
			t, err := e.peers.task(steps[:1], c)
			if err != nil {
				return nil, t.failed(err)
			}
			last.tasks, steps = append(last.tasks, t), steps[1:]
			continue
		}
		t, err := e.nextTask(steps)
		if err != nil {
			return nil, t.failed(err)
		}
		if takes(t.recipe, kernel.State{}) {
			t.state, e.ordinals = stateBytes*len(e.ordinals), append(e.ordinals, t.ordinal)
		}
		if steps = steps[len(t.steps):]; t.call != nil || len(t.recipe.Launches) > 0 {
			tasks, last.tasks = append(tasks, t), append(last.tasks, t)
		}
	}
	if len(e.ordinals) > 0 {
		t := &task{method: method{recipe: advance(len(e.ordinals))}}
		tasks, last.tasks = append(tasks, t), append(last.tasks, t)
	}
	return tasks, nil
}

// nextTask chooses the method for the first of steps, or for several that share their launches.
func (e *executable) nextTask(steps []*plan.Step) (t *task, err error) {
	card, step := e.device.card, steps[0]
	t = &task{steps: steps[:1]}
	// Only MXFP8's two forms and updates in place, such as a solver's, are joined, so that reports count other launches exactly.
	if pair, ok := loop.Crossed(steps); ok {
		t.steps = steps[:2]
		t.recipe, err = pair.Recipe(kernelName(step), card.Arch)
		return t, err
	}
	if _, writes := step.Work.Buffers(); slices.ContainsFunc(writes, func(b *plan.Buffer) bool { return b.Class == plan.InOut }) {
		if loops := loop.Independent(steps); len(loops) > 1 {
			t.steps = steps[:len(loops)]
			t.recipe, err = loop.Together(loops, kernelName(step), card.Arch)
			return t, err
		}
	}
	if t.method, err = (planner{card.Arch}).choose(step.Work, kernelName(step)); err != nil {
		return t, err
	}
	work, _ := rebased(step.Work)
	tuned, err := tune.Choose(card, work)
	if tuned != nil {
		t.call, t.recipe = tuned.Call, tuned.Recipe
	}
	return t, err
}

func (e *executable) prepare(t *task) (err error) {
	card := e.device.card
	if t.call != nil {
		if t.work, err = blas.Prepare(card, *t.call); !errors.Is(err, blas.ErrNoAlgorithm) {
			return err
		}
		t.call = nil // so that it is prepared again, with the other kernels
		t.recipe, err = planner{card.Arch}.ownProduct(t.steps[0].Work.(*plan.GEMM), kernelName(t.steps[0]))
		return err
	}
	if bytes := t.recipe.Scratch; bytes > 0 {
		if planned := t.steps[0].Scratch; planned != nil && planned.Bytes() >= bytes {
			t.scratch.from = e.layout.offsets[planned]
		} else { // the plan expected another method
			t.scratch.from = e.layout.reserve(bytes)
		}
		t.scratch.to = t.scratch.from + bytes
	}
	if takes(t.recipe, kernel.Fault{}) {
		t.fault = faultBytes * len(e.checked)
		e.checked = append(e.checked, t.steps[0])
	}
	if takes(t.recipe, kernel.Tally{}) {
		t.tally = e.layout.tallyBytes
		e.layout.tallyBytes += kernel.TallyBytes
	}
	t.work, err = card.Load(t.recipe)
	return err
}

// takes reports whether any launch of r has the argument kernel.State, kernel.Fault or kernel.Tally.
func takes(r kernel.Recipe, arg kernel.Arg) bool {
	return slices.ContainsFunc(r.Launches, func(l kernel.Launch) bool { return slices.Contains(l.Args, arg) })
}

func (e *executable) allocate() (err error) {
	if e.base, err = e.device.alloc(e.layout.bytes, e.layout.String()); err != nil {
		return err
	}
	var constants []staging.Piece
	for _, b := range e.plan.Buffers {
		if b.Class == plan.Constant {
			constants = append(constants, staging.Piece{Offset: e.layout.offsets[b], Data: b.Data})
		}
	}
	return errors.Join(e.device.staging.Upload(e.base, constants...), e.clearFaults(),
		e.device.card.Stream.Fill(e.base.Add(e.layout.tallies), 0, e.layout.tallyBytes))
}

// kernelName has a prefix, since a step may share its name with a function of CUDA's, such as exp.
func kernelName(step *plan.Step) string { return "fg_" + step.Name }
