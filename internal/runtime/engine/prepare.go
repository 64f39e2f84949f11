package engine

import (
	"cmp"
	"errors"
	"sync"

	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// kept is what a plan keeps on its device from run to run: the quantized copies of run-invariant inputs.
type kept struct {
	memory       map[int]target.Memory // by the plan's input
	preparations []preparation
}

type preparation struct {
	*plan.Plan
	executable target.Executable
	args       []target.Arg
	versions   []uint64 // of the inputs among args
	current    bool
}

// load compiles p's preparations while compile does the plan itself, and allocates what is kept.
func (k *kept) load(p *plan.Plan, device target.Device, compile func() error) error {
	k.preparations, k.memory = make([]preparation, len(p.Preparations)), map[int]target.Memory{}
	errs := make([]error, len(p.Preparations))
	var wg sync.WaitGroup
	for i, q := range p.Preparations {
		wg.Go(func() {
			k.preparations[i] = preparation{Plan: q, args: make([]target.Arg, len(q.Params)), versions: make([]uint64, len(q.Params))}
			k.preparations[i].executable, errs[i] = device.Compile(q)
		})
	}
	err := compile()
	wg.Wait()
	if err := cmp.Or(err, cmp.Or(errs...)); err != nil {
		return err
	}
	for _, p := range k.preparations {
		for _, b := range p.Params {
			if b.Class != plan.Output {
				continue
			}
			memory, err := device.Alloc(b.Bytes())
			if err != nil {
				return err
			}
			k.memory[b.Index] = memory
		}
	}
	return nil
}

// prepare runs the preparations whose inputs have changed.
func (k *kept) prepare(bind Binder, versionOf func(input int) uint64) error {
	for i := range k.preparations {
		p := &k.preparations[i]
		for j, b := range p.Params {
			if b.Class == plan.Output {
				p.args[j].Memory = k.memory[b.Index]
				continue
			}
			host, memory, err := bind(Role{Index: b.Index}, b)
			if err != nil {
				return err
			}
			var version uint64
			if versionOf != nil {
				version = versionOf(b.Index)
			}
			if memory != p.args[j].Memory || version != p.versions[j] {
				p.args[j], p.versions[j], p.current = target.Arg{Host: host, Memory: memory}, version, false
			}
		}
		if !p.current {
			if err := p.executable.Run(p.args, philox.State{}); err != nil {
				return err
			}
			p.current = true
		}
	}
	return nil
}

func (k *kept) close() error {
	var errs []error
	for _, p := range k.preparations {
		if p.executable != nil {
			errs = append(errs, p.executable.Close())
		}
	}
	for _, memory := range k.memory {
		errs = append(errs, memory.Free())
	}
	k.preparations, k.memory = nil, nil
	return errors.Join(errs...)
}
