package solver

import (
	"errors"
	"math"
	"sync"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
)

// lastStep is a weight's latest update on a device. That overwrote the weight, but the change follows from
// the new moments and from the gradient, which are still there. So the old weight costs nothing until it is wanted.
type lastStep struct {
	mu       sync.Mutex
	tensor   *resident.Tensor // nil if the step was on the host
	version  uint64           // that it left
	formula  method.Method
	numbers  [numVarying]float64
	gradient *resident.Result
	moments  []*resident.Result
}

// note follows every step of w.
func (l *lastStep) note(w *weight, b *batch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tensor = w.tensor; w.tensor != nil {
		l.version, l.formula, l.numbers, l.gradient, l.moments = w.tensor.Version(), b.formula.method, b.wide, w.result, w.moments
	}
}

// Undo implements resident.Step. It fails unless the result is exact but for a few roundings of the largest weight.
func (l *lastStep) Undo(t *resident.Tensor, version uint64, w graph.Tensor) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tensor != t || l.version != version || l.formula == method.Vanilla && l.numbers[l1] != 0 { // two weights near 0 then have one image
		return resident.ErrOverwritten
	}
	var g graph.Tensor
	if l.formula == method.Vanilla || l.formula == method.RMSProp || l.formula == method.AdaGrad {
		g, err = l.gradient.Spent()
	}
	moments := make([]graph.Tensor, len(l.moments))
	for i := 0; i < len(moments) && err == nil; i++ {
		moments[i], err = l.moments[i].Peek()
	}
	if err != nil {
		return errors.Join(resident.ErrOverwritten, err)
	}
	var largest, rounded float64 // of the old weights, and of what the step has rounded
	for i := range w.Len() {
		after := w.At(i)
		before := l.before(after, i, g, moments)
		w.Set(i, before)
		largest, rounded = max(largest, math.Abs(before)), max(rounded, math.Abs(after)+math.Abs(after-before))
		for _, m := range moments {
			if !(math.Abs(m.At(i)) < largestMoment) {
				return resident.ErrOverwritten
			}
		}
	}
	if kept := l.kept(); !(kept > 0 && rounded <= mostRoundings*largest*kept) || math.IsInf(rounded, 0) {
		return resident.ErrOverwritten
	}
	return nil
}

// Beyond largestMoment the step's float32 arithmetic may have overflowed, where that of before does not.
const mostRoundings, largestMoment = 16, 1e30

// kept is the share of a weight that its decay leaves. Errors grow by the inverse.
func (l *lastStep) kept() float64 {
	n := &l.numbers
	switch l.formula {
	case method.Vanilla:
		return 1 + n[negRate]*n[l2]*n[perSample]
	case method.RMSProp, method.AdaGrad:
		return 1 - n[l2]
	case method.AdamW:
		return n[shrink]
	default:
		return 1
	}
}

// before inverts rule.update for one element.
func (l *lastStep) before(w float64, i int, g graph.Tensor, m []graph.Tensor) float64 {
	n := &l.numbers
	clipped := func(x float64) float64 { return min(max(x, n[negClip]), n[clip]) }
	switch l.formula {
	case method.Vanilla:
		change := g.At(i) * n[scale] * n[perSample]
		if n[l2] != 0 { // what it would be if it was not clipped
			change = (g.At(i)*n[scale] + n[l2]*w) * n[perSample] / l.kept()
		}
		return w - n[negRate]*clipped(change)
	case method.Momentum:
		return w - m[0].At(i)
	case method.RMSProp, method.AdaGrad:
		return (w - n[negRate]*clipped(g.At(i)*n[scale])/math.Sqrt(m[0].At(i)+n[eps])) / l.kept()
	default:
		return (w - n[negRate]*m[0].At(i)*n[correction1]/(math.Sqrt(m[1].At(i)*n[correction2])+n[eps])) / l.kept()
	}
}
