package plantest

import (
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

func (m Memory) fillChain(c *plan.Chain, seed uint64) {
	for _, o := range c.Overwrites {
		m.Fill(o.Table, seed, -1, 1)
		m.fillDistinct(&o.Indexed, seed)
	}
}

// chain evaluates all rows of each part in turn, on copies of the buffers that they write.
func (e evaluator) chain(c *plan.Chain) (Result, error) {
	m, out := maps.Clone(e.Memory), Result{}
	_, writes := c.Buffers()
	for _, b := range writes {
		m[b] = slices.Clone(m.Tensor(b).Bytes)
	}
	for _, part := range c.Parts() {
		result, err := Eval(part, m, e.random, All)
		if err != nil {
			return nil, err
		}
		for b, elements := range result {
			t := m.Tensor(b)
			for _, x := range elements {
				t.Set(x.Index, x.Value)
			}
			if !slices.Contains(c.Private, b) {
				out[b] = append(out[b], elements...)
			}
		}
	}
	return out, nil
}
