package engine

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// formula says how a value in a preparation is computed, in terms that do not depend on the plan around it.
type formula struct {
	digest string
	params []int // the inputs that it is computed from, as indices in Params, in the order in which it first reads them
}

// of returns the formula of an operation on others.
func of(operation string, operands ...formula) (f formula) {
	text := []byte(operation)
	for _, x := range operands {
		text = append(text, x.digest...)
		for _, param := range x.params {
			if !slices.Contains(f.params, param) {
				f.params = append(f.params, param)
			}
			text = fmt.Append(text, " ", slices.Index(f.params, param))
		}
	}
	digest := sha256.Sum256(text)
	f.digest = string(digest[:])
	return f
}

// formulasOf returns the formula of each buffer, as a preparation leaves it.
func formulasOf(p *plan.Plan) map[*plan.Buffer]formula {
	formulas := map[*plan.Buffer]formula{}
	for _, b := range p.Buffers {
		f := of(fmt.Sprintln(b.DType, b.Len, string(b.Data)))
		if b.Class == plan.Input {
			f.params = []int{slices.Index(p.Params, b)}
		}
		formulas[b] = f
	}
	place := func(v plan.View) string { return fmt.Sprintln(v.Offset, v.Rows, v.Cols) }
	for _, s := range p.Steps {
		for _, l := range loopsOf(s.Work) {
			values := make([]formula, len(l.Instrs))
			for i, in := range l.Instrs {
				operands := []formula{formulas[in.View.Buffer]}
				for _, arg := range in.Args {
					operands = append(operands, values[arg])
				}
				values[i] = of(fmt.Sprintln(in.Kind, in.Op, in.Value, place(in.View)), operands...)
			}
			for _, store := range l.Stores {
				b := store.View.Buffer
				formulas[b] = of(fmt.Sprintln(l.Rows, l.Cols, l.Compute, store.Kind, place(store.View)), formulas[b], values[store.Value])
			}
		}
	}
	return formulas
}

func loopsOf(w plan.Work) []*plan.Loop {
	if h, ok := w.(*plan.Horizontal); ok {
		return h.Loops
	}
	return []*plan.Loop{w.(*plan.Loop)}
}
