package fusegraph

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/runtime/machine"
	"github.com/fusegraph/fusegraph/passes"
)

// Precision is how float32 values are stored and multiplied. Sums are always kept in float32.
type Precision int

const (
	// Native computes in the graph's own float32 or float64, as accurately as Gorgonia.
	Native Precision = iota
	// TF32 lets a GPU round the operands of matmuls to 10 fraction bits.
	TF32
	// BF16 stores and multiplies in bfloat16.
	BF16
	// FP16 stores and multiplies in IEEE half precision, whose range ends at 65504. The loss
	// is scaled as needed, and a run whose forward values overflow fails.
	FP16
	// FP8 stores as BF16 does, and gives matmuls and attention 8-bit operands where that is
	// faster on an H100: E4M3, or E5M2 for gradients. The report lists each choice.
	FP8
)

func (p Precision) String() string {
	if p < Native || p > FP8 {
		return fmt.Sprintf("Precision(%d)", int(p))
	}
	return [...]string{"Native", "TF32", "BF16", "FP16", "FP8"}[p]
}

// Option configures NewMachine, Explain or Optimize. Giving one to a call that it means nothing to is an error.
type Option struct {
	name  string
	calls []call
	apply func(*config) error
}

// call is a function that takes options.
type call string

const (
	callMachine  call = "NewMachine"
	callExplain  call = "Explain"
	callOptimize call = "Optimize"
)

// Explain takes all that NewMachine does, since it describes that machine.
var (
	everyCall    = []call{callMachine, callExplain, callOptimize}
	machineCalls = []call{callMachine, callExplain}
)

type config struct {
	machine.Config
	fp8      passes.FP8
	needsFP8 string // the name of an option that means nothing in any other precision
}

func configure(to call, opts []Option) (*machine.Config, error) {
	c := &config{Config: machine.Config{DeviceName: "auto", Precision: Native.String(), Random: philox.State{Seed: rand.Uint64()}}}
	for i, o := range opts {
		switch {
		case o.apply == nil:
			return nil, fmt.Errorf("fusegraph: option %d is empty: make options with the With functions", i)
		case !slices.Contains(o.calls, to):
			return nil, fmt.Errorf("fusegraph: %s means nothing to %s; it is for %v", o.name, to, o.calls)
		}
		if err := o.apply(c); err != nil {
			return nil, fmt.Errorf("fusegraph: %s: %w", o.name, err)
		}
	}
	if c.needsFP8 != "" && c.FP8 == nil {
		return nil, fmt.Errorf("fusegraph: %s means nothing without WithPrecision(FP8)", c.needsFP8)
	}
	return &c.Config, nil
}

func setting(name string, calls []call, set func(*config)) Option {
	return Option{name, calls, func(c *config) error { set(c); return nil }}
}

func nodeSetting(name string, calls []call, nodes []*G.Node, set func(*config)) Option {
	return Option{name, calls, func(c *config) error {
		if i := slices.Index(nodes, nil); i >= 0 {
			return fmt.Errorf("node %d is nil", i)
		}
		set(c)
		return nil
	}}
}

// WithDevice picks where the graph runs: "cpu", "cuda", "cuda:N", or "auto", the
// default, which takes a GPU if one works and otherwise says why not in the report.
func WithDevice(name string) Option {
	return setting("WithDevice", everyCall, func(c *config) { c.DeviceName = name })
}

// WithTarget lets Explain plan for a GPU that is not there, such as "sm_90a" or "sm_80".
func WithTarget(arch string) Option {
	return Option{"WithTarget", []call{callExplain}, func(c *config) error {
		if c.Arch = arch; arch == "" {
			return errors.New(`want an architecture such as "sm_90a"`)
		}
		return nil
	}}
}

// WithPrecision picks how a float32 graph is computed. The graph itself stays float32.
func WithPrecision(p Precision) Option {
	return Option{"WithPrecision", everyCall, func(c *config) error {
		if p < Native || p > FP8 {
			return fmt.Errorf("want Native, TF32, BF16, FP16 or FP8, got %v", p)
		}
		if c.FitRange, c.FP8 = true, nil; p == FP8 {
			c.FP8 = &c.fp8
		}
		c.Precision, c.TF32, c.Storage = p.String(), p == TF32, map[Precision]graph.DType{BF16: graph.BF16, FP16: graph.F16, FP8: graph.BF16}[p]
		return nil
	}}
}

