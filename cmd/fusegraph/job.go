package main

import (
	"cmp"
	"flag"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/devices"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/passes"
)

// job is a graph, with the flags that say how to compile it.
type job struct {
	console
	engine.Settings
	device, arch, inputsFile string
	precision                string
	resident                 bool
	fp8                      passes.FP8

	files       files
	where       devices.Choice
	graph       *graph.Graph
	identifiers map[*graph.Node]string // in the text
	inputs      []graph.Tensor         // those without a value have no type
}

// precisions gives each value of -precision the name that fusegraph.Precision has for it.
var precisions = map[string]struct {
	name    string
	storage graph.DType
}{"native": {"Native", 0}, "tf32": {"TF32", 0}, "bf16": {"BF16", graph.BF16}, "fp16": {"FP16", graph.F16}, "fp8": {"FP8", graph.BF16}}

func newJob(flags *flag.FlagSet, c console, device string) *job {
	j := &job{console: c, precision: "Native"}
	flags.StringVar(&j.device, "device", device, "auto, cpu, cuda or cuda:N")
	flags.StringVar(&j.inputsFile, "inputs", "", "a JSON `file` that maps inputs' names to their values")
	flags.BoolVar(&j.resident, "resident", false, "keep every input and output on the device")
	flags.BoolVar(&j.Deterministic, "deterministic", false, "use no atomic sums")
	flags.Func("precision", "a `name`: native (default), tf32, bf16, fp16 or fp8", func(name string) error {
		p, ok := precisions[strings.ToLower(name)]
		if !ok {
			return usageError("want native, tf32, bf16, fp16 or fp8")
		}
		j.precision, j.Storage, j.TF32, j.FitRange = p.name, p.storage, p.name == "TF32", true
		if j.FP8 = nil; p.name == "FP8" {
			j.FP8 = &j.fp8
		}
		return nil
	})
	j.fp8Flags(flags)
	flags.Func("without", "`rules` to turn off, separated by commas", func(names string) error {
		j.Without = append(j.Without, strings.Split(names, ",")...)
		return passes.CheckRules(j.Without)
	})
	return j
}

func (j *job) fp8Flags(flags *flag.FlagSet) {
	flags.BoolVar(&j.fp8.Force, "force-fp8", false, "use FP8 even where it is slower")
	flags.Func("scaling", "FP8's `recipe`: current (default), delayed or mxfp8", func(name string) error {
		blocks, ok := map[string]bool{"current": false, "delayed": false, "mxfp8": true}[strings.ToLower(name)]
		if j.fp8.Blocks = blocks; !ok {
			return usageError("want current, delayed or mxfp8")
		}
		return nil
	})
	flags.Func("without-fp8", "the `name` of a node that keeps bf16; may be repeated", func(name string) error {
		j.fp8.Without = append(j.fp8.Without, name)
		return nil
	})
	flags.Func("promotion", "add FP8 sums into float32 every `n` terms (default 128); 0 for never", func(text string) error {
		n, err := strconv.Atoi(text)
		if j.Promote = cmp.Or(n, engine.NoPromotion); err != nil || n < 0 || n%plan.Block != 0 {
			return usageError("want a multiple of 32, or 0")
		}
		return nil
	})
}

// load reads the graph and its inputs, and opens the device.
func (j *job) load(path string) error {
	if j.FP8 == nil && (j.fp8.Force || j.fp8.Blocks || j.fp8.Without != nil) {
		return usageError("-scaling, -force-fp8 and -without-fp8 need -precision fp8")
	}
	if path == "-" && j.inputsFile == "-" {
		return usageError("the graph and -inputs cannot both be standard input")
	}
	text, err := j.files.read(path, j.in)
	if err != nil {
		return err
	}
	if j.graph, j.identifiers, err = graph.ParseIdentified(text); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	j.inputs = make([]graph.Tensor, len(j.graph.Inputs))
	if j.inputsFile != "" {
		if text, err = j.files.read(j.inputsFile, j.in); err != nil {
			return err
		}
		if j.inputs, err = parseInputs(text, j.graph); err != nil {
			return fmt.Errorf("%s: %w", j.inputsFile, err)
		}
	}
	j.where, err = devices.Choose(j.device, j.arch)
	j.Device, j.Target = j.where.Device, j.where.Target
	return err
}

func (j *job) compile() (*engine.Compiled, error) {
	passed := []plan.Param{{Resident: j.resident, Invariant: j.resident}}
	sig := passes.Signature{Inputs: slices.Repeat(passed, len(j.graph.Inputs)), Outputs: slices.Repeat(passed, len(j.graph.Outputs))}
	return engine.Compile(j.graph, &j.Settings, sig, func(i int) (graph.Tensor, bool) { return j.inputs[i], j.inputs[i].DType != 0 })
}

func (j *job) printDevice(w io.Writer) {
	if j.where.Note == "" {
		fmt.Fprintf(w, "device: %s\n", j.where.Name)
	} else {
		fmt.Fprintf(w, "device: %s (%s)\n", j.where.Name, j.where.Note)
	}
}

func tune(flags *flag.FlagSet, c console) func([]string) error {
	j := newJob(flags, c, "cuda")
	return func(operands []string) error {
		if err := j.load(operands[0]); err != nil {
			return err
		}
		if j.where.Name == "cpu" {
			return usageError("only GPU kernels are tuned, and the device is the CPU")
		}
		j.Tuning = c.log
		compiled, err := j.compile()
		if err == nil {
			err = compiled.Load()
		}
		if err != nil {
			return err
		}
		fmt.Fprintf(c.out, "%s is tuned for %s\n", operands[0], j.where.Name)
		return compiled.Close()
	}
}
