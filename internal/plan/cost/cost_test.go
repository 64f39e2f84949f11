package cost

import (
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func TestCostCountsWhatIsTouched(t *testing.T) {
	buffer := func(n int) *plan.Buffer { return &plan.Buffer{DType: graph.BF16, Len: n} }
	heads := func() plan.Heads { return plan.Heads{Buffer: buffer(1000), Stride: [4]int{1, 1, 1, 1}} }
	// In each of two heads the queries see 1, 2, 2 and 2 keys, and none sees the last 6.
	forward := plan.Attention{Batch: 1, Heads: 2, KVHeads: 1, Queries: 4, Keys: 10, Dim: 8, ValueDim: 8, Lo: -1, Q: heads(), K: heads(), V: heads(), Out: heads()}
	backward := plan.AttentionGrad{Attention: forward, DOut: heads(), DQ: heads(), DK: heads(), DV: heads()}
	ragged := forward
	ragged.Sequences = &plan.Sequences{}
	half := Arithmetic{Operands: graph.BF16}
	for work, want := range map[plan.Work]Cost{
		&forward:  {2 * (2*64 + 2*32), 2 * 14 * 2 * 8, half},
		&backward: {2 * (4*64 + 2*32 + 2*80), 2 * 14 * 5 * 8, half},
		&ragged:   {},
		&plan.Gather{Indexed: plan.Indexed{Table: buffer(1000), Selection: buffer(10), Indices: &plan.Buffer{DType: graph.I64, Len: 2}}}: {Bytes: 2*20 + 16},
	} {
		if got := Of(&plan.Step{Work: work}); got != want {
			t.Errorf("%T costs %+v, want %+v", work, got, want)
		}
	}
}