// WithOutputs gives these nodes a plain Value from the first run on, as Read targets, the cost, the inputs'
// gradients and unused nodes have. Others get a handle, which computes the value when it is first read.
func WithOutputs(nodes ...*G.Node) Option {
	return nodeSetting("WithOutputs", everyCall, nodes, func(c *config) { c.Source.Outputs = append(c.Source.Outputs, nodes...) })
}

// WithResident keeps these nodes' values on the device. An input is uploaded on
// the first run, after Let of a different tensor, and on [Machine.Upload]. While
// a node's value is only on the device, Value gives a tensor.Tensor that fetches it
// when it is used. So does Grad for a resident input that a [Solver] has moved. Until
// then the gradient comes to the host, where Gorgonia's solvers need it. A learnable scalar stays on the host.
func WithResident(nodes ...*G.Node) Option {
	return nodeSetting("WithResident", machineCalls, nodes, func(c *config) {
		c.Resident = append(c.Resident, nodes...)
		for _, n := range nodes {
			if n.Op() != nil {
				c.Source.Outputs = append(c.Source.Outputs, n)
			}
		}
	})
}

// EvalMode turns dropout off, and makes BatchNorm use its running statistics.
// The mode belongs to the machine, so a training machine can share the graph.
func EvalMode() Option {
	return setting("EvalMode", everyCall, func(c *config) { c.Source.Eval = true })
}

// BindDualValues makes the gradients of these nodes, or of all if there are
// none, add up over runs until a solver's step clears them.
func BindDualValues(nodes ...*G.Node) Option {
	return nodeSetting("BindDualValues", machineCalls, nodes, func(c *config) {
		c.Source.Accumulate, c.Source.AccumulateOnly = true, append(c.Source.AccumulateOnly, nodes...)
	})
}

// WithNaNWatch makes a run fail, naming the node, when an op or a fused op gives a NaN.
func WithNaNWatch() Option {
	return setting("WithNaNWatch", machineCalls, func(c *config) { c.WatchNaN = true })
}

// WithInfWatch makes a run fail, naming the node, when an op or a fused op gives an infinity.
func WithInfWatch() Option {
	return setting("WithInfWatch", machineCalls, func(c *config) { c.WatchInf = true })
}

// WithSeed makes dropout and random nodes repeatable, on any device. The default seed
// is random, and rank 0's on a mesh.
func WithSeed(seed uint64) Option {
	return setting("WithSeed", everyCall, func(c *config) { c.Random.Seed, c.Seeded = seed, true })
}

// WithFirstRun resumes a seeded machine: its first run draws what run n, counted from 0, would have.
func WithFirstRun(n uint64) Option {
	return setting("WithFirstRun", everyCall, func(c *config) { c.Random.Run = n })
}

// WithDeterministic makes results repeat bit for bit on one GPU, by giving up
// atomic sums in backward kernels. The CPU is always deterministic.
func WithDeterministic() Option {
	return setting("WithDeterministic", everyCall, func(c *config) { c.Deterministic = true })
}

// WithTuning times the GPU kernels that could run each matmul and attention,
// and keeps the fastest for this and later processes. It writes its progress to w,
// which may be io.Discard. Work that is tuned already, or runs on the CPU, is skipped.
func WithTuning(w io.Writer) Option {
	return Option{"WithTuning", everyCall, func(c *config) error {
		if c.Tuning = w; w == nil {
			return errors.New("want a writer for the progress, such as os.Stderr or io.Discard")
		}
		return nil
	}}
}

// WithoutRule turns rewrite rules off by name, to bisect a fault or to measure a fusion.
func WithoutRule(names ...string) Option {
	return Option{"WithoutRule", everyCall, func(c *config) error {
		c.Without = append(c.Without, names...)
		return passes.CheckRules(names)
	}}
}
