package fusegraph

import (
	"fmt"
	"strings"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/engine"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Report says what the compiler made of a graph.
type Report struct {
	Device    string // "cpu" or "cuda:N"
	Launches  int    // kernels in one run
	HostOps   int    // nodes that run on the host, through their own Do
	PeakBytes int    // planned memory: temporaries, constants, inputs and outputs

	heading string
	lines   []string
	counts  map[graph.Op]int
	plan    *plan.Plan
	graph   *graph.Graph
}

// Explain compiles g as NewMachine would, and reports on it. It runs nothing,
// and with [WithTarget] it needs no GPU.
func Explain(g *G.ExprGraph, opts ...Option) (*Report, error) {
	m, err := open(callExplain, g, opts)
	if err != nil {
		return nil, failure(err)
	}
	return m.Report(), m.Close()
}

func newReport(c *config, compiled *engine.Compiled, warnings []string) *Report {
	p := compiled.Plan
	r := &Report{Device: c.deviceName, Launches: p.Launches(), PeakBytes: p.PeakBytes(), counts: compiled.Counts, plan: p, graph: compiled.Source}
	r.heading = fmt.Sprintf("device: %s, precision %v", r.Device, c.precision)
	if c.deviceNote != "" {
		r.heading += " (" + c.deviceNote + ")"
	}
	for _, remark := range compiled.Remarks {
		r.lines = append(r.lines, remark.String())
	}
	for _, s := range p.Steps {
		if host, ok := s.Work.(*plan.Host); ok {
			r.HostOps++
			r.lines = append(r.lines, fmt.Sprintf("host op: %q at %q", host.Name, s.Sources))
		}
	}
	for _, w := range warnings {
		r.lines = append(r.lines, "warning: "+w)
	}
	return r
}

// Count is the number of nodes of an op after the fusions, such as
// "residual_dropout_bias", "dual_gemm_glu" or "attention".
func (r *Report) Count(op string) int { return r.counts[graph.Op(op)] }

// String lists each fusion with its attributes, each near miss with its reason, and each host op.
func (r *Report) String() string {
	var b strings.Builder
	fmt.Fprintln(&b, r.heading)
	for _, line := range r.lines {
		fmt.Fprintln(&b, line)
	}
	fmt.Fprintf(&b, "%d launches, %d host ops, %.1f MiB planned\n", r.Launches, r.HostOps, float64(r.PeakBytes)/(1<<20))
	return b.String()
}

// Plan lists every buffer and step. The text is for people, and may change between releases.
func (r *Report) Plan() string {
	if r.plan == nil {
		return ""
	}
	return r.plan.String()
}

// Graph returns the graph as it was imported, in the text form that the fusegraph
// command reads. It holds constants, but not the values of inputs.
func (r *Report) Graph() string {
	if r.graph == nil {
		return ""
	}
	return r.graph.String()
}
