// Package report describes a compilation as JSON, as Graphviz DOT and as one
// HTML page. All three show the same Document.
package report

import (
	"encoding/json"
	"io"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/report/roofline"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// Version changes when a field of Document is removed or changes its meaning.
const Version = 1

// Summary is the head of a report.
type Summary struct {
	Device    string   `json:"device"`
	Note      string   `json:"note,omitempty"`
	Precision string   `json:"precision"`
	Launches  int      `json:"launches"`
	PeakBytes int      `json:"peakBytes"`
	Hosts     []HostOp `json:"hostOps,omitempty"`
	FP8       []string `json:"fp8,omitempty"` // what runs in FP8, and why the rest does not
	Mesh      *Mesh    `json:"mesh,omitempty"`
}

// HostOp is an op that runs on the host, through its own code.
type HostOp struct {
	Name  string   `json:"name"`
	Names []string `json:"names,omitempty"`
}

// Subject is what a report is about. It only points to what the compiler made,
// so it costs little until it is written. Any part may be missing.
type Subject struct {
	Summary
	Before, After *graph.Graph
	Remarks       []Remark
	Plan          *plan.Plan
	Target        plan.Target
	Profile       *Profile
}

// Profile is a timed run of the plan.
type Profile struct {
	Laps     []time.Duration    // of each step
	Card     string             // the GPU's model
	Ceilings *roofline.Ceilings // nil on the CPU
}

// Of describes a compilation. It fills in the summary's figures.
func Of(c *engine.Compiled, target plan.Target, s Summary) Subject {
	c = c.Named()
	s.Launches, s.PeakBytes, s.FP8 = c.Plan.Launches(), c.Plan.PeakBytes(), c.Choices
	s.Mesh = meshOf(c.Sharding, c.Plan)
	for _, step := range c.Plan.Steps {
		if host, ok := step.Work.(*plan.Host); ok {
			s.Hosts = append(s.Hosts, HostOp{host.Name, step.Sources})
		}
	}
	return Subject{Summary: s, Before: c.Source, After: c.Graph, Remarks: remarksOf(c.Remarks, c.Plan), Plan: c.Plan, Target: target}
}

// Document is the JSON form. Its parts refer to each other by their places in its lists.
type Document struct {
	Version int `json:"version"`
	Summary
	Remarks    []Remark `json:"remarks"`
	Before     []Node   `json:"before"`
	After      []Node   `json:"after"`
	Steps      []Step   `json:"steps"`
	Kernels    []Kernel `json:"kernels"`
	Buffers    []Buffer `json:"buffers"`
	ArenaBytes int      `json:"arenaBytes"`
	Run        *Run     `json:"profile,omitempty"`
}

// graphs returns the document without the plan, whose kernels are costly to generate.
func (s *Subject) graphs() *Document {
	d := &Document{Version: Version, Summary: s.Summary, Remarks: append([]Remark{}, s.Remarks...), Steps: []Step{}, Kernels: []Kernel{}, Buffers: []Buffer{}}
	d.Before, d.After = nodesOf(s.Before, nil), nodesOf(s.After, s.Mesh)
	reused := reusedNames(s.Before)
	cover(d.Before, d.Remarks, reused)
	cover(d.After, d.Remarks, reused)
	d.closeRegions()
	return d
}

func (s *Subject) document() (*Document, error) {
	d := s.graphs()
	if s.Plan == nil {
		return d, nil
	}
	d.addPlan(s.Plan)
	if s.Before != nil && s.After != nil {
		d.markGradients(s.Before, s.After, s.Plan)
	}
	if s.Profile != nil {
		d.addProfile(s.Plan, s.Profile)
	}
	if target, ok := s.Target.(gpu.Target); ok {
		return d, d.addKernels(s.Plan, target)
	}
	return d, nil
}

// WriteJSON writes the Document.
func (s *Subject) WriteJSON(w io.Writer) error {
	d, err := s.document()
	if err != nil {
		return err
	}
	e := json.NewEncoder(w)
	e.SetIndent("", " ")
	return e.Encode(d)
}
