// Command bench times fusegraph and its peers in one run, checks every result
// against float64, and prints a Markdown table. docs/internals/benchmark.md describes it.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/fusegraph/fusegraph"
	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

var precisions = map[string]fusegraph.Precision{
	"bf16": fusegraph.BF16, "fp8": fusegraph.FP8, "tf32": fusegraph.TF32, "native": fusegraph.Native,
}

// filter is a flag that holds a regular expression.
type filter struct{ *regexp.Regexp }

func (f *filter) Set(text string) (err error) {
	f.Regexp, err = regexp.Compile(text)
	return err
}

func (f *filter) String() string { return "" }

func (f *filter) takes(name string) bool { return f.Regexp == nil || f.MatchString(name) }

type settings struct {
	cases, modes, peers       filter
	device, precision, python string
	jsonPath, profiles        string
	jobs                      int
	budget, limit             time.Duration
	plans                     bool
}

func parse(args []string) (*settings, error) {
	s, f := &settings{}, flag.NewFlagSet("bench", flag.ContinueOnError)
	f.Var(&s.cases, "cases", "a `regexp` over case names, such as 'R1|A[1-5]'")
	f.Var(&s.modes, "modes", "a `regexp` over forward and train")
	f.Var(&s.peers, "peers", "a `regexp` over compile, max-autotune, xla, cudnn, flex, eager, tape and bf16; none skips them all")
	f.StringVar(&s.device, "device", "cuda", "cuda or cpu")
	f.StringVar(&s.precision, "precision", "", "bf16, fp8, tf32 or native (default bf16 on a GPU, native on the CPU)")
	f.StringVar(&s.python, "python", "python3", "the interpreter that has PyTorch and JAX")
	f.StringVar(&s.jsonPath, "json", "", "write the JSON lines to this `file` (default standard output)")
	f.IntVar(&s.jobs, "jobs", runtime.GOMAXPROCS(0), "how many peers compile at once; 1 gives them fair first-result times")
	f.DurationVar(&s.budget, "time", 0, "for the timed runs of each measurement (default 250ms on a GPU, 2s on the CPU)")
	f.DurationVar(&s.limit, "limit", 10*time.Minute, "for compiling all peers")
	f.BoolVar(&s.plans, "plans", false, "print each of fusegraph's plans on standard error")
	f.StringVar(&s.profiles, "profiles", "", "write a report page and a text table with the time of each step, for each of fusegraph's runs, into this `folder`")
	if err := f.Parse(args); err != nil {
		return nil, err
	}
	if s.device == "cpu" {
		s.precision, s.budget = cmp.Or(s.precision, "native"), cmp.Or(s.budget, 2*time.Second)
	}
	s.precision, s.budget = cmp.Or(s.precision, "bf16"), cmp.Or(s.budget, 250*time.Millisecond)
	if _, ok := precisions[s.precision]; !ok || f.NArg() > 0 || s.jobs < 1 || (s.device != "cpu" && s.device != "cuda") {
		return nil, fmt.Errorf("cannot use the arguments %q: -h lists what each flag takes", args)
	}
	return s, nil
}

// suite is the cases of each kind.
type suite struct {
	real   []realCase
	cases  []benchCase
	hosted []hostCase
}

func (s *settings) suite() suite {
	switch {
	case s.device == "cpu":
		return suite{cases: cpuCases()}
	case s.precision == "fp8":
		return suite{cases: fp8Cases()}
	}
	return suite{realCases(), gpuCases(), hostCases()}
}

func main() {
	s, err := parse(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err == nil {
		err = run(s, s.suite(), os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// open returns the place to measure at, and its description.
func open(s *settings) (*stand, string, error) {
	at := &stand{device: s.device, precision: precisions[s.precision], budget: s.budget, plans: s.plans, profiles: s.profiles}
	if s.device == "cpu" {
		return at, fmt.Sprintf("%d CPU threads", runtime.GOMAXPROCS(0)), nil
	}
	device, err := cuda.Open(0)
	if err != nil {
		return nil, "", fmt.Errorf("%w\n-device cpu runs the CPU's cases", err)
	}
	at.card = device.(gpu.Device)
	return at, at.card.Model(), nil
}

// run fails if one of fusegraph's own measurements does. A peer's failure only shows in the table.
func run(s *settings, all suite, out io.Writer) (err error) {
	at, hardware, err := open(s)
	if err != nil {
		return err
	}
	lines := json.NewEncoder(out)
	if s.jsonPath != "" {
		file, problem := os.Create(s.jsonPath)
		if problem != nil {
			return problem
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		lines = json.NewEncoder(file)
	}
	r := &report{cases: all.cases, precision: at.precision, ceilings: cards[hardware]}
	record := func(m measurement, own bool) {
		err = errors.Join(err, lines.Encode(m))
		if own && m.Failure != "" {
			err = errors.Join(err, fmt.Errorf("%s %s failed", m.Case, m.Mode))
		}
	}
	found := func(m measurement) {
		r.found = append(r.found, m)
		record(m, m.By == ours)
	}
	for _, c := range all.real {
		if s.cases.takes(c.name) && s.modes.takes(c.model.mode) {
			m := at.measureReal(c)
			r.real += row(m.Case, micros(m), fmt.Sprint(m.PeakBytes>>20), fmt.Sprint(m.Launches), m.Failure)
			record(m, true)
		}
	}
	jobs := measureHere(s, at, all.cases, found)
	for _, c := range all.hosted {
		if s.cases.takes(c.name) && s.modes.takes(train) {
			r.hosted += at.measureHost(c, func(m measurement) { record(m, true) })
		}
	}
	if len(r.found) == 0 && r.hosted == "" && r.real == "" {
		return errors.New("-cases and -modes match nothing")
	}
	var peersErr error
	if len(jobs) > 0 {
		peersErr = runPeers(context.Background(), s.python, strings.Fields(fmt.Sprint("--jobs ", s.jobs, " --limit ", s.limit.Seconds())), jobs, found)
	}
	_, printErr := fmt.Fprintf(out, "\n%s, %s\n", hardware, s.precision)
	return errors.Join(err, peersErr, printErr, r.write(out))
}

// measureHere measures what runs in this process, and returns the rest as jobs for Python.
func measureHere(s *settings, at *stand, cases []benchCase, found func(measurement)) (jobs []job) {
	for _, c := range cases {
		for _, mode := range []string{forward, train} {
			bars, ok := c.bars[mode]
			if !ok || !s.cases.takes(c.name) || !s.modes.takes(mode) {
				continue
			}
			found(at.measure(c, mode, ours))
			for _, peer := range slices.DeleteFunc(slices.Concat(bars...), func(p string) bool { return !s.peers.takes(p) }) {
				if peer == tapeMachine || peer == ownBF16 {
					found(at.measure(c, mode, peer))
					continue
				}
				jobs = append(jobs, job{c.name, mode, peer, c.family.name, c.size, s.device, s.precision, runtime.GOMAXPROCS(0), s.budget.Seconds()})
			}
		}
	}
	return jobs
}
