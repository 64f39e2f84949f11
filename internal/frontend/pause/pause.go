// Package pause stops a running plan half way, at a host op. The caller gets the values so far, and
// supplies others later. Meanwhile all that the plan has computed stays where it is, on its device.
package pause

import (
	"errors"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
)

// Point is the place in one graph where its runs stop. It serves one goroutine at a time.
type Point struct {
	results []graph.Type
	waiting bool

	early, late chan []graph.Tensor // a nil from late abandons the run
	done        chan error
	given       []graph.Tensor // what the run under way was resumed with
}

// New adds a Point to a graph. It comes after early, and gives a value of each type.
// The graph must have anchor among its outputs, or the point might go with other dead code.
func New(b *graph.Builder, early []*graph.Value, types []graph.Type) (p *Point, late []*graph.Value, anchor *graph.Value) {
	p = &Point{
		results: append(slices.Clone(types), graph.Type{DType: graph.F64}),
		early:   make(chan []graph.Tensor, 1), late: make(chan []graph.Tensor, 1), done: make(chan error, 1),
	}
	out := b.Node(graph.Host, graph.Attrs{Host: p}, early...).Out
	return p, out[:len(types)], out[len(types)]
}

// Begin calls run, which runs the graph, on a goroutine of its own. It returns the early values.
func (p *Point) Begin(run func() error) ([]graph.Tensor, error) {
	p.Abandon()
	go func() {
		err := run()
		p.given = nil
		p.done <- err
	}()
	select {
	case early := <-p.early:
		p.waiting = true
		return early, nil
	case err := <-p.done:
		return nil, err
	}
}

// Pass is Begin and Resume in one, on the caller's goroutine.
func (p *Point) Pass(late []graph.Tensor, run func() error) (early []graph.Tensor, err error) {
	p.Abandon()
	p.late <- late
	err = run()
	select {
	case early = <-p.early:
	case <-p.late: // it has failed on the way
	}
	p.given = nil
	return early, err
}

// Waiting reports whether a run has begun, and not ended.
func (p *Point) Waiting() bool { return p.waiting }

// Resume gives the waiting run its late values, and returns once it has ended.
func (p *Point) Resume(late []graph.Tensor) error {
	p.waiting = false
	p.late <- late
	return <-p.done
}

// Abandon ends the waiting run, if there is one.
func (p *Point) Abandon() {
	if p.waiting {
		_ = p.Resume(nil) // it fails, as it was asked to
	}
}

var errAbandoned = errors.New("the run was abandoned")

// Do implements graph.HostOp. A run that repeats its steps, as in FP16, stops only the first time.
func (p *Point) Do(in, out []graph.Tensor) error {
	if p.given == nil {
		p.early <- lists.Map(in, func(t graph.Tensor) graph.Tensor {
			own := graph.Tensor{Type: t.Type, Bytes: mem.Alloc(len(t.Bytes))}
			copy(own.Bytes, t.Bytes)
			return own
		})
		if p.given = <-p.late; p.given == nil {
			return errAbandoned
		}
	}
	for i, t := range p.given {
		copy(out[i].Bytes, t.Bytes)
	}
	return nil
}

// Name implements graph.HostOp.
func (*Point) Name() string { return "pause" }

// Results implements graph.HostOp.
func (p *Point) Results() []graph.Type { return p.results }

// Grad implements graph.HostOp. The late values are given, so nothing flows back through them.
func (*Point) Grad(_ *graph.Builder, n *graph.Node, _ []*graph.Value, _ []bool) []*graph.Value {
	return make([]*graph.Value, len(n.In))
}
