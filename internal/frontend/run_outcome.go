package frontend

import (
	"errors"
	"maps"
	"weak"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/base/philox"
)

// outcome is one Do of a tuple. Clones of a graph share their ops, and may run at once,
// so the nodes that follow find it by its token. That points into it, and so keeps it alive.
type outcome struct {
	token  G.F64     // its number
	values []G.Value // by result
	lacks  lacking
	random philox.State
	seeds  []seed // that the LispMachine has found so far
}

// outcomes are those of one tuple.
type outcomes struct {
	last    *outcome
	earlier map[G.F64]weak.Pointer[outcome]
	alive   int // at the last sweep
}

func (o *outcomes) add(results int, random philox.State) *outcome {
	next := &outcome{token: 1, values: make([]G.Value, results), random: random}
	if o.last == nil {
		o.earlier = map[G.F64]weak.Pointer[outcome]{}
	} else {
		next.token, o.earlier[o.last.token] = o.last.token+1, weak.Make(o.last)
	}
	if o.last = next; len(o.earlier) > 2*o.alive {
		maps.DeleteFunc(o.earlier, func(_ G.F64, p weak.Pointer[outcome]) bool { return p.Value() == nil })
		o.alive = len(o.earlier)
	}
	return next
}

func (o *outcomes) isLast(token G.Value) bool {
	number, ok := token.(*G.F64)
	return ok && o.last != nil && *number == o.last.token
}

func (o *outcomes) find(token G.Value) (*outcome, error) {
	if o.isLast(token) {
		return o.last, nil
	}
	if number, ok := token.(*G.F64); ok {
		if found := o.earlier[*number].Value(); found != nil {
			return found, nil
		}
	}
	return nil, errors.New("the node of its run has not been executed")
}
