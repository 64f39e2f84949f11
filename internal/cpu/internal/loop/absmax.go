package loop

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Measured prepares work whose loop l has AbsMax stores. compile gets a loop that
// leaves the magnitudes, or with inRows each row's largest, in a temporary instead.
func Measured(env *work.Env, l *plan.Loop, inRows bool, compile func(*plan.Loop) work.Step) work.Step {
	l = Clone(l)
	var totals []*plan.Loop
	for i, s := range l.Stores {
		if s.Kind != plan.AbsMax {
			continue
		}
		mode, cols := plan.Each, l.Cols
		l.Instrs = append(l.Instrs, plan.Instr{Kind: plan.Apply, Op: graph.Abs, Args: []int{s.Value}})
		if inRows {
			mode, cols = plan.PerRow, 1
			l.Instrs = append(l.Instrs, plan.Instr{Kind: plan.RowMax, Args: []int{len(l.Instrs) - 1}})
		}
		parts := env.Temp(l.Compute, l.Rows*cols)
		l.Stores[i] = plan.Store{Kind: mode, Value: len(l.Instrs) - 1, View: plan.Dense(parts, l.Rows, cols)}
		totals = append(totals, &plan.Loop{
			Rows: 1, Cols: parts.Len, Compute: l.Compute,
			Instrs: []plan.Instr{{Kind: plan.Load, View: plan.Dense(parts, 1, parts.Len)}, {Kind: plan.RowMax, Args: []int{0}}},
			Stores: []plan.Store{{Kind: plan.PerRow, Value: 1, View: plan.View{Buffer: s.View.Buffer, Offset: s.View.Offset}}},
		})
	}
	steps := work.Steps{compile(l)}
	for _, total := range totals {
		steps = append(steps, Compile(env, total))
	}
	return steps
}
