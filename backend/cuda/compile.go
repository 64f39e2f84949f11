package cuda

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/blas"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/launch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/staging"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/tune"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// task is a step that is ready for the card.
type task struct {
	step *plan.Step
	work interface {
		Queue(driver.Stream, launch.Addresses) error
	}
	scratch int // an offset in the executable's memory
	fault   int // an offset in its fault words
}

// segment is work that replays as one CUDA graph, and the host step that ends it, if any.
type segment struct {
	tasks []*task
	host  *plan.Step
}

// advance ends a run that draws random numbers. Since the next run nearly always
// has the next number, it then needs no copy from the host, which costs several
// times as much as this kernel.
var advance = kernel.Recipe{Launches: []kernel.Launch{{
	Name: "advance_run", Source: `#include "advance.cuh"`, Overlaps: true, Args: []kernel.Arg{kernel.State{}},
}}}

func (d *device) Compile(p *plan.Plan) (backend.Executable, error) {
	e := &executable{device: d, plan: p, layout: newLayout(p), segments: []*segment{{}}}
	if err := d.card.Do(func() error {
		if err := e.prepareSteps(); err != nil {
			return err
		}
		return e.allocate()
	}); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// prepareSteps fills in the segments, and reserves the memory that they need beyond the plan's.
func (e *executable) prepareSteps() error {
	methods, err := e.chooseMethods()
	if err != nil {
		return err
	}
	// The library looks for its algorithms while the kernels compile.
	var compiling sync.WaitGroup
	defer compiling.Wait()
	var recipes []kernel.Recipe
	for _, m := range methods {
		recipes = append(recipes, m.recipe)
		e.draws = e.draws || takes(m.recipe, kernel.State{})
	}
	if e.draws {
		recipes = append(recipes, advance)
	}
	compiling.Go(func() { launch.Precompile(e.device.card.GPU, recipes...) })
	tasks := make([]*task, len(methods))
	for _, library := range []bool{true, false} {
		for i, step := range e.plan.Steps {
			if (methods[i].call != nil) != library {
				continue
			}
			if tasks[i], err = e.prepare(step, methods[i]); err != nil {
				return stepError(step, err)
			}
		}
	}
	e.layout.faults = e.layout.reserve(faultBytes * len(e.checked))

	last := e.segments[0]
	for i, step := range e.plan.Steps {
		if _, onHost := step.Work.(*plan.Host); onHost {
			last.host, last = step, new(segment)
			e.segments = append(e.segments, last)
		} else {
			last.tasks = append(last.tasks, tasks[i])
		}
	}
	if !e.draws {
		return nil
	}
	t, err := e.prepare(&plan.Step{Name: advance.Launches[0].Name}, method{recipe: advance})
	last.tasks = append(last.tasks, t)
	return err
}

func (e *executable) chooseMethods() ([]method, error) {
	methods := make([]method, len(e.plan.Steps))
	for i, step := range e.plan.Steps {
		var err error
		if methods[i], err = (target{e.device.card.GPU}).choose(step.Work, kernelName(step)); err != nil {
			return nil, stepError(step, err)
		}
		tuned, err := tune.Choose(e.device.card, step.Work)
		if err != nil {
			return nil, stepError(step, err)
		}
		if tuned != nil {
			methods[i] = method{call: tuned.Call, recipe: tuned.Recipe}
		}
	}
	return methods, nil
}

func (e *executable) prepare(step *plan.Step, m method) (*task, error) {
	card, t := e.device.card, &task{step: step}
	var err error
	if m.call != nil {
		if t.work, err = blas.Prepare(card, *m.call); !errors.Is(err, blas.ErrNoAlgorithm) {
			return t, err
		}
		if m.recipe, err = (target{card.GPU}).ownProduct(step.Work.(*plan.Product), kernelName(step)); err != nil {
			return nil, err
		}
	}
	if step.Scratch != nil && step.Scratch.Bytes() >= m.recipe.Scratch {
		t.scratch = e.layout.offsets[step.Scratch]
	} else { // the plan expected another method
		t.scratch = e.layout.reserve(m.recipe.Scratch)
	}
	if takes(m.recipe, kernel.Fault{}) {
		t.fault = faultBytes * len(e.checked)
		e.checked = append(e.checked, step)
	}
	t.work, err = card.Load(m.recipe)
	return t, err
}

// takes reports whether any launch of r has the argument kernel.State or kernel.Fault.
func takes(r kernel.Recipe, arg kernel.Arg) bool {
	return slices.ContainsFunc(r.Launches, func(l kernel.Launch) bool { return slices.Contains(l.Args, arg) })
}

func (e *executable) allocate() (err error) {
	if e.base, err = e.device.alloc(e.layout.bytes, e.layout.String()); err != nil {
		return err
	}
	var constants []staging.Piece
	for _, b := range e.plan.Buffers {
		if b.Home == plan.Constant {
			constants = append(constants, staging.Piece{Offset: e.layout.offsets[b], Data: b.Data})
		}
	}
	return errors.Join(e.device.staging.Upload(e.base, constants...), e.clearFaults())
}

// kernelName has a prefix, since a step may share its name with a function of CUDA's, such as exp.
func kernelName(step *plan.Step) string { return "fg_" + step.Name }

func stepError(step *plan.Step, err error) error {
	return fmt.Errorf("step %s of nodes %q: %w", step.Name, step.Sources, err)
}
