package solver

import (
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
)

// secant is what Barzilai and Borwein's method remembers of a step.
type secant struct {
	rate           float64
	weights, grads []float64 // of all learnables, end to end
}

// next takes learnables that are on the host. Its rate is Δw·Δg / Δg·Δg, within the clip.
func (last secant) next(s method.Settings, weights []*weight) secant {
	now := secant{rate: s.Rate}
	for _, w := range weights {
		now.weights = append(now.weights, graph.Tensor{Type: w.typ, Bytes: w.data}.Float64s()...)
		now.grads = append(now.grads, graph.Tensor{Type: w.typ, Bytes: w.diff}.Float64s()...)
	}
	if len(last.weights) != len(now.weights) {
		return now
	}
	var along, squares float64
	for i := range now.weights {
		dw, dg := now.weights[i]-last.weights[i], now.grads[i]-last.grads[i]
		along, squares = along+dw*dg, squares+dg*dg
	}
	if now.rate = last.rate; squares > 0 {
		now.rate = along / squares
	}
	if s.Clip > 0 {
		now.rate = min(max(now.rate, -s.Clip), s.Clip)
	}
	return now
}
