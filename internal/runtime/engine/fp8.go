package engine

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
	"github.com/fusegraph/fusegraph/passes/precision"
)

// NoPromotion is the Settings.Promote that leaves whole sums to the FP8 tensor cores.
const NoPromotion = -1

func (s *Settings) promote() int { return max(0, cmp.Or(s.Promote, plan.DefaultPromote)) }

// optimize runs the passes, and then assigns FP8 if the settings ask for it.
func (c *Compiled) optimize(g *graph.Graph, opts passes.Options, inputs []plan.Param) (err error) {
	s := c.settings
	if s.FP8 == nil {
		c.Result, err = passes.Run(g, opts)
		return err
	}
	pass := precision.Pass{Options: *s.FP8, Recasts: s.Mesh != nil}
	if t, ok := s.Target.(plan.Emulator); ok {
		pass.Emulated = t.EmulatesFP8()
	}
	for _, p := range inputs {
		pass.Steady = append(pass.Steady, p.Invariant)
	}
	if c.Result, err = passes.Run(pass.Start(g), opts); err != nil {
		return err
	}
	r, err := pass.Finish(c.Graph)
	if err != nil {
		return err
	}
	c.Graph, c.Choices, c.Counts[graph.Quantize] = r.Graph, r.Choices, c.Counts[graph.Quantize]+r.Casts
	return nil
}

// kept is what a plan keeps on its device from run to run: the quantized copies of steady inputs.
type kept struct {
	memory       map[int]target.Memory // by the plan's input
	preparations []preparation
	version      func(input int) uint64
}

type preparation struct {
	*plan.Plan
	executable target.Executable
	args       []target.Arg
	versions   []uint64 // of the inputs among args
	current    bool
}

// load compiles the preparations while compile does the plan itself, and allocates what is kept.
func (k *kept) load(c *Compiled, compile func() error) error {
	p, device := c.Plan, c.settings.Device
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
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); err == nil && i >= 0 {
		err = errs[i]
	}
	if err != nil {
		return err
	}
	return k.allocate(c)
}

func (k *kept) allocate(c *Compiled) error {
	for _, p := range k.preparations {
		for _, b := range p.Params {
			if b.Class != plan.Output {
				continue
			}
			memory, err := c.settings.Device.Alloc(b.Bytes())
			if err != nil {
				return err
			}
			k.memory[b.Index] = memory
		}
	}
	return nil
}

// prepare runs the preparations whose inputs have changed.
func (k *kept) prepare(bind Binder) error {
	for i := range k.preparations {
		p := &k.preparations[i]
		for j, b := range p.Params {
			if b.Class == plan.Output {
				p.args[j].Memory = k.memory[b.Index]
				continue
			}
			arg, err := bind(Role{Index: b.Index}, b)
			if err != nil {
				return err
			}
			var version uint64
			if k.version != nil {
				version = k.version(b.Index)
			}
			if arg.Memory != p.args[j].Memory || version != p.versions[j] {
				p.args[j], p.versions[j], p.current = arg, version, false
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
