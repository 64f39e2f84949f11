package plantest

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Score is a function of the scaled scores s.
type Score uint8

const (
	NoScore Score = iota
	Softcap       // 2·tanh(s/2)
	ALiBi         // s - |slope[head]·(key-query)|/16
	Gated         // s·gate[batch, key]
	Dropped       // s where dropout keeps it, else 0
)

// function builds the score function of a, with its slope.
func (s Score) function(a *plan.Attention) *plan.Score {
	b := Loop(a.Batch*a.Heads*a.Queries, a.Keys, a.Compute)
	view := func(buffer *plan.Buffer, batch, head, query, key int) plan.View {
		return plan.View{Buffer: buffer, Rows: Modes(a.Batch, batch, a.Heads, head, a.Queries, query), Cols: Modes(a.Keys, key)}
	}
	var value, slope int
	scaled := b.Accumulator()
	switch s {
	case NoScore:
		return nil
	case Softcap:
		t := b.Apply(graph.Tanh, b.Apply(graph.Div, scaled, b.Const(2)))
		value, slope = b.Apply(graph.Mul, t, b.Const(2)), b.Apply(graph.Sub, b.Const(1), b.Apply(graph.Mul, t, t))
	case ALiBi:
		steepness := b.Load(view(Buffer(a.Compute, a.Heads), 0, 1, 0, 0))
		distance := b.Index(view(nil, 0, 0, -1, 1))
		penalty := b.Apply(graph.Mul, b.Apply(graph.Abs, b.Apply(graph.Mul, steepness, distance)), b.Const(1.0/16))
		value, slope = b.Apply(graph.Sub, scaled, penalty), b.Const(1)
	case Gated:
		slope = b.Load(view(Buffer(a.Compute, a.Batch*a.Keys), a.Keys, 0, 0, 1))
		value = b.Apply(graph.Mul, scaled, slope)
	case Dropped:
		slope = b.Keep(2, 0.25)
		value = b.Apply(graph.Mul, scaled, slope)
	}
	return &plan.Score{Loop: b.Loop, Value: value, Slope: slope}
}
