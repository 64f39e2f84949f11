package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

func run(flags *flag.FlagSet, c console) func([]string) error {
	j := newJob(flags, c, "auto")
	seed := flags.Uint64("seed", 1, "for dropout, and for the inputs that -inputs does not give")
	asJSON := flags.Bool("json", false, "print every element of the outputs, as JSON")
	check := flags.Bool("check", false, "also compare with the float64 interpreter, which is slow")
	repeats := flags.Int("time", 0, "also time this many more `runs`")
	return func(operands []string) (err error) {
		if *repeats < 0 {
			return usageError("-time wants a number of runs")
		}
		if err := j.load(operands[0]); err != nil {
			return err
		}
		j.printDevice(c.log)
		if err := j.drawInputs(*seed); err != nil {
			return err
		}
		compiled, err := j.compile()
		if err != nil {
			return err
		}
		r := &runner{job: j, compiled: compiled, params: map[engine.Role]param{}, random: philox.State{Seed: *seed}}
		defer func() { err = errors.Join(err, r.close()) }()
		outputs, err := r.outputs()
		if err == nil {
			err = j.print(outputs, *asJSON)
		}
		if err == nil && *check {
			err = j.compare(outputs, *seed)
		}
		if err == nil && *repeats > 0 {
			err = r.time(*repeats)
		}
		return err
	}
}

// maxHostBytes keeps a mistyped shape from exhausting the host, which Go cannot recover from.
const maxHostBytes = 16 << 30

func (j *job) drawInputs(seed uint64) error {
	total := 0.0
	for _, v := range slices.Concat(j.graph.Inputs, j.graph.Outputs) {
		total += float64(v.Len()) * float64(v.DType.Size())
	}
	if total > maxHostBytes {
		return fmt.Errorf("the inputs and outputs take %.0f GiB, and this command holds at most %d", total/(1<<30), maxHostBytes>>30)
	}
	var drawn []string
	for i, in := range j.inputs {
		if in.DType == 0 {
			j.inputs[i], drawn = randomTensor(j.graph.Inputs[i].Type, seed, i), append(drawn, nameOf(j.graph.Inputs, i))
		}
	}
	if len(drawn) > 0 {
		fmt.Fprintf(j.log, "random inputs: %q\n", drawn)
	}
	return nil
}

func (j *job) print(outputs []graph.Tensor, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(j.out).Encode(lists.Tabulate(len(outputs), func(i int) jsonOutput { return newJSONOutput(nameOf(j.graph.Outputs, i), outputs[i]) }))
	}
	for i, t := range outputs {
		printSummary(j.out, nameOf(j.graph.Outputs, i), t)
	}
	return nil
}

// compare prints each output's largest error, relative to its largest finite element.
func (j *job) compare(outputs []graph.Tensor, seed uint64) error {
	want, err := graph.Interpret(j.graph, j.inputs, seed, 0)
	if err != nil {
		return err
	}
	for k, got := range outputs {
		worst, scale := 0.0, math.SmallestNonzeroFloat64
		for i, w := range want[k].Float64s() {
			if g := got.At(i); g != w && (!math.IsNaN(g) || !math.IsNaN(w)) {
				worst = max(worst, math.Abs(g-w))
			} else if got.DType.IsInt() { // which may differ by less than float64 shows
				worst = max(worst, math.Abs(float64(got.Int(i)-want[k].Int(i))))
			}
			if math.Abs(w) <= math.MaxFloat64 {
				scale = max(scale, math.Abs(w))
			}
		}
		fmt.Fprintf(j.log, "%q: relative error %.2g against float64\n", nameOf(j.graph.Outputs, k), worst/scale)
	}
	return nil
}

// param is an input or output, in the type that the plan stores it in.
type param struct {
	data   graph.Tensor
	memory target.Memory // if it is resident
}

// runner holds a plan's parameters from one run to the next.
type runner struct {
	*job
	compiled *engine.Compiled
	params   map[engine.Role]param
	random   philox.State
}

func (r *runner) bind(role engine.Role, b *plan.Buffer) (_ []byte, _ target.Memory, err error) {
	p, ok := r.params[role]
	if !ok {
		if role.Output {
			p.data = graph.NewTensor(graph.Type{DType: b.DType, Shape: r.graph.Outputs[role.Index].Shape}, nil)
		} else {
			p.data = r.inputs[role.Index].Convert(b.DType)
		}
		if b.Resident {
			if p.memory, err = r.Device.Alloc(b.Bytes()); err == nil {
				err = p.memory.Upload(p.data.Bytes)
			}
		}
		r.params[role] = p
	}
	if b.Resident {
		return nil, p.memory, err
	}
	return p.data.Bytes, nil, nil
}

func (r *runner) once() error {
	defer func() { r.random.Run++ }()
	return r.compiled.Run(r.bind, r.random)
}

// outputs runs the graph, and returns its outputs in their own types.
func (r *runner) outputs() ([]graph.Tensor, error) {
	if err := r.once(); err != nil {
		return nil, err
	}
	outputs := make([]graph.Tensor, len(r.graph.Outputs))
	for i, v := range r.graph.Outputs {
		p := r.params[engine.Role{Output: true, Index: i}]
		if p.memory != nil {
			if err := p.memory.Download(p.data.Bytes); err != nil {
				return nil, err
			}
		}
		outputs[i] = p.data.Convert(v.DType)
	}
	return outputs, nil
}

func (r *runner) time(runs int) error {
	start := time.Now()
	for range runs {
		if err := r.once(); err != nil {
			return err
		}
	}
	if card, ok := r.Device.(gpu.Device); ok {
		if err := card.Synchronize(); err != nil {
			return err
		}
	}
	fmt.Fprintf(r.log, "%v a run, the mean of %d back to back\n", time.Since(start)/time.Duration(runs), runs)
	return nil
}

func (r *runner) close() error {
	errs := []error{r.compiled.Close()}
	for _, p := range r.params {
		if p.memory != nil {
			errs = append(errs, p.memory.Free())
		}
	}
	return errors.Join(errs...)
}
