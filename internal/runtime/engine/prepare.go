package engine

import (
	"cmp"
	"errors"
	"sync"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
)

// kept is what a plan needs on its device from run to run: the quantized and padded copies of run-invariant inputs.
type kept struct {
	results      map[int]*resident.Derived // by the plan's input
	preparations []preparation
}

type preparation struct {
	*plan.Plan
	executable target.Executable
	results    []*resident.Derived
	reads      [][]int           // for each result, the parameters that its formula names
	sources    []resident.Source // by parameter, as of the last run
	current    bool
}

// load compiles p's preparations while compile does the plan itself.
func (k *kept) load(p *plan.Plan, device target.Device, compile func() error) error {
	k.preparations, k.results = make([]preparation, len(p.Preparations)), map[int]*resident.Derived{}
	errs := make([]error, len(p.Preparations))
	var wg sync.WaitGroup
	for i, q := range p.Preparations {
		own, formulas := &k.preparations[i], formulasOf(q)
		own.Plan, own.sources = q, make([]resident.Source, len(q.Params))
		for _, b := range q.Params {
			if b.Class == plan.Output {
				k.results[b.Index] = &resident.Derived{Device: device, Formula: formulas[b].digest, Bytes: b.Bytes()}
				own.results, own.reads = append(own.results, k.results[b.Index]), append(own.reads, formulas[b].params)
			}
		}
		wg.Go(func() { own.executable, errs[i] = device.Compile(q) })
	}
	err := compile()
	wg.Wait()
	return cmp.Or(err, cmp.Or(errs...))
}

// prepare runs the preparations whose inputs have changed, unless another plan has.
func (k *kept) prepare(bind Binder, versionOf func(input int) uint64) error {
	for i := range k.preparations {
		p := &k.preparations[i]
		for j, b := range p.Params {
			if b.Class == plan.Output {
				continue
			}
			_, memory, err := bind(Role{Index: b.Index}, b)
			if err != nil {
				return err
			}
			source := resident.Source{Memory: memory}
			if versionOf != nil {
				source.Version = versionOf(b.Index)
			}
			if source != p.sources[j] {
				p.sources[j], p.current = source, false
			}
		}
		if !p.current {
			if err := k.derive(p); err != nil {
				return err
			}
			p.current = true
		}
	}
	return nil
}

func (k *kept) derive(p *preparation) error {
	sources := lists.Map(p.reads, func(params []int) []resident.Source {
		return lists.Map(params, func(j int) resident.Source { return p.sources[j] })
	})
	return resident.Derive(p.results, sources, func() error {
		args := make([]target.Arg, len(p.Params))
		for j, b := range p.Params {
			if args[j].Memory = p.sources[j].Memory; b.Class == plan.Output {
				args[j].Memory = k.results[b.Index].Memory()
			}
		}
		return p.executable.Run(args, philox.State{})
	})
}

func (k *kept) close() (err error) {
	for _, p := range k.preparations {
		if err = errors.Join(err, resident.Release(p.results)); p.executable != nil {
			err = errors.Join(err, p.executable.Close())
		}
	}
	*k = kept{}
	return err
}
