package resident

import (
	"errors"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// Recut takes values that are each a head, followed by a tail unless tails is empty, and divides them after
// n elements instead. The new ones are on the host, and the old have no memory on a device any more.
func Recut(heads, tails []*Result, n int) (newHeads, newTails []*Result, err error) {
	if err := errors.Join(lists.Map(slices.Concat(heads, tails), (*Result).bringHome)...); err != nil {
		return nil, nil, err
	}
	for i, head := range heads {
		whole, d := head.host, head.typ.DType
		if len(tails) > 0 {
			whole = slices.Concat(whole, tails[i].host)
		}
		if newHeads = append(newHeads, onHostOnly(d, whole[:n*d.Size()])); n*d.Size() < len(whole) {
			newTails = append(newTails, onHostOnly(d, whole[n*d.Size():]))
		}
	}
	return newHeads, newTails, nil
}

func (r *Result) bringHome() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.fetch(); err != nil {
		return err
	}
	return r.evict()
}

func onHostOnly(d graph.DType, data []byte) *Result {
	return ResultOf(graph.Tensor{Type: graph.Type{DType: d, Shape: graph.Shape{len(data) / d.Size()}}, Bytes: data})
}
