package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/fusegraph/fusegraph/csrc"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/report"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

func explain(flags *flag.FlagSet, c console) func([]string) error {
	j := newJob(flags, c, "auto")
	flags.StringVar(&j.arch, "target", "", "plan for a GPU that need not be there, by `architecture`: sm_90a, sm_80, ...")
	showGraph := flags.Bool("graph", false, "also print the graph after the passes")
	showPlan := flags.Bool("plan", false, "also print every buffer and step")
	dir := flags.String("dump", "", "write the generated CUDA and its headers to a `folder`")
	cubins := flags.Bool("cubins", false, "with -dump, also compile each kernel and write its cubin and log")
	reports := reportFlags(flags)
	return func(operands []string) error {
		if *cubins && *dir == "" {
			return usageError("-cubins needs -dump")
		}
		if err := j.load(operands[0]); err != nil {
			return err
		}
		target, onGPU := j.Target.(gpu.Target)
		if *dir != "" && !onGPU {
			return usageError("the CPU has no generated code to dump; add -target sm_90a")
		}
		if err := reports.check(&j.files); err != nil {
			return err
		}
		reports.nameNodes(j.graph, j.identifiers)
		compiled, err := j.compile()
		if err != nil {
			return err
		}
		j.printDevice(c.out)
		subject := report.Of(compiled, j.Target, report.Summary{Device: j.where.Name, Note: j.where.Note, Precision: j.precision})
		subject.WriteChoices(c.out)
		fmt.Fprintf(c.out, "%d launches, %.1f MiB planned\n", subject.Launches, float64(subject.PeakBytes)/(1<<20))
		if *showGraph {
			fmt.Fprint(c.out, "\n", compiled.Graph)
		}
		if *showPlan {
			fmt.Fprint(c.out, "\n", compiled.Plan)
		}
		if err := reports.write(&j.files, &subject); err != nil || *dir == "" {
			return err
		}
		count, err := dump(&j.files, *dir, target, compiled.Plan, *cubins)
		if err == nil {
			fmt.Fprintf(c.out, "wrote %d kernels to %s\n", count, *dir)
		}
		return err
	}
}

// dump writes each distinct kernel, named after the first step that launches it.
func dump(to *files, dir string, target gpu.Target, p *plan.Plan, cubins bool) (count int, err error) {
	kernels, err := target.Kernels(p)
	if err != nil {
		return 0, err
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return 0, err
	}
	write := func(name string, data []byte) error { return to.write(filepath.Join(dir, name), data) }
	headers, err := fs.Glob(csrc.Files, "*/*")
	for _, name := range headers {
		text, missing := csrc.Files.ReadFile(name)
		if err = errors.Join(err, missing, os.MkdirAll(filepath.Join(dir, filepath.Dir(name)), 0o777), write(name, text)); err != nil {
			return 0, err
		}
	}

	seen, errs := map[string]bool{}, make([]error, len(kernels))
	var wg sync.WaitGroup
	for i, k := range kernels {
		if seen[k.Source] {
			continue
		}
		seen[k.Source] = true
		name := fmt.Sprintf("%03d_step%d_%s", len(seen), k.Step, k.Name)
		wg.Go(func() {
			if errs[i] = write(name+".cu", []byte(k.Source)); errs[i] != nil || !cubins {
				return
			}
			cubin, log, err := k.Compile()
			if errs[i] = err; err == nil {
				errs[i] = errors.Join(write(name+".cubin", cubin), write(name+".log", []byte(log+"\n")))
			}
		})
	}
	wg.Wait()
	return len(seen), cmp.Or(errs...)
}
