package attentiontest

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/layout"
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
	f := &plan.Score{Loop: plan.Loop{Rows: a.Batch * a.Heads * a.Queries, Cols: a.Keys, Compute: a.Compute}}
	add := func(in plan.Instr) int {
		f.Instrs = append(f.Instrs, in)
		return len(f.Instrs) - 1
	}
	apply := func(op graph.Op, args ...int) int { return add(plan.Instr{Kind: plan.Apply, Op: op, Args: args}) }
	number := func(x float64) int { return add(plan.Instr{Kind: plan.Const, Value: x}) }
	view := func(b *plan.Buffer, batch, head, query, key int) plan.View {
		rows := layout.Layout{{Size: a.Batch, Stride: batch}, {Size: a.Heads, Stride: head}, {Size: a.Queries, Stride: query}}
		return plan.View{Buffer: b, Rows: rows.Coalesce(), Cols: layout.Layout{{Size: a.Keys, Stride: key}}.Coalesce()}
	}
	scaled := add(plan.Instr{Kind: plan.Accumulator})
	switch s {
	case NoScore:
		return nil
	case Softcap:
		t := apply(graph.Tanh, apply(graph.Div, scaled, number(2)))
		f.Value, f.Slope = apply(graph.Mul, t, number(2)), apply(graph.Sub, number(1), apply(graph.Mul, t, t))
	case ALiBi:
		slope := add(plan.Instr{Kind: plan.Load, View: view(&plan.Buffer{DType: a.Compute, Len: a.Heads}, 0, 1, 0, 0)})
		distance := add(plan.Instr{Kind: plan.Index, View: view(nil, 0, 0, -1, 1)})
		penalty := apply(graph.Mul, apply(graph.Abs, apply(graph.Mul, slope, distance)), number(1.0/16))
		f.Value, f.Slope = apply(graph.Sub, scaled, penalty), number(1)
	case Gated:
		f.Slope = add(plan.Instr{Kind: plan.Load, View: view(&plan.Buffer{DType: a.Compute, Len: a.Batch * a.Keys}, a.Keys, 0, 0, 1)})
		f.Value = apply(graph.Mul, scaled, f.Slope)
	case Dropped:
		f.Slope = add(plan.Instr{Kind: plan.Keep, View: plan.Dense(nil, f.Rows, f.Cols), Ordinal: 2, Threshold: philox.Threshold(0.25)})
		f.Value = apply(graph.Mul, scaled, f.Slope)
	}
	return f
}
